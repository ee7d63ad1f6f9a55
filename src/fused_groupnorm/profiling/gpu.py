"""Measures a step's GPU memory, and its time in each kernel."""

import collections
import gc
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch.profiler import ProfilerActivity

from .. import compat
from .kinds import Kernel

_OP = re.compile(r"\w+::\w+")


class Span(NamedTuple):
    """One run of a kernel, in nanoseconds."""

    kernel: Kernel
    stream: object
    start: int
    end: int


def seconds_by_kernel(step: Callable[[], object]) -> dict[Kernel, float]:
    """Runs ``step``, and returns each kernel's time, longest first. Empty if no GPU is seen."""
    if not _in_use():
        return {}
    activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*clears events")
        with torch.profiler.profile(activities=activities) as profiler:
            step()
    return without_overlaps(spans_of(compat.profiled_events(profiler)))


def kernel_seconds(step: Callable[[], object]) -> dict[str, float]:
    """As ``seconds_by_kernel``, but by name alone."""
    seconds: dict[str, float] = collections.defaultdict(float)
    for kernel, time in seconds_by_kernel(step).items():
        seconds[kernel.name] += time
    return dict(sorted(seconds.items(), key=lambda item: -item[1]))


def spans_of(events: Sequence[compat.ProfiledEvent]) -> list[Span]:
    """Returns the GPU's events, each with the op that launched it, on whichever thread."""
    # The driver numbers its own calls apart from the ops, so an id alone does not mean an op.
    ops = {e.id: e.name for e in events if e.stream is None and _OP.fullmatch(e.name)}
    return [
        Span(Kernel(e.name, ops.get(e.op_id) if e.op_id else None), e.stream, e.start, e.end)
        for e in events
        if e.stream is not None
    ]


def without_overlaps(spans: Iterable[Span]) -> dict[Kernel, float]:
    """Returns seconds by kernel, less the time a dependent launch overlaps the kernel before it."""
    seconds: dict[Kernel, float] = collections.defaultdict(float)
    ends: dict[object, int] = {}
    for kernel, stream, start, end in sorted(spans, key=lambda span: span.end):
        seconds[kernel] += (end - max(start, ends.get(stream, start))) / 1e9
        ends[stream] = end
    return dict(sorted(seconds.items(), key=lambda item: -item[1]))


def synchronize() -> None:
    for index in _in_use():
        torch.cuda.synchronize(index)


def reset_peak() -> None:
    for index in _in_use():
        torch.cuda.reset_peak_memory_stats(index)


def peak_bytes() -> int:
    return sum(map(torch.cuda.max_memory_allocated, _in_use()))


def allocated_bytes() -> int:
    return sum(map(torch.cuda.memory_allocated, _in_use()))


def live_bytes() -> int:
    """Returns the allocated bytes, without those that only garbage holds."""
    if _in_use():
        gc.collect()
    return allocated_bytes()


def allocations() -> int:
    """Returns how many GPU allocations PyTorch has made in this process."""
    return sum(torch.cuda.memory_stats(index)["allocation.all.allocated"] for index in _in_use())


def _in_use() -> list[int]:
    count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    return [index for index in range(count) if torch.cuda.memory_reserved(index)]
