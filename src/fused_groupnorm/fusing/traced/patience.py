"""Decides whether a call that no graph serves is worth another trace."""

import collections
import re
from typing import NamedTuple

_MOST_TRACES = 64
_FIRST_WAIT = 4  # calls, before asking again which guard fails. That takes up to a millisecond
_LONGEST_WAIT = 256

_SOURCE = re.compile(r"[LG]\['(\w+)'\](?:\.\w+|\[[^\[\]]*\])*")
_WAY_TO_MODULE = re.compile(r"^L\['\w+'\](?:\._modules\[[^\]]*\])*")


class _Limits(NamedTuple):
    """How often one guard may fail."""

    in_a_row: int  # each time in the very next call
    in_all: int


# Users try a few sizes and options to warm up. What a model changes itself goes on changing.
_FOR_ARGUMENTS, _FOR_STATE = _Limits(6, 32), _Limits(2, 8)


class Miss(NamedTuple):
    """A guard that has failed."""

    text: str  # in the model's own names
    subject: str  # what it reads. That is the same from each module above the one that holds it
    is_on_argument: bool  # or on a size, which follows the arguments'
    shapes: object  # of the call's tensors, if it is on a size

    @staticmethod
    def of(guard: str, arguments: set[str], shapes: object) -> "Miss":
        source = _SOURCE.search(guard)
        if source is None:
            return Miss(guard, re.sub(r"\d+", "", guard), True, None)
        is_on_argument = source[0].startswith("L") and source[1] in arguments
        subject = source[0] if is_on_argument else _WAY_TO_MODULE.sub("", source[0])
        is_on_size = bool(re.search(r"(size|stride)(\(| mismatch)", guard))
        names = _plainly(guard), _plainly(subject).lstrip(".")
        return Miss(*names, is_on_argument or is_on_size, shapes if is_on_size else None)


def _plainly(guard: str) -> str:
    guard = re.sub(r"\._(?:modules|parameters|buffers)\['([^']*)'\]", r".\1", guard)
    return re.sub(r"\b[LG]\['(\w+)'\]", r"\1", guard)


class Patience:
    """The misses of one function."""

    def __init__(self, restless: set[str]) -> None:
        """``restless`` has the subjects that keep changing. All of a model's functions share it."""
        self._last_call = -1
        self._restless = restless
        self._traced = collections.Counter[str]()  # how often, for each subject
        self._last: Miss | None = None
        self._in_a_row = 0
        self._wait = self._waited = self._traces = 0

    def is_waiting(self) -> bool:
        """Whether this miss is taken to be like the last one that was refused."""
        self._waited += 1
        return self._waited < self._wait

    def why_not(self, miss: Miss | None, call: int) -> str:
        """The reason, for the report, not to trace in the call of this number. Empty to go on."""
        reason = "" if miss is None else self._judge(miss, call - self._last_call)
        self._wait = min(max(2 * self._wait, _FIRST_WAIT), _LONGEST_WAIT) if reason else 0
        self._last_call, self._waited = call, 0
        self._traces += not reason
        return reason

    def _judge(self, miss: Miss, calls_since: int) -> str:
        last, self._last = self._last, miss
        is_alike = last is not None and last.subject == miss.subject
        # Since the last refusal, some calls have found a graph, or the size has stayed the same.
        has_settled = self._wait > 0 and self._waited < calls_since
        has_settled |= self._wait > 0 and miss.shapes is not None and miss == last
        if calls_since:  # one call may bring many modules to one function
            is_again = is_alike and (calls_since == 1 or self._wait > 0) and not has_settled
            self._in_a_row = self._in_a_row + 1 if is_again else 1
        limits = _FOR_ARGUMENTS if miss.is_on_argument else _FOR_STATE
        is_spent = self._in_a_row >= limits.in_a_row or self._traced[miss.subject] >= limits.in_all
        if is_spent and not miss.is_on_argument:
            self._restless.add(miss.subject)
        if is_spent or (miss.subject in self._restless and not has_settled):
            return f"{miss.subject} keeps changing, and each change would need a new trace"
        if self._traces >= _MOST_TRACES:
            return f"it has been traced {_MOST_TRACES} times"
        self._traced[miss.subject] += bool(calls_since)
        return ""
