"""Checks the versions of cuda-bindings, NVRTC and the driver. Each error names a remedy.

They need not share PyTorch's major CUDA version: cuda-bindings takes the NVRTC that is installed,
and asks the driver for each function by the version that introduced it.
"""

import re

import torch

from .errors import KernelError

Version = tuple[int, ...]

_OLDEST_BINDINGS = (12, 9, 4)  # as in pyproject.toml, which --no-deps and conda pass over
_OLDEST_NVRTC = (12, 6)  # the oldest that the kernels are tested with


def missing_bindings(error: Exception) -> KernelError:
    return KernelError(f"cuda-bindings cannot be imported ({error}). {_bindings_remedy()}")


def nvrtc_remedy() -> str:
    if not torch.version.cuda or _numbers(torch.version.cuda) < _OLDEST_NVRTC:
        return f"Install a CUDA build of PyTorch, for CUDA {_text(_OLDEST_NVRTC)} or newer"
    return (
        f"Reinstall PyTorch with its dependencies, which include NVRTC {torch.version.cuda}, and "
        "take any other CUDA off LD_LIBRARY_PATH"
    )


def check_bindings(version: str) -> None:
    if _numbers(version) < _OLDEST_BINDINGS:
        raise KernelError(f"cuda-bindings {version} is too old. {_bindings_remedy()}")


def check_nvrtc(version: Version) -> None:
    if version < _OLDEST_NVRTC:
        raise KernelError(
            f"NVRTC {_text(version)} is older than the {_text(_OLDEST_NVRTC)} that the kernels "
            f"need. {nvrtc_remedy()}"
        )


def check_driver(driver: Version, nvrtc: Version, is_ptx: bool) -> None:
    """Raises KernelError if the driver's major version is below NVRTC's, or for PTX its minor."""
    if nvrtc[0] > driver[0] or (is_ptx and nvrtc > driver):
        raise KernelError(
            f"NVRTC {_text(nvrtc)} is newer than the driver, which supports CUDA {_text(driver)}. "
            "Update the NVIDIA driver, or install a PyTorch built for that CUDA version or older"
        )


def _bindings_remedy() -> str:
    if not torch.version.cuda:
        return "Install a CUDA build of PyTorch"
    return f'Run: pip install "cuda-bindings>={_text(_OLDEST_BINDINGS)},<14"'


def _numbers(version: str) -> Version:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def _text(version: Version) -> str:
    return ".".join(map(str, version))
