"""Implements ``fuse(channels_last=True)``: the weights' layout, and the fixes that it needs."""
