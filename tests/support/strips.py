"""What the tests of strips share."""

import contextlib
import copy
import ctypes
import re
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves

from fused_groupnorm import fuse
from fused_groupnorm.graph.strips import budget, host_memory, planning, sweeps
from fused_groupnorm.graph.strips.schedule import Schedule

from fusing import error, prepared, without_tf32
from hardware import HAS_GPU


@pytest.fixture(autouse=True)
def pinned(monkeypatch):
    """The addresses that are pinned. Without a GPU, plain memory stands in."""
    addresses, pin, unpin = set(), host_memory._pin, host_memory._unpin

    def bytes_of(block, _):
        memory = (ctypes.c_char * block.size).from_address(block.address)
        memory.owner = block
        return torch.frombuffer(memory, dtype=torch.uint8)

    def pinning(address, *rest):
        addresses.add(address)
        return HAS_GPU and pin(address, *rest)

    def unpinning(address, *rest):
        addresses.remove(address)
        return HAS_GPU and unpin(address, *rest)

    monkeypatch.setattr(host_memory, "_pin", pinning)
    monkeypatch.setattr(host_memory, "_unpin", unpinning)
    monkeypatch.setattr(host_memory, "_SMALLEST_SLAB", 2**18)
    if not HAS_GPU:
        monkeypatch.setattr(host_memory, "_bytes_of", bytes_of)
    return addresses


@contextlib.contextmanager
def cut_into(height, spills=True):
    """Has each call with a limit run in strips of this height. Gives the schedules that ran.

    If it `spills`, all that is kept goes to the host. Otherwise it is kept in whole buffers.
    """
    budget_for, start, ran = budget.budget_for, sweeps.Run.__init__, []

    def forced(*arguments):
        chosen = budget_for(*arguments)
        left = [0 if spills else 2**40] * len(chosen.heights)
        return chosen._replace(
            heights=[height * bool(h) for h in chosen.heights], left_to_chunks=left
        )

    def recording(run, schedule, *rest):
        ran.append(schedule)
        start(run, schedule, *rest)

    with (
        mock.patch.object(budget, "budget_for", forced),
        mock.patch.object(planning, "Schedule", lambda *given: Schedule(*given[:3], spills)),
        mock.patch.object(budget, "_SHARE_FOR_HOST", 2**40 if spills else 1),
        mock.patch("fused_groupnorm.graph.strips.whole_run.peak_bytes", return_value=2**41),
        mock.patch.object(sweeps.Run, "__init__", recording),
    ):
        yield ran


def assert_exact_in_strips(stock, run, *heights, limit=2e-5, spills=True):
    """Returns the last schedule."""
    model = copy.deepcopy(prepared(stock))
    with torch.no_grad(), without_tf32():
        wanted = tree_leaves(run(stock))
        for number, height in enumerate(heights):
            fuse(model, graph=True, memory_limit=2**34 + number)  # another limit, another plan
            with cut_into(height, spills) as ran:
                ours = tree_leaves(run(model))
            assert ran
            for mine, theirs in zip(ours, wanted, strict=True):
                assert error(mine, theirs) < limit, (height, error(mine, theirs))
    return ran[-1]


def least_limit(model, run):
    """The limit that the error for a tiny one names."""
    fuse(model, graph=True, memory_limit=1)
    with torch.no_grad(), pytest.raises(torch.OutOfMemoryError, match="too little") as caught:
        run(model)
    return int(re.search(r"memory_limit of (\d+)", str(caught.value))[1])
