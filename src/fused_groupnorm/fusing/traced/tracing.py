"""Traces a module's function with Dynamo, as far as the result is what Python would do.

Dynamo gets a private copy of the function's code. Where a graph breaks or is refused, stock code
runs, and the modules that it calls try on their own.
"""

import collections
import functools
import gc
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule, Node

from ... import compat, context, quirks
from ...graph.analysis.values import value_of
from ...graph.backend import Compiled, for_python
from ...graph.program import HAS_HANDLER
from ...jit.errors import KernelError, is_strict
from . import rollback, true_strides
from .binding import Function, router_of
from .fidelity import why_unfaithful
from .ledger import Ledger, Recorder
from .patches import Used, Watch

_MOST_VERSIONS = 16  # a program that makes new patches for each step would trace forever
_MOST_FAILURES = 2  # in a row, of a graph whose stock code then worked


@functools.cache
def _dynamo() -> Any:
    from ...compat import dynamo

    return dynamo


@dataclass(eq=False)
class _Version:
    """A function's graphs, for one state of the classes and functions that they stand for."""

    code: CodeType  # Dynamo keeps the graphs on it
    # Dynamo's check of each weight would add a tenth to a UNet's step. So a graph makes a quicker
    # one, which can only tell that a weight was converted or unfrozen, until that happens.
    guards_weights: bool
    # Its own, since Dynamo tells by this whose graphs those of a helper function are.
    run: Function = field(default_factory=lambda: _dynamo().intercepting(_backend, _on_frame))
    watch: Watch = field(default_factory=Watch)
    given_up: set[tuple[CodeType, bool]] = field(default_factory=set)  # by frame and grad mode
    private_codes: set[CodeType] = field(default_factory=set)  # that have graphs

    def __post_init__(self) -> None:
        weakref.finalize(self, _dynamo().forget, self.private_codes).atexit = False


@dataclass
class _Call:
    """One call of a function, which Dynamo's callbacks report back to."""

    ledger: Ledger
    name: str  # of the module
    module: nn.Module
    version: _Version
    function: Function
    is_first_frame: bool = True  # of the frame being traced. The others follow a graph break
    refusal: str = ""
    used: Used = field(default_factory=Used)
    given_up: list[tuple[CodeType, bool]] = field(default_factory=list)
    has_traced: bool = False
    has_broken_graph: bool = False
    undone: rollback.Failure | None = None  # set if the call failed, and has left no trace

    @property
    def guards_weights(self) -> bool:
        return self.version.guards_weights or not self.is_first_frame


@dataclass
class Rerun:
    """Asks for the call to be made again, as stock code. Nothing shows of the first attempt."""

    on_success: Callable[[], None]


class _Refusal(Exception):
    pass


class _WeightsChanged(Exception):
    """A weight's dtype, strides or ``requires_grad`` changed. Nothing of the call has run yet."""


_call: ContextVar[_Call | None] = ContextVar("call", default=None)


def _current() -> _Call:
    call = _call.get()
    assert call is not None
    return call


class Tracer:
    """Holds and runs the graphs of one function, for all modules that are built alike."""

    def __init__(self) -> None:
        self._versions: list[_Version] = []
        self._have_weights_changed = False
        self._failures = collections.Counter[object]()  # by the shapes of the inputs

    def run(
        self,
        ledger: Ledger,
        name: str,
        function: Function,
        args: Any,
        kwargs: dict[str, Any],
        shapes: object,
    ) -> Any:
        """The function's result, or a ``Rerun``. The first of ``args`` is the module."""
        version = self._matching_version(function)
        if version is None:
            ledger.note_stock(name, "its classes or PyTorch's functions are patched anew too often")
        if version is None or self._failures.get(shapes, 0) >= _MOST_FAILURES:
            return function(*args, **kwargs)
        call = _Call(ledger, name, args[0], version, function)
        outer = _call.get()
        token = _call.set(call)
        try:
            result = self._attempt(call, function, args, kwargs)
        except _WeightsChanged:
            self._versions, self._have_weights_changed = [], True
            result = _WeightsChanged
        finally:
            _call.reset(token)
            if call.has_traced and outer is not None:
                outer.has_traced = True
            elif call.has_traced:
                gc.collect()  # a trace leaves cycles behind, which hold the model and its inputs
        if result is _WeightsChanged:
            return self.run(ledger, name, function, args, kwargs, shapes)
        if call.undone is None:
            self._failures.pop(shapes, None)
            return result
        return Rerun(functools.partial(self._note_failure, call, call.undone, shapes))

    def _attempt(self, call: _Call, function: Function, args: Any, kwargs: Any) -> Any:
        loan = quirks.Loan(function, kwargs)
        try:
            with loan:
                return call.version.run(*_private_call(call.version.code, function, args), kwargs)
        except Exception as error:
            if call.undone is not None and not loan.is_spent:
                return None
            if not compat.ends_recomputation(error):
                self._forget_trace(call)
            raise

    def _matching_version(self, function: Function) -> _Version | None:
        for version in self._versions:
            if version.watch.holds():
                return version
        if len(self._versions) >= _MOST_VERSIONS:
            return None
        self._versions.insert(0, _Version(_private_code(function), self._have_weights_changed))
        return self._versions[0]

    def _forget_trace(self, call: _Call) -> None:
        """Drops what a call that raised has left, since its error may have broken the graph."""
        call.version.given_up.difference_update(call.given_up)
        if call.has_broken_graph and call.version in self._versions:
            self._versions.remove(call.version)

    def _note_failure(self, call: _Call, failure: rollback.Failure, shapes: object) -> None:
        if failure.is_suspect and is_strict():
            raise RuntimeError(f"a graph failed where stock code does not: {failure.description}")
        self._failures[shapes] += 1
        call.ledger.note_stock(call.name, f"its graph met {failure.description}")


