"""Decides from timed calls of one size whether our graphs or the stock code are to run.

Our kernels take less time than stock's, so there is doubt only where the GPU waits for the host.
A shared host's speed can halve for a while. So the sides take turns, each call of stock's is
compared with the last of ours, and these rounds go on until one side has a clear lead.
"""

import enum
import math
from statistics import median

from .stopwatch import Reading

_CALLS_BEFORE_DOUBT = 2
_MOST_TRIALS = 12
_LEAST_GAIN = 1.05  # the node's own work around a call is not timed
_MOST_PER_ROUND = 0.15  # in the logarithm of a gain, so that no one stall decides
_CLEAR_LEAD = 2 * _MOST_PER_ROUND
_GPU_LAGS = 1.2  # its time over the host's, above which the GPU sets the pace
# A longer call has filled the GPU's queue, or copies to the host. A trial would cost too much.
_MOST_SECONDS = 0.5


class Verdict(enum.Enum):
    OPEN = enum.auto()
    NO_DOUBT = enum.auto()
    WON = enum.auto()
    WON_ON_HOST = enum.auto()  # whose work is much the same at all sizes
    LOST = enum.auto()


class Contest:
    """A verdict is final."""

    def __init__(self) -> None:
        self.verdict = Verdict.OPEN
        self._ours: list[Reading] = []
        self._stock: list[Reading] = []
        self.calls = 0  # since the first, timed or not

    @property
    def wants_time(self) -> bool:
        """Every second call, since a step's two halves, with and without the prompt, may differ."""
        return self.verdict is Verdict.OPEN and self.calls % 2 == 1

    @property
    def wants_stock(self) -> bool:
        return len(self._stock) + _CALLS_BEFORE_DOUBT <= len(self._ours)

    @property
    def lead(self) -> float:
        """Ours, so far."""
        return sum(_score(max(ours), max(stock)) for ours, stock in self._rounds())

    @property
    def seconds(self) -> tuple[float, float]:
        """Ours and stock's."""
        ours, stock = (median(map(max, side)) for side in zip(*self._rounds(), strict=True))
        return ours, stock

    def add(self, reading: Reading, is_stock: bool) -> None:
        if self.verdict is Verdict.OPEN:
            (self._stock if is_stock else self._ours).append(reading)
            self.verdict = self._judge()

    def _judge(self) -> Verdict:
        if len(self._ours) == _CALLS_BEFORE_DOUBT and not any(map(_waits_for_host, self._ours)):
            return Verdict.NO_DOUBT
        if abs(self.lead) < _CLEAR_LEAD and len(self._stock) < _MOST_TRIALS:
            return Verdict.OPEN
        if self.lead <= 0:
            return Verdict.LOST
        on_host = median(_score(ours.host, stock.host) for ours, stock in self._rounds())
        return Verdict.WON_ON_HOST if on_host > 0 else Verdict.WON

    def _rounds(self) -> list[tuple[Reading, Reading]]:
        """All but the first, in which cuDNN makes its plans for stock."""
        return list(zip(self._ours[_CALLS_BEFORE_DOUBT:], self._stock[1:], strict=False))


def _score(ours: float, stock: float) -> float:
    return max(-_MOST_PER_ROUND, min(math.log(stock / (_LEAST_GAIN * ours)), _MOST_PER_ROUND))


def _waits_for_host(reading: Reading) -> bool:
    return reading.gpu < _GPU_LAGS * reading.host and reading.host < _MOST_SECONDS
