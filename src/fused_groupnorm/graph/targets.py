"""The devices for which graphs are rewritten."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

import torch

from ..convolution.variant import CAPABILITY
from ..jit import devices
from ..jit.errors import KernelError

_takes_every_device = ContextVar("takes_every_device", default=False)


def is_target(device: torch.device) -> bool:
    return devices.is_usable(device) or _takes_every_device.get()


def has_convolution_kernel(device: torch.device) -> bool:
    try:
        return devices.is_usable(device) and devices.open_device(device).capability == CAPABILITY
    except KernelError:  # the norm's first call says why
        return False


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


@contextlib.contextmanager
def every_device() -> Iterator[None]:
    """Shows without a GPU what would be fused. PyTorch's ops stand in for the kernels."""
    token = _takes_every_device.set(True)
    try:
        yield
    finally:
        _takes_every_device.reset(token)
