"""Which memory layout a result gets, and how a term lines up with the input."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .dtypes import real_dtype, sum_dtype
from .operands import TERMS, Operands, given
from .sizes import is_surely

CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}  # by rank


def output_format(input: Tensor) -> torch.memory_format:
    """Returns channels-last if the input is (rank 4 or 5, sliced or not), and else contiguous.

    The stride of a dimension of size 1 says nothing, and is ignored.
    """
    rank = input.dim()
    if rank not in (4, 5) or input.shape[1] <= 1:
        return torch.contiguous_format
    spatial = [dim for dim in range(rank - 1, 1, -1) if input.shape[dim] > 1]
    if not spatial:
        return torch.contiguous_format
    previous = 0
    for dim in [1, *spatial] if is_surely(input.shape[0] <= 1) else [1, *spatial, 0]:
        if input.stride(dim) <= previous:
            return torch.contiguous_format
        previous = input.stride(dim)
    return torch.channels_last if rank == 4 else torch.channels_last_3d


def gradient_format(operand: Tensor, input: Tensor) -> torch.memory_format:
    is_full_size = operand.shape == input.shape
    return output_format(input) if is_full_size else torch.contiguous_format


def dense_strides(
    shape: Sequence[int], memory_format: torch.memory_format = torch.contiguous_format
) -> tuple[int, ...]:
    order = list(range(len(shape)))
    if memory_format != torch.contiguous_format:
        order.append(order.pop(1))
    strides, stride = [0] * len(shape), 1
    for dim in reversed(order):
        strides[dim], stride = stride, stride * shape[dim]
    return tuple(strides)


def is_per_channel(term: Tensor | None, input: Tensor) -> bool:
    """Whether ``term`` varies by sample and channel only, and leaves the input's shape as it is."""
    if term is None:
        return True
    missing = input.dim() - term.dim()
    return missing >= 0 and all(
        size == 1 or (dim < 2 and size == input.shape[dim])
        for dim, size in enumerate(term.shape, missing)
    )


def spatial_terms(operands: Operands) -> list[str]:
    """Names the terms that vary in space, each of which costs a full-size read or extra pass."""
    terms = given(operands, TERMS)
    return [name for name in terms if not is_per_channel(terms[name], operands.input)]


def kernels_take_terms(operands: Operands) -> bool:
    """Whether each term is per channel or of the input's shape, in a mix that has a kernel."""
    input, residual, spatial = operands.input, operands.residual, spatial_terms(operands)
    if residual is None and not spatial:
        return True
    wider = input
    if residual is not None:
        wider = residual if residual.dtype.itemsize > input.dtype.itemsize else input
        if "add" in spatial or sum_dtype(input, residual) != wider.dtype:
            return False
    # The kernels put a per-channel shift into the norm's own offset, which comes before any scale.
    has_small_shift = operands.shift is not None and "shift" not in spatial
    if has_small_shift and ("scale" in spatial or "factor" in spatial):
        return False
    return all(
        term.shape == input.shape and term.dtype.itemsize <= real_dtype(wider).itemsize
        for term in given(operands, tuple(spatial)).values()
    )
