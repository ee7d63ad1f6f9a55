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
Rows = dict[Path, list[Path]]  # the blocks that have got the same arguments, by the first of them


class _Row(NamedTuple):
    paths: list[Path]
    steps: dict[Path, Step | None]
    has_same_modes: Callable[[], bool]


class Lookahead:
    """Of one call."""

    def __init__(self, rows: Rows) -> None:
        """It reads and renews ``rows``, which are only a guess."""
        self._earlier, self._rows = rows, dict[Hashable, _Row]()

    def step_for(
        self, path: Path, key: Hashable, ask: Callable[[Path], Step | None]
    ) -> Step | None:
        """``ask`` checks any block against the present arguments, which ``key`` stands for."""
        row = self._rows.get(key)
        if row is None or not row.has_same_modes():
            steps = {each: ask(each) for each in self._earlier.get(path, ())}
            row = self._rows[key] = _Row([], steps, compat.matcher_of_modes())
            self._earlier[path] = row.paths
        row.paths.append(path)
        return row.steps.pop(path, None)

    def forget(self) -> None:
        """For when Python code runs that may change anything."""
        self._rows.clear()


def key_for(tokens: Tensor, others: Iterable[Any]) -> Hashable | None:
    """Equal only where a step for one block's arguments would serve another's. None if unknown."""
    key: list[Hashable] = [type(tokens), tokens.shape, tokens.stride(), tokens.dtype, tokens.device]
    for other in others:
        if other is tokens or not (other is None or isinstance(other, Tensor)):
            return None
        key.append(None if other is None else weakref.ref(other))
    return tuple(key)
