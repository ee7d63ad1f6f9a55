"""Keeps a model's report up to date as its graphs are compiled and run."""

import functools
import re
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn
from torch.fx import GraphModule

from ... import compat
from ..report import Report
from ..subclasses import calls_group_norm
from .backend import Compiled, for_python
from .outcomes import Outcome
from .program import Permissions

_NORMS = nn.GroupNorm, nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d
_CONVOLUTIONS = nn.Conv2d, nn.Conv3d
_RMS_NAME = re.compile("rms_?norm|pixel_?norm", re.IGNORECASE)
_SECTIONS = "fused", "norm_only", "skipped"
_WEIGHTS_REMEMBERED = 1024  # offloading makes new ones for each call
_WAITING = "Not run in a graph so far"


def norm_modules(modules: Iterable[nn.Module]) -> set[nn.Module]:
    """Before there is a graph, an RMS norm shows only by its name and a convolution beside it."""
    found = set()
    for module in modules:
        is_leaf = next(module.children(), None) is None
        if isinstance(module, _NORMS) or (is_leaf and calls_group_norm(type(module))):
            found.add(module)
        named = [child for child in module.children() if _RMS_NAME.search(type(child).__name__)]
        if named and any(isinstance(part, _CONVOLUTIONS) for part in module.modules()):
            found.update(named)
    return found


class Ledger:
    def __init__(self, named: dict[str, nn.Module]) -> None:
        self.report = Report()
        self.may_change_dropout = False
        self._named = weakref.WeakValueDictionary(named)
        norms = norm_modules(named.values())
        self._norms = [name for name, module in named.items() if module in norms]
        self.backend = functools.cache(self._backend)
        self._note_waiting()

    def is_for(self, named: dict[str, nn.Module]) -> bool:
        return dict(self._named) == named

    def _backend(self, prefix: str, owns_caches: bool) -> Compiled:
        """For the methods of the module of this name."""

        def fused_groupnorm(module: GraphModule, inputs: Sequence[object]) -> Compiled:
            forward, outcomes = for_python(
                module, Permissions(self.may_change_dropout, owns_caches)
            )
            places = [outcome.weight for outcome in outcomes if outcome.weight is not None][:1]
            seen: set[tuple[int, ...]] = set()

            # After a graph break, one graph may serve many blocks. Its inputs tell which one runs.
            def run(*arguments: Any) -> Any:
                weights = tuple(id(arguments[place]) for place in places)
                if weights not in seen and len(seen) < _WEIGHTS_REMEMBERED:
                    seen.add(weights)
                    self._record(outcomes, arguments, prefix)
                return forward(*arguments)

            return run if outcomes else forward

        return fused_groupnorm

    def skip_waiting(self, prefix: str, reason: str) -> None:
        for name in self._waiting():
            if _is_within(name, prefix):
                self.report.skipped[name] = reason
        self._note_waiting()

    def _record(self, outcomes: list[Outcome], arguments: Sequence[object], prefix: str) -> None:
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
        notes = self.report.notes
        notes[:] = [note for note in notes if not note.startswith(_WAITING)]
        if waiting := self._waiting():
            first = waiting[0] or "the model"
            notes.append(f"{_WAITING}: {len(waiting)} norm(s), such as {first}.")


def _is_within(name: str, prefix: str) -> bool:
    return not prefix or f"{name}.".startswith(f"{prefix}.")
