"""Bilinear and trilinear upsampling by two, in channels-last.

For volumes PyTorch has only contiguous kernels, and its backward adds with atomics.
"""
