"""The simulator can fail: it catches each of these faults when it is planted in the kernels."""

import re

import pytest
import torch

from fused_groupnorm.cuda import compiler, devices
from fused_groupnorm.cuda.geometry import Strategy

from checks import check, make
from hardware import TINY
from simt import Simulator, SimulatorFault

pytestmark = pytest.mark.simulator

BARRIERS = [
    (name, line.strip())
    for name in ("group_norm.cuh", "exchange.cuh", "backward.cuh", "affine_gradients.cuh")
    for line in compiler.headers()[name].splitlines()
    if "sync_block();" in line
]
FAULTS = {
    "divergent barrier": (
        "group_norm.cuh",
        "sync_block();  // the totals",
        "if (thread_index() < 32) sync_block();  //",
    ),
    "out of bounds": ("tile.cuh", "row_start + (edge <", "-1 - row_start + (edge <"),
    "misaligned": ("tile.cuh", "row_start + head() +", "row_start +"),
    "deadlock": ("exchange.cuh", "kTopBit - (blocks - 1)", "kTopBit - blocks"),
}


def needs_every_barrier(plan):
    several_warps_publish = plan.cut.slab_groups >= 32 and plan.threads > 128
    return several_warps_publish and (plan.team_size > 1 or plan.strategy is Strategy.BLOCK)


@pytest.fixture
def run_with(device, force, monkeypatch):
    def run_with(name, old, new):
        headers = dict(compiler.headers())
        assert headers[name].count(old) == 1
        headers[name] = headers[name].replace(old, new)
        simulator = Simulator(TINY, headers)
        monkeypatch.setattr(devices, "open_device", lambda _: simulator)
        input, weight, bias = make((12, 96, 121), device)
        for strategy in 5 * [Strategy.GRID, Strategy.BLOCK]:
            force(strategy, needs_every_barrier)
            check(input + torch.randn(12, 96, 1), 48, weight, bias)

    return run_with


def test_passes_without_a_fault(run_with):
    run_with("group_norm.cuh", "// the totals", "// those totals")


@pytest.mark.parametrize(
    ("name", "line"), BARRIERS, ids=[re.sub(".*// ", "", b) for _, b in BARRIERS]
)
def test_catches_each_removed_barrier(run_with, name, line):
    with pytest.raises(AssertionError, match=r"relative error|too far off"):
        run_with(name, line, "")


def test_catches_a_copy_that_is_not_awaited(run_with):
    with pytest.raises((AssertionError, SimulatorFault), match=r"relative error|in flight"):
        run_with("ring.cuh", "(g.ring_chunks - 1);", "(g.ring_chunks);")


@pytest.mark.parametrize("fault", FAULTS)
def test_reports(run_with, fault):
    with pytest.raises(SimulatorFault, match=fault):
        run_with(*FAULTS[fault])