def _through(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _private_code(function: Function) -> CodeType:
    if _dynamo().starts_in(function):
        return function.__code__.replace()
    return _through.__code__.replace(co_name=function.__qualname__.replace(".", "_"))


def _private_call(code: CodeType, function: Any, args: Any) -> tuple[Function, Any]:
    """A function with this code that does what ``function`` does, and its arguments."""
    if code.co_filename == _through.__code__.co_filename:
        return FunctionType(code, globals()), (function, *args)
    twin = FunctionType(
        code, function.__globals__, None, function.__defaults__, function.__closure__
    )
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin, args


def _on_frame(frame: Any, convert: Callable[[], Any]) -> Any:
    call, dynamo = _current(), _dynamo()
    key = frame.f_code, torch.is_grad_enabled()
    call.is_first_frame = frame.f_code is call.version.code
    is_ours = call.is_first_frame or dynamo.is_resumed(frame.f_code) or _is_helper(frame)
    if not is_ours or key in call.version.given_up or context.needs_stock_ops():
        return dynamo.RUN_AS_STOCK
    call.has_traced, call.refusal = True, ""
    try:
        if any(map(compat.is_users_compile, call.module.modules())):
            raise _Refusal("it holds a module that torch.compile has compiled")
        result, reason = dynamo.trace(convert, _on_op, call.used.add_code, call.guards_weights)
    except _Refusal as refusal:
        result, reason = None, str(refusal)
    except dynamo.TraceError as error:
        if error.is_in_backend and not call.refusal and is_strict():
            raise
        if error.is_the_models and call.is_first_frame:  # stock code raises it, or handles it
            call.undone = rollback.Failure(str(error), is_suspect=False)
            raise
        result, reason = None, call.refusal or str(error)
    call.used.classes.update(map(type, call.module.modules()))
    call.version.watch.add(call.used)
    if reason:
        scope = "" if result is None else "a part of "
        call.ledger.note_stock(call.name, reason, scope)
    if result is None:
        call.version.given_up.add(key)
        call.given_up.append(key)
        return dynamo.RUN_AS_STOCK
    call.has_broken_graph |= bool(reason)
    if call.is_first_frame or dynamo.is_resumed(frame.f_code):
        call.version.private_codes.add(frame.f_code)
    return result


def _is_helper(frame: Any) -> bool:
    """Whether a frame has a fused module at hand, as the ``_forward`` of a ``forward`` does."""
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    modules = (value for value in frame.f_locals.values() if isinstance(value, nn.Module))
    has_entry = any(router_of(module) is not None for module in modules)
    return has_entry and package not in ("torch", "fused_groupnorm")


def _on_op(node: Node, args: Any, kwargs: Any, example: Any) -> Any:
    _current().used.add_op(node.target)
    node.meta[HAS_HANDLER] = _dynamo().has_handler()
    return true_strides.corrected(node, args, kwargs, example)


def _backend(module: GraphModule, inputs: Sequence[object]) -> Compiled:
    call, dynamo = _current(), _dynamo()
    call.used.classes |= dynamo.classes_met()
    effects = dynamo.side_effects()
    # If such a graph fails, the only way to do as Python would is to start again in Python.
    needs_rerun = effects.exist or rollback.has_handlers(module)
    if refusal := why_unfaithful(module, needs_rerun, call.is_first_frame):
        call.refusal = refusal
        raise _Refusal(refusal)
    permissions = quirks.permissions_for(
        call.function, call.is_first_frame and effects.are_on_arguments
    )
    values = map(value_of, module.graph.find_nodes(op="placeholder"))
    static_inputs = [place for place, value in enumerate(values) if value and value.is_static]
    plan = rollback.Plan(module) if needs_rerun else None
    forward, outcomes = for_python(module, permissions)
    unguarded = [] if call.guards_weights else static_inputs
    return _Graph(plan.guarded(module) if plan else forward, Recorder(outcomes), unguarded)


class _Graph:
    """What Dynamo calls. It must not hold the model's ledger, since Dynamo holds it globally."""

    def __init__(self, forward: Compiled, recorder: Recorder, unguarded: list[int]) -> None:
        self._forward, self._recorder = forward, recorder
        self._unguarded = unguarded
        self._matches: Callable[..., bool] | None = None

    def __call__(self, *arguments: Any) -> Any:
        call = _current()
        if tensors := list(map(arguments.__getitem__, self._unguarded)):
            self._matches = self._matches or compat.matcher(tensors)
            if not self._matches(*tensors):
                raise _WeightsChanged
        self._recorder.record(call.ledger, call.name, arguments)
        try:
            return self._forward(*arguments)
        except Exception as error:
            is_ours = isinstance(error, KernelError) or compat.ends_recomputation(error)
            call.undone = None if is_ours else rollback.failure_of(error)
            raise
