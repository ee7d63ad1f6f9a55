"""Copies and sums of tensors with any strides, at the speed of memory.

PyTorch's take two to five times as long once an operand is transposed, sliced or broadcast.
"""
