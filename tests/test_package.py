"""What installing and importing the package involves."""

import subprocess
import sys
import tarfile
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

import fused_groupnorm
from fused_groupnorm import group_norm_silu

from checks import make

ROOT = Path(__file__).parents[1]


def test_public_names():
    assert fused_groupnorm.__all__ == [
        "GroupNorm",
        "GroupNormSiLU",
        "add_group_norm",
        "autotune",
        "channel_rms_norm",
        "explain",
        "fuse",
        "group_norm",
        "group_norm_silu",
        "merge_moments",
        "normalize_tile",
        "profile",
        "tile_moments",
        "unfuse",
    ]


def test_import_touches_no_gpu_and_no_compiler():
    program = """
import sys, torch
del torch.distributed.ProcessGroup, torch.distributed.all_reduce  # as in a build without them
import fused_groupnorm
assert fused_groupnorm.GroupNorm(2, 4)(torch.ones(2, 4, 3)).shape == (2, 4, 3)
assert not torch.cuda.is_initialized()
assert "torch._dynamo" not in sys.modules
assert "torch.distributed.tensor" not in sys.modules
assert fused_groupnorm.jit.devices.open_device.cache_info().misses == 0
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_wheel_works_with_no_compiler_on_the_path():
    pytest.importorskip("hatchling")
    subprocess.run([sys.executable, ROOT / "tools" / "check_install.py", "--offline"], check=True)


def test_sdist_holds_all_that_the_wheel_and_the_tests_need(tmp_path):
    sdists = pytest.importorskip("hatchling.builders.sdist")
    wheels = pytest.importorskip("hatchling.builders.wheel")
    (sdist,) = sdists.SdistBuilder(str(ROOT)).build(directory=str(tmp_path))
    with tarfile.open(sdist) as archive:
        archive.extractall(tmp_path, filter="data")
    unpacked = Path(sdist.removesuffix(".tar.gz"))
    assert {path.name for path in unpacked.iterdir()} - {".gitignore", "PKG-INFO"} == {
        *("CHANGELOG.md", "LICENSE", "README.md", "pyproject.toml"),
        *("docs", "examples", "src", "tests", "tools"),
    }
    assert not list(unpacked.rglob("__pycache__"))
    assert files_in(unpacked / "tests") == files_in(ROOT / "tests")

    (wheel,) = wheels.WheelBuilder(str(unpacked)).build(
        directory=str(tmp_path), versions=["standard"]
    )
    with zipfile.ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert shipped == files_in(ROOT / "src")


def files_in(folder):
    paths = (path for path in folder.rglob("*") if "__pycache__" not in path.parts)
    return {path.relative_to(folder).as_posix() for path in paths if path.is_file()}


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1, 256, 24, 24), (2, 320, 64, 64), (1, 128, 512, 512)], ids=str)
def test_needs_little_memory_beyond_the_output(device, layout, shape):
    input, weight, bias = make(shape, device, torch.bfloat16, layout)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    output = group_norm_silu(input, 32, weight, bias)
    extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    assert extra < output.nbytes / 100 + 1e6


def test_comfyui_gets_the_dependencies_but_pytorch():
    lines = (ROOT / "requirements.txt").read_text().splitlines()
    declared = [r for r in metadata.requires("fused-groupnorm") if "extra ==" not in r]
    wanted = [r for r in map(Requirement, declared) if r.name != "torch"]
    assert [Requirement(line) for line in lines if not line.startswith("#")] == wanted


def test_comfyui_registry_gets_our_version():
    assert f'\nversion = "{fused_groupnorm.__version__}"' in (ROOT / "pyproject.toml").read_text()
