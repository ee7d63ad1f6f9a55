"""How the kernels read weight, bias, add, scale and shift, and write their gradients."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..planner.problem import Gradient
from ..spec.layout import dense_strides
from ..spec.operands import real_dtype
from .memory import allocator


class SmallOperands:
    """One or two operands that a kernel reads in one dtype, as rows of adjacent channels.

    They are read in place if they can be, and their gradients then written in their final form.
    Otherwise both go through copies in the type of the arithmetic.
    """

    def __init__(self, tensors: Sequence[Tensor | None], input: Tensor, trailing: int) -> None:
        """``trailing`` is the number of dimensions, all of size 1, that follow the channels."""
        given = [tensor for tensor in tensors if tensor is not None]
        real = real_dtype(input)
        channels, channel_dim = input.shape[1], -trailing - 1

        def varies_by_sample(tensor: Tensor) -> bool:
            return tensor.dim() > trailing + 1 and tensor.shape[0] > 1

        def is_readable(tensor: Tensor) -> bool:
            return (
                tensor.dtype == given[0].dtype
                and tensor.dtype.itemsize > 1
                and (tensor.dtype == torch.float64) == (real == torch.float64)
                and varies_by_sample(tensor) == per_sample
                and tensor.dim() > trailing
                and tensor.shape[channel_dim] == channels
                and (tensor.stride(channel_dim) == 1 or channels == 1)
                and not tensor.is_neg()
            )

        per_sample = any(map(varies_by_sample, given))
        self.are_given = bool(given)
        self.are_copied = not all(map(is_readable, given))
        self.dtype = real if self.are_copied else given[0].dtype if given else input.dtype
        self.gradient = Gradient.PER_SAMPLE if per_sample else Gradient.SHARED
        self._copy_shape = (input.shape[0] if per_sample else 1, channels, *[1] * trailing)
        self._empty = allocator(input.device)

        self.sample_strides = [0] * len(tensors)
        self._gradient_layouts = [(self._copy_shape, dense_strides(self._copy_shape))] * len(
            tensors
        )
        for index, tensor in enumerate(tensors):
            if tensor is not None and per_sample:
                self.sample_strides[index] = channels if self.are_copied else tensor.stride(0)
            if tensor is not None and not self.are_copied:
                self._gradient_layouts[index] = tuple(tensor.shape), dense_strides(tensor.shape)

    def readable(self, tensor: Tensor | None) -> Tensor | None:
        if tensor is None or not self.are_copied:
            return tensor
        return tensor.to(self.dtype).resolve_neg().expand(self._copy_shape).contiguous()

    def new_gradient(self, index: int) -> Tensor:
        shape, strides = self._gradient_layouts[index]
        return self._empty(shape, strides, self.dtype)

    def finished(self, gradient: Tensor | None, tensor: Tensor | None) -> Tensor | None:
        if gradient is None or tensor is None or not self.are_copied:
            return gradient
        return gradient.sum_to_size(tensor.shape).to(tensor.dtype)
