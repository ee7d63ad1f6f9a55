"""What installing and importing the package involves."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

import fused_groupnorm
from fused_groupnorm import group_norm_silu

from checks import make

ROOT = Path(__file__).parents[1]


def test_public_names():
    assert fused_groupnorm.__all__ == [
        "GroupNorm",
        "GroupNormSiLU",
        "explain",
        "fuse",
        "group_norm",
        "group_norm_silu",
        "merge_moments",
        "normalize_tile",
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
assert fused_groupnorm.cuda.devices.open_device.cache_info().misses == 0
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_wheel_works_with_no_compiler_on_the_path(tmp_path):
    builder = pytest.importorskip("hatchling.builders.wheel").WheelBuilder(str(ROOT))
    (wheel,) = builder.build(directory=str(tmp_path), versions=["standard"])
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    source = ROOT / "src"
    shipped = [p for p in source.rglob("*") if p.suffix in (".cuh", ".csv", ".typed", ".py")]
    assert all((tmp_path / "site" / path.relative_to(source)).exists() for path in shipped)

    environment = {**os.environ, "PATH": "", "FUSED_GROUPNORM_CACHE_DIR": str(tmp_path / "cache")}
    command = [sys.executable, "-m", "fused_groupnorm", "doctor"]
    subprocess.run(command, cwd=tmp_path / "site", env=environment, check=True)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1, 256, 24, 24), (2, 320, 64, 64), (1, 128, 512, 512)], ids=str)
def test_needs_little_memory_beyond_the_output(device, layout, shape):
    input, weight, bias = make(shape, device, torch.bfloat16, layout)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    output = group_norm_silu(input, 32, weight, bias)
    extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    assert extra < output.nbytes / 100 + 1e6
