"""Times a call on the host and on the GPU, without waiting for the GPU."""

import time
from typing import Any, NamedTuple

import torch


class Reading(NamedTuple):
    """In seconds."""

    host: float
    gpu: float  # from the call's first op to its last, with the gaps between them


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        cuda: Any = torch.cuda
        self._stream = cuda.current_stream(device)
        self._start, self._end = (cuda.Event(enable_timing=True) for _ in range(2))
        self._start.record(self._stream)
        self._seconds = -time.perf_counter()

    def stop(self) -> None:
        self._seconds += time.perf_counter()
        self._end.record(self._stream)

    def read(self) -> Reading | None:
        """None until the GPU has got that far."""
        if not self._end.query():
            return None
        return Reading(self._seconds, self._start.elapsed_time(self._end) / 1e3)


def can_time(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.cuda.is_current_stream_capturing()
