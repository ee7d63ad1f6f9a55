"""Decides from timed calls of one size whether our graphs or the stock code are to run.

Our kernels take less time than stock's, so there is doubt only where the GPU waits for the host.
"""

import enum
from statistics import median

from .stopwatch import Reading

_CALLS_BEFORE_DOUBT = 2
_ROUNDS = 6  # the first of stock's may be slow, while cuDNN makes its plans
_FEWEST_ROUNDS = 2
_CLEAR_GAIN = 1.1
_LEAST_GAIN = 1.03  # the node's own work around a call is not timed, and calls vary by this much
_GPU_LAGS = 1.1  # its time over the host's, above which the GPU sets the pace
# A longer call has filled the GPU's queue, or copies to the host. A trial would cost too much.
_MOST_SECONDS = 0.5


class Verdict(enum.Enum):
    OPEN = enum.auto()
    NO_DOUBT = enum.auto()
    WON = enum.auto()
    LOST = enum.auto()


class Contest:
    """A verdict is final."""

    def __init__(self) -> None:
        self.verdict = Verdict.OPEN
        self._ours: list[Reading] = []
        self._stock: list[Reading] = []

    @property
    def wants_stock(self) -> bool:
        """The sides take turns, so that a busy spell of the machine slows both."""
        is_behind = len(self._stock) + _CALLS_BEFORE_DOUBT <= len(self._ours)
        return self.verdict is Verdict.OPEN and is_behind

    @property
    def seconds(self) -> tuple[float, float]:
        """Ours and stock's."""
        ours, stock = map(median, self._times())
        return ours, stock

    def add(self, reading: Reading, is_stock: bool) -> None:
        if self.verdict is Verdict.OPEN:
            (self._stock if is_stock else self._ours).append(reading)
            self.verdict = self._judge()

    def _judge(self) -> Verdict:
        if len(self._ours) == _CALLS_BEFORE_DOUBT and not any(map(_waits_for_host, self._ours)):
            return Verdict.NO_DOUBT
        if len(self._stock) < _FEWEST_ROUNDS:
            return Verdict.OPEN
        # Loading weights or a busy machine only ever adds time, so the quickest call counts too.
        ours, stock = self._times()
        if min(stock) > _CLEAR_GAIN * median(ours):
            return Verdict.WON
        if len(stock) < _ROUNDS:
            return Verdict.OPEN
        is_quicker = any(_LEAST_GAIN * pick(ours) < pick(stock) for pick in (min, median))
        return Verdict.WON if is_quicker else Verdict.LOST

    def _times(self) -> tuple[list[float], list[float]]:
        return [max(each) for each in self._ours[-_ROUNDS:]], [max(each) for each in self._stock]


def _waits_for_host(reading: Reading) -> bool:
    return reading.gpu < _GPU_LAGS * reading.host and reading.host < _MOST_SECONDS
