"""Allocates results with as little host time as PyTorch allows."""

from collections.abc import Callable

import torch
from torch import Tensor

Allocate = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]


def allocator(device: torch.device) -> Allocate:
    """``torch.empty_strided(shape, strides, dtype=dtype)`` on this device."""

    def public(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    # What torch.compile's generated code calls. It skips the dispatcher, so it knows only the
    # current device, and does not fill new memory as deterministic mode asks.
    direct: Allocate | None = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)
    if device.type != "cuda" or direct is None:
        return public
    index, current = device.index, torch._C._cuda_getDevice
    is_deterministic = torch._C._get_deterministic_algorithms

    def fast(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if current() == index and not is_deterministic():
            return direct(shape, strides, dtype)
        return public(shape, strides, dtype)

    return fast
