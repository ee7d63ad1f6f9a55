"""Timers. Each takes calls that do the same work on different tensors, and returns one's cost."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch

Work = Callable[[], object]

_REPLAYS = 15
_FIRST_REPLAYS = 3
# Replays this long vary little, so the first few suffice. Slow baselines would dominate a run.
_LONG_MILLISECONDS = 2.0

# Keeps a memory pool alive for the next graph: getting memory from the driver is slow.
_last_graph: list[torch.cuda.CUDAGraph] = []


def device_microseconds(calls: Sequence[Work]) -> float:
    """The median over replays of a CUDA graph of all the calls. Needs a stream that can capture."""
    calls[0]()  # compiles, tunes and loads
    _release_memory_if_scarce()  # a graph's pool cannot use what PyTorch has cached outside it
    milliseconds = _median_replay(_captured(calls))
    _release_memory_if_scarce()  # nor the other way round
    return milliseconds * 1000 / len(calls)


def _captured(calls: Sequence[Work]) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    graph.capture_begin(pool=_last_graph[0].pool() if _last_graph else None)
    try:
        results = [call() for call in calls]  # kept alive, so that each output has its own memory
    finally:
        graph.capture_end()
    del results
    _last_graph[:] = [graph]
    return graph


def _median_replay(graph: torch.cuda.CUDAGraph) -> float:
    times = _replay_milliseconds(graph, _FIRST_REPLAYS)
    if min(times) < _LONG_MILLISECONDS:
        times = _replay_milliseconds(graph, 1 + _REPLAYS)
    return statistics.median(times[1:])  # the first includes the wait for the host


def _replay_milliseconds(graph: torch.cuda.CUDAGraph, count: int) -> list[float]:
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
    marks[0].record()
    for mark in marks[1:]:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    return list(map(torch.cuda.Event.elapsed_time, marks, marks[1:]))


def _release_memory_if_scarce() -> None:
    if torch.cuda.memory_reserved() > torch.cuda.get_device_properties().total_memory / 4:
        _last_graph.clear()
        torch.cuda.empty_cache()


def wall_microseconds(calls: Sequence[Work]) -> float:
    """The median wall time, without graphs, and including any GPU work that the calls queue."""
    rounds = []
    for _ in range(_REPLAYS + 1):
        start = time.perf_counter()
        for call in calls:
            call()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        rounds.append(time.perf_counter() - start)
    return statistics.median(rounds[1:]) * 1e6 / len(calls)


def peak_bytes(call: Work) -> int:
    """The most GPU memory that one call holds at a time, its results included."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before
