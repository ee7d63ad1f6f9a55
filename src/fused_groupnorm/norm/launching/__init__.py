"""Turns a call's tensors into launches of the norm's kernels."""
