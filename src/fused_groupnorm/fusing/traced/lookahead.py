"""Checks the guards of blocks in one go, where other layers run between those blocks.

Alone, a block's guards take five times as long, since the ops before them have emptied the CPU's
caches. So the first block to get some arguments also asks for the blocks that got the same ones in
the last call. A graph's side effects wait for its end, so nothing can change the answers meanwhile.
"""

import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

from torch import Tensor

from ... import compat
from .hiding import Path

Step = Callable[[Tensor], Tensor]  # a block's graph, with all but its tokens
Steps = list[Step | None]  # None, or a short list, for blocks that need a ``Call`` of their own

_CONSTANTS = type(None), bool, int, str


class Row(NamedTuple):
    """Blocks of which each gets the result of the one before."""

    paths: tuple[Path, ...]  # below the call's own module
    is_transposed: bool  # whether stock's first block gets such tokens. Ours are contiguous


# Those that have got the same arguments, by the first of them and how many such sets came before.
Rows = dict[tuple[Row, int], list[Row]]


class _Alike(NamedTuple):
    rows: list[Row]  # that have run so far
    checked: dict[Row, Steps]  # and have yet to run
    has_same_modes: Callable[[], bool]


class Lookahead:
    """Of one call."""

    def __init__(self, rows: Rows) -> None:
        """It reads and renews ``rows``, which are only a guess."""
        self._earlier, self._by_key = rows, dict[Hashable, _Alike]()

    def steps_for(self, row: Row, key: Hashable, check: Callable[[Row], Steps]) -> Steps:
        """``check`` tries any row on the present arguments, which ``key`` stands for."""
        alike = self._by_key.get(key)
        if alike is None or not alike.has_same_modes():
            first = row, len(self._by_key)
            checked = {each: check(each) for each in self._earlier.get(first, ())}
            alike = self._by_key[key] = _Alike([], checked, compat.matcher_of_modes())
            self._earlier[first] = alike.rows
        alike.rows.append(row)
        return alike.checked.pop(row) if row in alike.checked else check(row)

    def forget(self) -> None:
        """For when Python code runs that may change anything."""
        self._by_key.clear()


def key_for(tokens: Tensor, others: Iterable[Any]) -> Hashable | None:
    """Equal only where a step for one block's arguments would serve another's. None if unknown."""
    key: list[object] = [type(tokens), tokens.shape, tokens.stride(), tokens.dtype, tokens.device]
    for other in others:
        if type(other) in _CONSTANTS:
            key += type(other), other
        elif isinstance(other, Tensor) and other is not tokens:
            key += weakref.ref(other), other.shape, other.stride()
        else:
            return None
    return tuple(key)
