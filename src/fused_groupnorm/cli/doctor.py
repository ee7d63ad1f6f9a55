"""``python -m fused_groupnorm doctor``: what is installed, and whether it gives a right result."""

import os
import platform
from importlib import metadata

import torch

from .. import __version__
from ..explanation import explain
from ..runtime import cache, compiler, devices
from ..runtime.errors import KernelError
from .accuracy import checked_error


def run() -> int:
    device = devices.default_device()
    for name, value in (
        ("fused-groupnorm", __version__),
        ("Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"),
        ("PyTorch", f"{torch.__version__} (CUDA {torch.version.cuda or 'absent'})"),
        ("cuda-bindings", _bindings()),
        ("NVRTC", _nvrtc()),
        ("GPU", _gpu(device)),
        ("Kernel cache", _cache()),
    ):
        print(f"{name + ':':17}{value}")

    input, grad_output = torch.randn(2, 1, 256, 24, 24, device=device)
    weight, bias = torch.randn(2, 256, device=device)
    print(f"\nOne call, float32 {list(input.shape)} in 32 groups, forward and backward:")
    try:
        explanation = explain(input.requires_grad_(), 32, weight, bias)
        print(explanation)
        error = checked_error(input, 32, weight, bias, grad_output)
    except RuntimeError as failure:
        print(f"FAILED: {failure}")
        return 1
    caveat = "" if explanation.path == "kernel" else " No kernel ran."
    print(f"OK: the relative error against float64 is {error:.1e}.{caveat}")
    return 0


def _bindings() -> str:
    try:
        return metadata.version("cuda-bindings")
    except metadata.PackageNotFoundError:
        return "not installed"


def _nvrtc() -> str:
    try:
        return "{}.{}".format(*compiler.nvrtc_version())
    except KernelError as error:
        return str(error)


def _gpu(device: torch.device) -> str:
    if device.type != "cuda":
        return "no NVIDIA GPU found"
    gpu = torch.cuda.get_device_properties(device)
    return f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.multi_processor_count} SMs"


def _cache() -> str:
    folder = cache.directory()
    if folder is None:
        return "off, for lack of a private home folder; set FUSED_GROUPNORM_CACHE_DIR"
    try:
        entries = len(os.listdir(folder))
        if not cache.is_private(folder.stat()):
            return f"{folder} (not used: it must be yours, and writable by nobody else)"
    except FileNotFoundError:
        return f"{folder} (not made yet)"
    except OSError as error:
        return f"{folder} (unusable: {error.strerror})"
    return f"{folder} ({entries} entries{'' if os.access(folder, os.W_OK) else ', read-only'})"
