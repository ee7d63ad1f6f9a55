"""Keeps a model's report up to date as its graphs are compiled and run."""

import warnings
import weakref
from collections.abc import Sequence
from typing import Any

from torch import nn

from ... import compat
from ...graph.outcomes import Outcome
from ...quirks import norm_modules
from ...report import Report, Trace
from .pieces import Pieces

NO_NORM = "its graphs have no norm"

_SECTIONS = "fused", "norm_only", "skipped"
_MOST_SIZES = 256  # remembered for each graph
_MOST_REPORTS = 8  # of the pipelines that share a module, the latest


class Ledger:
    """One model's report, and what its entries have learnt about tracing it."""

    def __init__(self, named: dict[str, nn.Module], pieces: Pieces | None = None) -> None:
        self.report, self.pieces = Report(), pieces or Pieces()
        # For each version of a function, why Dynamo cannot trace a frame, by code and grad mode.
        self.given_up = weakref.WeakKeyDictionary[Any, dict[object, str]]()
        self.own_versions: set[object] = set()  # those that would keep the model alive
        self.memory_limit: int | None = None
        self.needs: list[int] | None = None  # see ``backend.Caller``
        self.has_met_patch = False  # code that ``quirks.is_patch``, in a trace or a graph
        self.warned: set[str] = set()
        self.restless: set[str] = set()  # see ``Patience``
        self._notes: dict[object, str] = {}
        # The first module and all of them, by scope and reason.
        self._stock: dict[tuple[str, str], tuple[str, set[str]]] = {}
        self._named = weakref.WeakValueDictionary(named)
        norms = norm_modules(named.values())
        self._norms = [name for name, module in named.items() if module in norms]
        self._note_waiting()

    def is_for(self, named: dict[str, nn.Module]) -> bool:
        return dict(self._named) == named

    def has_met_norm(self) -> bool:
        """As a module, or in a graph."""
        return bool(self._norms or any(getattr(self.report, section) for section in _SECTIONS))

    def note_stock(self, name: str, reason: str, scope: str = "") -> None:
        """Says that a module's own code, or a part of it, runs outside graphs."""
        where = name or "the model"
        first, names = self._stock.setdefault((scope, reason), (where, set()))
        if where not in names:
            names.add(where)
            more = f" and {len(names) - 1} more" * (len(names) > 1)
            self._write_note((scope, reason), f"Stock code runs in {scope}{first}{more}: {reason}.")

    def withdraw_stock(self, reason: str) -> None:
        for subject in [subject for subject in self._stock if subject[1] == reason]:
            del self._stock[subject]
            self._write_note(subject, None)

    def reasons_for_stock(self) -> list[str]:
        return [reason for _, reason in self._stock]

    def note_memory(self, name: str, text: str) -> None:
        self._write_note(("memory", name), f"A call of {name or 'the model'} was {text}.")

    def skip_waiting(self, prefix: str, reason: str) -> None:
        for name in self._waiting():
            if _is_within(name, prefix):
                self.report.skipped[name] = reason
        self._note_waiting()

    def record(self, outcomes: list[Outcome], arguments: Sequence[object], prefix: str) -> None:
        owners = {
            id(parameter): name
            for name, module in self._named.items()
            for parameter in compat.own_parameters(module).values()
        }
        written: dict[str, str] = {}
        for outcome in outcomes:
            owner = None if outcome.weight is None else owners.get(id(arguments[outcome.weight]))
            for name in self._named_like(outcome.path, prefix) if owner is None else [owner]:
                while written.setdefault(name, outcome.description) != outcome.description:
                    name += "'"  # one module that runs twice, with different neighbours
                for section in _SECTIONS:
                    getattr(self.report, section).pop(name, None)
                getattr(self.report, outcome.section)[name] = outcome.description
        self._note_waiting()

    def _named_like(self, path: tuple[str, ...], prefix: str) -> list[str]:
        whole, end = ".".join(filter(None, (prefix, *path))), "".join(f".{word}" for word in path)
        if whole in self._named:
            return [whole]
        names = [name for name in self._norms if _is_within(name, prefix) and name.endswith(end)]
        return names or [whole]

    def _waiting(self) -> list[str]:
        sections = [getattr(self.report, section) for section in _SECTIONS]
        return [name for name in self._norms if not any(name in known for known in sections)]

    def _note_waiting(self) -> None:
        waiting = self._waiting()
        first = next(iter(waiting), "") or "the model"
        note = f"Not run in a graph so far: {len(waiting)} norm(s), such as {first}."
        self._write_note("waiting", note if waiting else None)

    def _write_note(self, subject: object, note: str | None) -> None:
        """Puts a note in the report in place of the last on this subject. None removes that."""
        old = self._notes.pop(subject, None)
        self.report.notes[:] = [other for other in self.report.notes if other != old]
        if note is not None:
            self._notes[subject] = note
            self.report.notes.append(note)


class Reporter:
    """Writes what happens to one module into the report of each model that it is part of."""

    def __init__(self, places: list[tuple[Ledger, str]]) -> None:
        """Each ledger comes with its name for the module. The last is from the latest ``fuse``."""
        self.places = places[-_MOST_REPORTS:]
        self.ledger = places[-1][0]
        self._recorded = weakref.WeakSet[Any]()
        self._sizes_seen = weakref.WeakKeyDictionary[Any, set[object]]()

    def inside(self, path: tuple[str, ...]) -> "Reporter":
        return Reporter([(to, ".".join(filter(None, (name, *path)))) for to, name in self.places])

    def has_run(self, graph: object) -> bool:
        return graph in self._recorded

    def record(self, graph: object, outcomes: list[Outcome], arguments: Sequence[object]) -> None:
        self._recorded.add(graph)
        self.ledger.pieces.note_graph(graph)
        for ledger, name in self.places if outcomes else ():
            ledger.record(outcomes, arguments, name)

    def note_stock(self, reason: str, scope: str = "") -> None:
        for ledger, name in self.places:
            ledger.note_stock(name, reason, scope)

    def note_break(self, reason: str) -> None:
        self.ledger.pieces.note_break(self.places[-1][1], reason)

    def note_loss(self, reason: str) -> None:
        """Also warns, once for each reason: all of the module's own code runs outside graphs.

        Whoever has set a limit on the pieces tells the user in its own way.
        """
        self.note_stock(reason)
        if self.ledger.memory_limit is not None:
            self.note_memory("run as stock code, which memory_limit does not govern")
        if reason not in self.ledger.warned and not self.ledger.pieces.has_limit:
            self.ledger.warned.add(reason)
            where = self.places[-1][1] or "the model"
            message = f"fused_groupnorm runs stock code in {where}, which is slower: {reason}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)

    def is_first_with(self, graph: object, sizes: object) -> bool:
        seen = self._sizes_seen.setdefault(graph, set())
        if sizes in seen:
            return False
        if len(seen) >= _MOST_SIZES:
            seen.clear()
        seen.add(sizes)
        return True

    def note_memory(self, text: str) -> None:
        for ledger, name in self.places:
            ledger.note_memory(name, text)

    def note_trace(self, seconds: float, cause: str) -> None:
        for ledger, name in self.places:
            ledger.report.traces.append(Trace(name, seconds, cause))

    def skip_waiting(self, reason: str) -> None:
        for ledger, name in self.places:
            ledger.skip_waiting(name, reason)


def _is_within(name: str, prefix: str) -> bool:
    return not prefix or f"{name}.".startswith(f"{prefix}.")
