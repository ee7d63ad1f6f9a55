"""Which of PyTorch's devices run kernels."""

import contextlib
import functools
import importlib

import torch

from . import compiler, versions
from .errors import KernelError, is_strict
from .kernel import Device

# ROCm calls its devices "cuda" too.
KERNEL_DEVICE_TYPES: tuple[str, ...] = () if torch.version.hip else ("cuda",)
_failed: set[int] = set()

if torch.version.cuda:
    # Imported now to spare the first call 0.1 s. Importing them calls no driver function.
    with contextlib.suppress(ImportError):
        importlib.import_module(".driver", __package__)
        importlib.import_module("cuda.bindings.nvrtc")


def is_nvidia(device: torch.device) -> bool:
    return device.type in KERNEL_DEVICE_TYPES


def is_usable(device: torch.device) -> bool:
    """Whether it is an NVIDIA GPU, and opening it has not failed."""
    return device.type in KERNEL_DEVICE_TYPES and device.index not in _failed


@functools.cache
def open_device(device: torch.device) -> Device:
    try:
        compiler.nvrtc_version()  # raises KernelError if cuda-bindings is absent or does not fit
        try:
            from .driver import Gpu
        except ImportError as error:
            raise versions.missing_bindings(error) from error
        return Gpu(device.index)
    except KernelError:
        if not is_strict():  # or only the first call would raise
            _failed.add(device.index)
        raise


def default_device() -> torch.device:
    """The current NVIDIA GPU, or the CPU if there is none."""
    if "cuda" in KERNEL_DEVICE_TYPES and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")
