"""Whether PyTorch, cuda-bindings, NVRTC and the driver fit together. Each misfit has a remedy."""

import re

import torch

from .errors import KernelError

Version = tuple[int, ...]

_OLDEST_BINDINGS = (12, 9, 4)  # as in pyproject.toml, which --no-deps and conda pass over
_OLDEST_NVRTC = (12, 6)  # the oldest that a supported PyTorch brings


def missing_bindings(error: Exception) -> KernelError:
    return KernelError(f"cuda-bindings cannot be imported ({error}). {_bindings_remedy()}")


def nvrtc_remedy() -> str:
    if _pytorch_major() is None:
        return "Install a CUDA build of PyTorch, which brings NVRTC"
    return (
        f"Reinstall PyTorch with its dependencies, which include NVRTC {torch.version.cuda}, and "
        "take any other CUDA off LD_LIBRARY_PATH"
    )


def check_bindings(version: str) -> None:
    numbers = tuple(map(int, re.findall(r"\d+", version)[:3]))
    if numbers < _OLDEST_BINDINGS:
        raise KernelError(f"cuda-bindings {version} is too old. {_bindings_remedy()}")
    if _pytorch_major() not in (None, numbers[0]):
        raise KernelError(
            f"cuda-bindings {version} does not match PyTorch's CUDA {torch.version.cuda}. "
            f"{_bindings_remedy()}"
        )


def check_nvrtc(version: Version) -> None:
    if version < _OLDEST_NVRTC:
        raise KernelError(
            f"NVRTC {_text(version)} is older than the {_text(_OLDEST_NVRTC)} that the kernels "
            f"need. {nvrtc_remedy()}"
        )
    if _pytorch_major() not in (None, version[0]):
        raise KernelError(
            f"NVRTC {_text(version)} does not match PyTorch's CUDA {torch.version.cuda}. "
            f"{nvrtc_remedy()}"
        )


def check_driver(driver: Version, nvrtc: Version, is_ptx: bool) -> None:
    """A driver loads machine code of any minor version, but no PTX newer than itself."""
    if nvrtc[0] > driver[0] or (is_ptx and nvrtc > driver):
        raise KernelError(
            f"NVRTC {_text(nvrtc)} is newer than the driver, which supports CUDA {_text(driver)}. "
            "Update the NVIDIA driver, or install a PyTorch built for that CUDA version or older"
        )


def _bindings_remedy() -> str:
    major = _pytorch_major()
    if major is None:
        return "Install a CUDA build of PyTorch"
    oldest = _text(max(_OLDEST_BINDINGS, (major,)))
    return f'Run: pip install "cuda-bindings>={oldest},<{major + 1}"'


def _pytorch_major() -> int | None:
    return int(torch.version.cuda.partition(".")[0]) if torch.version.cuda else None


def _text(version: Version) -> str:
    return ".".join(map(str, version))
