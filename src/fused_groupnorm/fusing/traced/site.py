"""Finds the graphs for one function of one module, and starts a call anew where they do not fit."""

import collections
import functools
import gc
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType
from typing import Any

import torch
from torch import nn

from ... import compat, quirks
from ...jit.errors import is_strict
from . import rollback, running, tracing
from .binding import Function
from .hiding import CannotHideError, Path, Survey
from .ledger import NO_NORM, Reporter
from .lookahead import Lookahead, Rows, Step
from .patience import Patience
from .running import Call, StaleError, WeightsChangedError
from .versions import Shelf, call_module, shelf_for

_MOST_PATCHINGS = 16  # a program that makes new patches for each step would trace forever
_MOST_FAILURES = 2  # in a row, of a graph whose stock code then worked


@dataclass
class Rerun:
    """Asks for the call to be made again, as stock code. Nothing shows of the first attempt."""

    on_success: Callable[[], None]


class Site:
    def __init__(
        self, reporter: Reporter, patience: dict[CodeType, Patience] | None = None
    ) -> None:
        """The blocks of one class share their ``patience``. Only they are given it."""
        self.reporter, self._is_block = reporter, patience is not None
        self._patience = {} if patience is None else patience
        self._shelves: dict[object, tuple[int, Shelf]] = {}  # by mode, with the module's structure
        self._shown = frozenset[type]()  # the classes that could not be hidden
        self.stock_blocks: set[type] = set()  # hidden, but with no graph
        self._blocks: dict[Path, Site] = {}
        self._rows: Rows = {}
        self._patience_of_blocks: dict[type, dict[CodeType, Patience]] = {}
        self._calls = self._patchings = 0
        self._is_idle = False  # for good, so that a checkpoint's second run is like its first
        self._failures = collections.Counter[object]()  # by the shapes of the inputs

    def stays_out(self) -> bool:
        """Whether its graphs have no norm, so that their guards would only cost time."""
        stays_out = self._is_idle and self.reporter.ledger.memory_limit is None
        if stays_out:
            self.reporter.note_stock(NO_NORM)
        return stays_out

    def run(self, function: Function, args: Any, kwargs: dict[str, Any], shapes: object) -> Any:
        """The function's result, or a ``Rerun``. The first of ``args`` is the module."""
        if self._failures.get(shapes, 0) >= _MOST_FAILURES or self.stays_out():
            return function(*args, **kwargs)
        self._calls += 1
        outer, attempts = running.current(None), list[Call]()
        try:
            result = self._run(function, args, kwargs, shapes, attempts, None)
        except BaseException:
            quirks.unpin_caches(function, kwargs)
            raise
        finally:
            has_traced = any(call.has_traced for call in attempts)
            if has_traced and outer is not None:
                outer.has_traced = True
            elif has_traced:
                gc.collect()  # a trace leaves cycles behind, which hold the model and its inputs
        if not attempts or attempts[-1].undone is None:
            self._failures.pop(shapes, None)
            for reason in attempts[-1].losses if attempts else ():
                self.reporter.note_loss(reason)
            if attempts and attempts[-1].version.graphs:
                self._is_idle = not self.reporter.ledger.has_met_norm()
            return result
        return Rerun(functools.partial(self._note_failure, attempts[-1].undone, shapes))

    def run_block(self, outer: Call, path: Path, args: Any, kwargs: Any) -> Any:
        site = self._blocks.get(path)
        if site is None:
            patience = self._patience_of_blocks.setdefault(type(args[0]), {})
            site = self._blocks[path] = Site(self.reporter.inside(path), patience)
        attempts: list[Call] = []
        try:
            return site._run(call_module, args, kwargs, outer.shapes, attempts, outer)
        finally:
            for call in attempts:
                outer.has_traced |= call.has_traced

    def ready_block(self, outer: Call, path: Path, args: Any, kwargs: Any) -> Step | None:
        """The quick way to a block's graph, for all but its first calls."""
        if (site := self._blocks.get(path)) is None:
            return None
        shelf = site._shelf(call_module, args[0], torch.is_grad_enabled())
        if (version := outer.versions.get(shelf) or shelf.matching()) is None:
            return None
        outer.versions[shelf] = version
        graph, arguments = version.graph_and_inputs(args, kwargs)
        return graph and graph.step_for(arguments, outer, site.reporter)  # type: ignore[no-any-return]

    def patience_for(self, code: CodeType) -> Patience:
        if code not in self._patience:
            self._patience[code] = Patience(self.reporter.ledger.restless)
        return self._patience[code]

    def survey(self, call: Call) -> Survey:
        """Raises StaleError if the module is no longer built like those of the call's shelf."""
        survey = self._survey(call.module, call.has_gradients)
        if (survey.structure(), call.shelf) not in self._shelves.values():
            raise StaleError("its layers or their weights changed")
        return survey

    def _survey(self, module: nn.Module, has_gradients: bool) -> Survey:
        return Survey(module, self._shown, hides_blocks=not (has_gradients or self._is_block))

    def _run(
        self,
        function: Function,
        args: Any,
        kwargs: Any,
        shapes: object,
        attempts: list[Call],
        outer: Call | None,
    ) -> Any:
        module, has_gradients = args[0], torch.is_grad_enabled()
        cause = "its first call" + (" with gradients" if has_gradients else "")
        while True:
            shelf = self._shelf(function, module, has_gradients)
            version = (outer and outer.versions.get(shelf)) or shelf.matching()
            if version is None:
                if not shelf.is_empty():
                    cause, self._patchings = "a class or function was patched", self._patchings + 1
                if self._patchings >= _MOST_PATCHINGS:
                    return self._run_too_often_patched(function, args, kwargs, attempts)
                version = shelf.add(function, tracing.new_runner)
            number = outer.number if outer else self._calls
            about = module, function, shapes, has_gradients, shelf, version, cause, outer
            call = Call(self, number, *about, Lookahead(self._rows))
            attempts.append(call)
            try:
                result = self._attempt(call, args, kwargs)
            except StaleError as error:
                cause = str(error)
            except WeightsChangedError:
                cause = "its weights were converted or unfrozen"
                structure = self._survey(module, has_gradients).structure()
                if (structure, shelf) in self._shelves.values():
                    shelf.guard_weights()
            except CannotHideError as error:
                if self._is_block and type(module) in error.args:
                    raise
                cause = f"{error.args[0].__name__} could not be traced apart from its caller"
                self._shown |= frozenset(error.args)
            else:
                if outer is not None:
                    outer.versions[shelf] = version
                return result
            self._shelves.clear()
            self._rows.clear()
            if outer is not None:
                outer.versions.pop(shelf, None)

    def _shelf(self, function: Any, module: nn.Module, has_gradients: bool) -> Shelf:
        # Code objects are equal even if they are from two files.
        mode = id(function.__globals__), has_gradients, compat.unguarded_state(module)
        if mode not in self._shelves:
            structure = self._survey(module, has_gradients).structure()
            self._shelves[mode] = structure, shelf_for((function.__code__, mode, structure))
        return self._shelves[mode][1]

    def _run_too_often_patched(
        self, function: Function, args: Any, kwargs: Any, attempts: list[Call]
    ) -> Any:
        if self._is_block:
            raise CannotHideError(type(args[0]))
        self.reporter.note_loss("its classes or PyTorch's functions are patched anew too often")
        attempts.clear()
        return function(*args, **kwargs)

    def _attempt(self, call: Call, args: Any, kwargs: Any) -> Any:
        if self._is_block:
            return running.run(call, args, kwargs)
        loan = quirks.Loan(call.function, kwargs)
        try:
            with loan:
                return running.run(call, quirks.with_dense_chunk(call.function, args), kwargs)
        except (StaleError, WeightsChangedError, CannotHideError):
            raise
        except Exception as error:
            if call.undone is not None and not loan.is_spent:
                return None
            if not compat.ends_recomputation(error):
                _forget_trace(call)
            raise

    def _note_failure(self, failure: rollback.Failure, shapes: object) -> None:
        if failure.is_suspect and is_strict():
            raise RuntimeError(f"a graph failed where stock code does not: {failure.description}")
        self._failures[shapes] += 1
        self.reporter.note_stock(f"its graph met {failure.description}")
        if self._failures[shapes] >= _MOST_FAILURES:
            self.reporter.note_loss(f"its graph met {failure.description} twice for these sizes")


def _forget_trace(call: Call) -> None:
    """Drops what a call that raised has left, since its error may have broken the graph."""
    for frame in call.has_given_up:
        call.given_up.pop(frame, None)
    if call.has_broken_graph:
        call.shelf.drop(call.version)
