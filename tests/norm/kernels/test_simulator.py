"""Plants faults in the kernels, and checks that the simulator catches each of them."""

import re

import pytest
import torch

from fused_groupnorm.jit import devices
from fused_groupnorm.norm.launching.parameters import LIBRARY

from checks import check_general, check_rms, make, operands
from hardware import SMALL, TINY
from simt import Simulator, SimulatorFault
from ways import WAYS

pytestmark = pytest.mark.simulator

# Each barrier is identified by the comment on its line, which must be unique within its header.
BARRIERS = [
    (name, line[line.index("sync_block();") :])
    for name, text in LIBRARY.headers.items()
    for line in text.splitlines()
    if "sync_block();" in line and "only for speed" not in line
]
FAULTS = {
    "divergent barrier": (
        "ring_kernel.cuh",
        "sync_block();  // the totals",
        "if (thread_index() < 32) sync_block();  //",
    ),
    "out of bounds": ("memory/fragment.cuh", "row_start + (edge <", "-1 - row_start + (edge <"),
    "misaligned": ("memory/fragment.cuh", "row_start + head() +", "row_start +"),
    "deadlock": ("reduce/messages.cuh", "kTopBit - (grid_blocks() - 1)", "kTopBit - grid_blocks()"),
}


# The call that exercises each header's barriers. In each, several warps publish results, and a team
# has several blocks where the case allows it.
CASES = {
    "ring_kernel.cuh": (
        "ring-grid",
        (12, 96, 11, 11),
        "contiguous",
        lambda plan: plan.partition.set_groups >= 32 and plan.threads > 128 and plan.rounds > 1,
    ),
    "reduce/team_sum.cuh": (
        "registers-grid",
        (1, 8, 32, 32),
        "contiguous",
        lambda plan: plan.threads > 64 and plan.team_size * plan.partition.set_groups > 2,
    ),
    "lagged_kernel.cuh": (
        "registers-lagged",
        (2, 32, 24, 24),
        "channels_last",
        lambda plan: plan.partition.set_groups == 16 and plan.team_size > 1,
    ),
}


@pytest.fixture
def run_with(device, force, monkeypatch):
    def run_with(name, old, new):
        headers = dict(LIBRARY.headers)
        assert headers[name].count(old) == 1
        headers[name] = headers[name].replace(old, new)
        simulator = Simulator(TINY, headers, capacity=SMALL)
        monkeypatch.setattr(devices, "open_device", lambda _: simulator)
        if "position" in name:  # blocks of several warps, with several tiles each
            force(WAYS["ring-grid"])
            for layout in ("contiguous", "channels_last") * 2:
                check_rms("silu", **operands(device, layout, shape=(1, 32, 40, 52)))
            return
        way, shape, layout, accept = CASES.get(name, CASES["ring_kernel.cuh"])
        input, weight, bias = make(shape, device, layout=layout)
        for _ in range(8):
            force(WAYS[way], accept)
            add = torch.randn(*shape[:2], 1, 1)
            check_general(shape[1] // 2, "silu", input=input, weight=weight, bias=bias, add=add)

    return run_with


@pytest.mark.parametrize("name", [*CASES, "position_kernel.cuh"])
def test_passes_without_a_fault(run_with, name):
    run_with(name, "#pragma once", "#pragma once")


@pytest.mark.parametrize(
    ("name", "line"), BARRIERS, ids=[re.sub(".*// ", "", b) for _, b in BARRIERS]
)
def test_catches_each_removed_barrier(run_with, name, line):
    with pytest.raises((AssertionError, SimulatorFault), match=r"relative error|far off|diverg"):
        run_with(name, line, ";")


def test_catches_a_copy_that_is_not_awaited(run_with):
    with pytest.raises((AssertionError, SimulatorFault), match=r"relative error|in flight"):
        run_with("ring_kernel.cuh", "all_but(g.chunks_ahead);", "all_but(g.chunks_ahead + 1);")


@pytest.mark.parametrize("fault", FAULTS)
def test_reports(run_with, fault):
    with pytest.raises(SimulatorFault, match=fault):
        run_with(*FAULTS[fault])
