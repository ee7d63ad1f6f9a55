"""Has the nodes judge their calls by times that a test gives."""

import itertools

from fused_groupnorm.comfyui import stopwatch
from fused_groupnorm.comfyui.pacing import Pacer


class Clock:
    """Each side's seconds are a number or a ``Reading``, or a list of them that is repeated."""

    def __init__(self, monkeypatch, ours, stock, gpu_over_host=1.0):
        self.sides, self.is_gpu_done = [], True  # those that have been timed
        self.set(ours, stock)
        clock, timed = self, Pacer._timed

        class Stopwatch:
            def __init__(self, device):
                self._seconds = next(clock._seconds[clock.sides[-1]])

            def stop(self):
                pass

            def read(self):
                reading = self._seconds
                if not isinstance(reading, stopwatch.Reading):
                    reading = stopwatch.Reading(reading, reading * gpu_over_host)
                return reading if clock.is_gpu_done else None

        def note_side(pacer, contest, device, function, is_stock, *arguments):
            self.sides.append("stock" if is_stock else "ours")
            return timed(pacer, contest, device, function, is_stock, *arguments)

        monkeypatch.setattr(Pacer, "_timed", note_side)
        monkeypatch.setattr(stopwatch, "Stopwatch", Stopwatch)
        monkeypatch.setattr(stopwatch, "can_time", lambda _: True)

    def set(self, ours, stock):
        self._seconds = {
            side: itertools.cycle(seconds if isinstance(seconds, list) else [seconds])
            for side, seconds in (("ours", ours), ("stock", stock))
        }
