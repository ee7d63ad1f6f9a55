"""Measures a step's GPU memory, and its time in each kind of kernel."""

import collections
import re
import warnings
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from ..jit.library import ENTRY_POINT

_MATHS = re.compile(
    "gemm|gemv|conv(?!ert)|cutlass|xmma|nvjet|winograd|fprop|dgrad|wgrad|splitk|"
    "flash|fmha|sdpa|attention",
    re.IGNORECASE,
)
# cuDNN's copies, and Inductor's pointwise kernels, which are named after the ops beside them.
_NOT_MATHS = re.compile(
    "nchwToNhwc|nhwcToNchw|Transform|AddPadding|triton_(poi|red|per)", re.IGNORECASE
)


class Split(NamedTuple):
    """Seconds of GPU time."""

    maths: float  # convolutions, matrix products and attention
    ours: float
    rest: float


class Span(NamedTuple):
    """One run of a kernel, in microseconds."""

    name: str
    stream: object
    start: float
    end: float


def kind_of(kernel: str) -> str:
    if kernel == ENTRY_POINT:
        return "ours"
    return "maths" if _MATHS.search(kernel) and not _NOT_MATHS.search(kernel) else "rest"


def split(kernels: dict[str, float]) -> Split:
    seconds = dict.fromkeys(Split._fields, 0.0)
    for name, time in kernels.items():
        seconds[kind_of(name)] += time
    return Split(**seconds)


def kernel_seconds(step: Callable[[], object]) -> dict[str, float]:
    """Runs ``step``, and returns each kernel's time, longest first. Empty if no GPU is seen."""
    if not _in_use():
        return {}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*clears events")
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
            step()
    return without_overlaps(
        Span(e.name, (e.device_index, e.device_resource_id), e.time_range.start, e.time_range.end)
        for e in profiler.events() or ()
        if e.device_type.name == "CUDA"
    )


def without_overlaps(spans: Iterable[Span]) -> dict[str, float]:
    """Returns seconds by kernel, less the time a dependent launch overlaps the kernel before it."""
    seconds: dict[str, float] = collections.defaultdict(float)
    ends: dict[object, float] = {}
    for name, stream, start, end in sorted(spans, key=lambda span: span.end):
        seconds[name] += (end - max(start, ends.get(stream, start))) / 1e6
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


def allocations() -> int:
    """Returns how many GPU allocations PyTorch has made in this process."""
    return sum(torch.cuda.memory_stats(index)["allocation.all.allocated"] for index in _in_use())


def _in_use() -> list[int]:
    count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    return [index for index in range(count) if torch.cuda.memory_reserved(index)]
