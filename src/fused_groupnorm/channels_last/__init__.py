"""``channels_last=True``, for both ways to fuse: moving weights, and what must follow from that."""
