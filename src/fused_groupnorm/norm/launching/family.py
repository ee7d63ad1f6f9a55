"""How the kernels read a family of small operands, and write their gradients."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..planner.problem import Gradient
from ..spec.dtypes import real_dtype
from ..spec.layout import dense_strides
from ..spec.operands import TERMS

Layout = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]  # shape, strides and dtype


class Family:
    """Operands that a kernel reads in one dtype, as rows of adjacent channels.

    They are read in place if they can be, and their gradients are then written in their final form.
    Otherwise both go through copies in the type of the arithmetic.
    """

    def __init__(self, input: Tensor, small: Mapping[str, Tensor], names: tuple[str, ...]) -> None:
        """``small`` has the call's small operands, of which those in ``names`` are the members."""
        members = {name: small[name] for name in names if name in small}
        are_terms = names[0] in TERMS
        self.names = frozenset(members)
        # Absent parameters are read as ones and zeros, so that they need no kernel of their own.
        self.is_compiled_in = bool(members) or not are_terms
        self.is_copied, self.dtype = False, input.dtype
        self.sample_strides: dict[str, int] = {}
        if not members:
            return

        real, (samples, channels, *spatial) = real_dtype(input), input.shape
        self._shapes = {name: tuple(tensor.shape) for name, tensor in members.items()}
        dtypes = {tensor.dtype for tensor in members.values()}
        trailing = len(spatial) if are_terms else 0  # dimensions of size 1 after the channels
        channel_dim = -trailing - 1

        def varies_by_sample(shape: tuple[int, ...]) -> bool:
            return len(shape) > trailing + 1 and shape[0] > 1

        def is_readable(tensor: Tensor, shape: tuple[int, ...]) -> bool:
            return (
                tensor.itemsize > 1
                and (tensor.dtype == torch.float64) == (real == torch.float64)
                and varies_by_sample(shape) == per_sample
                and len(shape) > trailing
                and shape[channel_dim] == channels
                and (tensor.stride()[channel_dim] == 1 or channels == 1)
                and not tensor.is_neg()
            )

        shapes = self._shapes.values()
        per_sample = any(map(varies_by_sample, shapes))
        self.is_copied = len(dtypes) > 1 or not all(map(is_readable, members.values(), shapes))
        self.dtype = real if self.is_copied else dtypes.pop()
        self.gradient = Gradient.PER_SAMPLE if per_sample else Gradient.SHARED
        self._copy_shape = (samples if per_sample else 1, channels, *[1] * trailing)
        for name, tensor in members.items() if per_sample else ():
            self.sample_strides[name] = channels if self.is_copied else tensor.stride(0)

    def gradient_layout(self, name: str) -> Layout:
        shape = self._copy_shape if self.is_copied else self._shapes[name]
        return shape, dense_strides(shape), self.dtype

    def readable_copy(self, operand: Tensor) -> Tensor:
        return operand.to(self.dtype).resolve_neg().expand(self._copy_shape).contiguous()


def gradient_from_copy(gradient: Tensor, operand: Tensor) -> Tensor:
    """Turns the gradient of the operand's ``readable_copy`` into the operand's own."""
    return gradient.sum_to_size(operand.shape).to(operand.dtype)
