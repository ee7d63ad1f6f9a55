"""From a call's tensors to launches of the norm's kernels."""
