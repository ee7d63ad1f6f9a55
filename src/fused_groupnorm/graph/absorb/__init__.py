"""The third phase: moves a norm's neighbours into it, or into a convolution."""
