"""Allocates results with as little host time as PyTorch allows."""

from collections.abc import Callable

import torch
from torch import Tensor

from .. import compat

Allocate = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]


def allocator(device: torch.device) -> Allocate:
    """Returns a fast ``torch.empty_strided(shape, strides, dtype=dtype)`` for this device."""

    def public(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    if device.type != "cuda":
        return public
    direct = compat.empty_strided_cuda
    index, current, is_deterministic = device.index, compat.current_device, compat.is_deterministic

    def fast(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if current() == index and not is_deterministic():
            return direct(shape, strides, dtype)
        return public(shape, strides, dtype)

    return fast
