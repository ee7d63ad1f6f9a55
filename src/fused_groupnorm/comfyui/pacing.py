"""Times the first calls of each size, and has stock code run where our graphs are no quicker.

A seed should always give the same image. So where a call can safely be made twice, a trial of the
stock code comes before our own call, and its result is dropped. Otherwise the trial takes our
call's place.
"""

import copy
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import stopwatch
from .contest import Contest, Verdict

_MOST_SIZES = 256
_MOST_TRIALS = 24  # of all sizes together, or they would cost more than a small gain saves

Function = Callable[..., Any]


class Sides(NamedTuple):
    ours: Function
    stock: Function
    can_repeat: Callable[[], bool]  # whether a call changes nothing but its arguments


class Pacer:
    """Of one set-up of a module."""

    def __init__(self, traces: Callable[[], int]) -> None:
        """``traces`` counts them so far."""
        self.loss: tuple[float, float] | None = None  # the first, in our seconds and stock's
        self.lost_shapes: set[torch.Size] = set()  # of the first tensor, where stock code runs
        self.traces = traces
        self._contests: dict[Hashable, Contest] = {}
        self._unread: tuple[Contest, stopwatch.Stopwatch, bool] | None = None
        self._trials_left = _MOST_TRIALS
        self._has_won = False  # at all sizes that have not lost yet

    @property
    def is_judging(self) -> bool:
        return not self._has_won and any(c.verdict is Verdict.OPEN for c in self._contests.values())

    def call(self, sides: Sides, args: Any, kwargs: Any) -> Any:
        if self._has_won and self.loss is None:
            return sides.ours(*args, **kwargs)
        sizes = tuple((x.shape, x.device) for x in (*args, *kwargs.values()) if type(x) is Tensor)
        if not (sizes and stopwatch.can_time(device := sizes[0][1])):
            return sides.ours(*args, **kwargs)
        self._read()
        if (contest := self._contests.get(sizes)) is None:  # it compiles kernels and loads weights
            if len(self._contests) < _MOST_SIZES:
                self._contests[sizes] = Contest()
            return sides.ours(*args, **kwargs)
        contest.calls += 1
        if contest.wants_time and contest.wants_stock and not self._trials_left:
            self._judge_by_others(contest)
        if contest.verdict is Verdict.LOST:
            self.lost_shapes.add(sizes[0][0])
            return sides.stock(*args, **kwargs)
        if not contest.wants_time or self._has_won or self._unread:
            return sides.ours(*args, **kwargs)
        if not contest.wants_stock:
            return self._timed(contest, device, sides.ours, False, args, kwargs)
        takes_our_place = not sides.can_repeat()
        self._trials_left -= 1
        try:
            if takes_our_place:
                return self._timed(contest, device, sides.stock, True, args, kwargs)
            with torch.random.fork_rng([device] if device.type == "cuda" else []):
                self._timed(contest, device, sides.stock, True, *_copied((args, kwargs)))
        except RuntimeError:  # a lack of memory has many forms. Our call meets any other fault
            contest.verdict = Verdict.WON
            if takes_our_place:  # and may have used its arguments up
                self._trials_left = 0
                raise
        # Not timed: just after a trial, a call looks about 5% quicker than it is.
        return sides.ours(*args, **kwargs)

    def _judge_by_others(self, contest: Contest) -> None:
        contests = self._contests.values()
        if self._has_won or sum(each.lead for each in contests) >= 0:
            contest.verdict = Verdict.WON
        else:
            contest.verdict = Verdict.LOST
            self.loss = self.loss or min(contests, key=lambda each: each.lead).seconds

    def _timed(
        self,
        contest: Contest,
        device: torch.device,
        function: Function,
        is_stock: bool,
        args: Any,
        kwargs: Any,
    ) -> Any:
        traces, watch = self.traces(), stopwatch.Stopwatch(device)
        result = function(*args, **kwargs)
        watch.stop()
        if self.traces() == traces:
            self._unread = contest, watch, is_stock
        return result

    def _read(self) -> None:
        if self._unread and (reading := self._unread[1].read()):
            (contest, _, is_stock), self._unread = self._unread, None
            contest.add(reading, is_stock)
            self._has_won |= contest.verdict is Verdict.WON_ON_HOST
            if contest.verdict is Verdict.LOST:
                self.loss = self.loss or contest.seconds


def _copied(value: Any) -> Any:
    """A UNet uses up the lists that a ControlNet gives it, and a VAE may overwrite its input."""
    if type(value) in (list, tuple):
        return type(value)(map(_copied, value))
    if isinstance(value, dict):
        twin = copy.copy(value)
        twin.update({key: _copied(each) for key, each in value.items()})
        return twin
    return value.clone() if type(value) is Tensor else value
