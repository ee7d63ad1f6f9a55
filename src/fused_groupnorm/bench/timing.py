"""Clocks. Each takes calls that do the same work on different tensors, and gives one's cost."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch

Work = Callable[[], object]

_REPLAYS = 15


def device_microseconds(calls: Sequence[Work]) -> float:
    """The median over replays of a CUDA graph of all the calls. Needs a stream that can capture."""
    for _ in range(2):  # compiles, tunes and loads
        calls[0]()
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()  # the graph's pool cannot reuse it
    graph.capture_begin()
    try:
        results = [call() for call in calls]  # kept alive, so that each output has its own memory
    finally:
        graph.capture_end()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(_REPLAYS + 1)]
    for _ in range(3):
        graph.replay()
    marks[0].record()
    for mark in marks[1:]:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    milliseconds: float = statistics.median(map(torch.cuda.Event.elapsed_time, marks, marks[1:]))
    return milliseconds * 1000 / len(results)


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
