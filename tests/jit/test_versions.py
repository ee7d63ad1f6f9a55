"""A missing or mismatched NVRTC, cuda-bindings or driver gives one message with the remedy."""

import functools
import re
import sys
import types
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from packaging.requirements import Requirement

from fused_groupnorm import group_norm_silu
from fused_groupnorm.jit import compiler, devices
from fused_groupnorm.jit.errors import KernelError


@pytest.fixture
def install(monkeypatch):
    """Pretends that these versions are installed. None is missing."""

    def install(cuda, bindings, nvrtc):
        def version():
            if nvrtc is None:
                raise RuntimeError("no libnvrtc.so\nand a long list of folders")
            return 0, *nvrtc

        library = types.SimpleNamespace(
            nvrtcVersion=version, nvrtcGetSupportedArchs=lambda: (0, [75, 80, 90])
        )
        package = bindings and types.SimpleNamespace(__version__=bindings)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setitem(sys.modules, "cuda.bindings", package)
        monkeypatch.setitem(sys.modules, "cuda.bindings.nvrtc", library)
        monkeypatch.setattr(compiler, "_nvrtc", functools.cache(compiler._nvrtc.__wrapped__))

    return install


@pytest.mark.parametrize(
    ("installed", "cause", "remedy"),
    [
        (("13.0", None, (13, 0)), "cannot be imported", '"cuda-bindings>=12.9.4,<14"'),
        (("12.8", "12.8.0", (12, 8)), "12.8.0 is too old", '"cuda-bindings>=12.9.4,<14"'),
        (("13.0", "13.0.3", None), "(no libnvrtc.so)", "Reinstall PyTorch"),
        (("12.8", "12.9.4", (12, 1)), "NVRTC 12.1 is older", "LD_LIBRARY_PATH"),
        (("11.8", "13.0.3", None), "cannot be loaded", "for CUDA 12.6 or newer"),
        ((None, "13.0.3", None), "cannot be loaded", "Install a CUDA build"),
    ],
)
def test_one_warning_and_right_results(install, monkeypatch, installed, cause, remedy):
    install(*installed)
    monkeypatch.setattr(devices, "KERNEL_DEVICE_TYPES", ("cpu",))
    monkeypatch.setenv("FUSED_GROUPNORM_STRICT", "0")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for size in (5, 6):
            input = torch.randn(2, 8, size)
            torch.testing.assert_close(group_norm_silu(input, 4), F.silu(F.group_norm(input, 4)))
    (message,) = [str(warning.message) for warning in caught]
    assert cause in message
    assert remedy in message
    assert "\n" not in message


def test_driver_must_be_able_to_load_what_nvrtc_makes(install):
    install("13.0", "13.0.3", (13, 2))
    compiler.check_driver(13000, 90)  # machine code
    compiler.check_driver(13020, 120)  # PTX
    for driver, capability, supported in [(12080, 90, "12.8"), (13010, 120, "13.1")]:
        with pytest.raises(KernelError, match=f"supports CUDA {supported}. Update the NVIDIA"):
            compiler.check_driver(driver, capability)


@pytest.mark.parametrize(
    "installed",
    [("12.6", "13.5.1", (12, 6)), ("13.0", "12.9.4", (13, 0)), ("12.8", "13.0.3", (13, 0))],
)
def test_major_versions_need_not_match(install, installed):
    install(*installed)
    assert compiler.nvrtc_version() == installed[2]


@pytest.mark.parametrize(
    ("system", "machine", "is_asked_for"),
    [
        ("linux", "x86_64", True),
        ("linux", "aarch64", True),
        ("win32", "AMD64", True),
        ("win32", "ARM64", False),
        ("linux", "ppc64le", False),
        ("darwin", "arm64", False),
        ("darwin", "x86_64", False),
    ],
)
def test_bindings_are_asked_for_only_where_pytorch_has_cuda(system, machine, is_asked_for):
    project = (Path(__file__).parents[2] / "pyproject.toml").read_text()
    marker = Requirement(re.search('"(cuda-bindings.*)"', project)[1]).marker
    assert marker.evaluate({"sys_platform": system, "platform_machine": machine}) == is_asked_for
