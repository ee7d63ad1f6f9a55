"""The plans and code paths of GPUs other than the one at hand."""

import pytest
import torch

from fused_groupnorm.jit import compiler, devices

from checks import check, make
from hardware import GPUS
from simt import Simulator

SHAPES = [(1, 256, 24, 24), (2, 1280, 16, 16), (1, 320, 63, 63)]


@pytest.mark.simulator
@pytest.mark.parametrize("name", ["T4", "H100"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_full_size_plans_in_the_simulator(device, monkeypatch, layout, name, shape):
    simulator = Simulator(GPUS[name], async_copies=name != "T4")
    monkeypatch.setattr(devices, "open_device", lambda _: simulator)
    input, weight, bias = make(shape, device, torch.bfloat16, layout)
    check(input, 32, weight, bias)
    assert simulator.launches >= 2


@pytest.mark.gpu
def test_code_for_the_oldest_gpu(device, monkeypatch, layout, dtype):
    """It has no asynchronous copies and rounds to bfloat16 by hand. Any newer GPU runs its PTX."""
    from fused_groupnorm.jit.driver import Gpu

    gpu = Gpu(device.index)
    gpu.capability = 75
    gpu.limits = GPUS["T4"]._replace(sm_count=min(gpu.limits.sm_count, 40))
    monkeypatch.setattr(compiler, "target_for", lambda *_: "compute_75")
    monkeypatch.setattr(devices, "open_device", lambda _: gpu)
    input, weight, bias = make((2, 320, 63, 63), device, dtype, layout)
    check(input, 32, weight, bias)
