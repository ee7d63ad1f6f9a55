"""Fuses a model that others share, for the length of one call at a time."""

import contextlib
from collections.abc import Iterator

from torch import nn

from .attach import entries_for
from .binding import Binding, Method
from .entry import Choice, Entry
from .ledger import NO_NORM, Ledger
from .pieces import Pieces


class Lent:
    """A model's entries. They step aside for good if its graphs fall into too many pieces."""

    def __init__(self, root: nn.Module, most_breaks: int) -> None:
        """Where no graph may break, only the root needs an entry."""
        self.most_breaks, named = most_breaks, dict(root.named_modules())
        self._ledger = Ledger(named, Pieces(most_breaks))
        self._bindings: list[Binding] = [
            binding
            for module, entry, methods in entries_for({"": root}, named, self._ledger, {})
            if most_breaks or module is root
            for binding in (entry, *(Method(module, name) for name in methods))
        ]
        entries = (each for each in self._bindings if isinstance(each, Entry))
        self._root = next((entry for entry in entries if entry.module() is root), None)

    @contextlib.contextmanager
    def for_one_call(self, choice: Choice | None = None) -> Iterator[None]:
        """The ``choice`` is asked in each call of the root's own code."""
        self._ledger.pieces.graphs.clear()
        with contextlib.ExitStack() as undo:
            if choice and self._root is not None:
                self._root.choice = choice
                undo.callback(setattr, self._root, "choice", None)  # it may hold the model
            for binding in () if self.why_aside else self._bindings:
                module = binding.module()
                if module is not None and binding.attribute not in vars(module):
                    vars(module)[binding.attribute] = binding
                    undo.callback(vars(module).pop, binding.attribute, None)
            yield

    @contextlib.contextmanager
    def withdrawn(self) -> Iterator[None]:
        """Has stock code run for a part of such a call."""
        with contextlib.ExitStack() as undo:
            for binding in self._bindings:
                module = binding.module()
                if module is not None and vars(module).get(binding.attribute) is binding:
                    del vars(module)[binding.attribute]
                    undo.callback(vars(module).setdefault, binding.attribute, binding)
            yield

    @contextlib.contextmanager
    def estimating(self, needs: list[int]) -> Iterator[None]:
        """Lists the bytes that each graph takes, if this is its first run and none has broken."""
        self._ledger.needs = found = list[int]()
        try:
            yield
        finally:
            self._ledger.needs = None
        if not self._ledger.reasons_for_stock():  # whose code may take any amount
            needs += found

    def step_aside(self, reason: str) -> None:
        self._ledger.pieces.step_aside(reason)

    def traces(self) -> int:
        return len(self._ledger.report.traces)

    @property
    def has_met_patch(self) -> bool:
        """Whether its calls are known to run another node's code."""
        return self._ledger.has_met_patch

    @property
    def why_aside(self) -> str:
        return self._ledger.pieces.why_aside

    @property
    def why_idle(self) -> str:
        """What has kept norms out of graphs so far, if anything has."""
        ledger = self._ledger
        reasons = *ledger.reasons_for_stock(), *ledger.report.skipped.values()
        return next(iter(reasons), NO_NORM if ledger.report.traces else "")

    @property
    def norms(self) -> int:
        """How many have run on our kernels."""
        return len(self._ledger.report.fused) + len(self._ledger.report.norm_only)

    @property
    def graphs(self) -> int:
        """How many graphs the latest call was the first to run."""
        return len(self._ledger.pieces.graphs)
