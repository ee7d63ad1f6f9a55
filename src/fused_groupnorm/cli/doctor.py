"""``python -m fused_groupnorm doctor``: what is installed, and whether it gives a right result."""

import os
import platform
from importlib import metadata

import torch
from torch import Tensor, nn

from .. import __version__
from ..explanation import explain
from ..fusing import fuse
from ..graph import targets
from ..jit import cache, compiler, devices
from ..jit.errors import KernelError
from .accuracy import checked_error

_BACKENDS = frozenset({"fused_groupnorm", "fused_groupnorm_inductor"})
_LARGEST_DIFFERENCE = 5e-3  # the convolution may round to TensorFloat-32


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

    print("\nThe graph pass, on a small block:")
    try:
        print(f"OK: {_graph_pass(device)}")
    except Exception as failure:  # Dynamo has many types of its own
        print(f"FAILED: {failure}")
        return 1
    return 0


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv, self.norm = nn.Conv2d(32, 32, 3, padding=1), nn.GroupNorm(4, 32)

    def forward(self, x: Tensor) -> Tensor:
        h: Tensor = self.norm(self.conv(x) + x)
        return h * h.sigmoid()


def _graph_pass(device: torch.device) -> str:
    block, input = _Block().to(device), torch.randn(2, 32, 16, 16, device=device)
    with torch.no_grad(), targets.every_device():
        expected, report = block(input), fuse(block, graph=True)
        difference = float((block(input) - expected).norm() / expected.norm())
    if not report.fused:
        raise RuntimeError(f"nothing was fused.\n{report}")
    if not difference < _LARGEST_DIFFERENCE:
        raise RuntimeError(f"the output is off by {difference:.1e}")
    if missing := _BACKENDS.difference(torch.compiler.list_backends()):
        return f"fuse(graph=True) works. Install the package for backend={min(missing)!r}."
    return f"fuse(graph=True) differs from stock by {difference:.1e}, and both backends are found."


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
