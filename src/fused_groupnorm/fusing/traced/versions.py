"""Holds the graphs of the whole process. Modules that are built alike share them."""

import collections
import functools
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from .binding import Function
from .patches import Watch

FIRST_ARGUMENT = "L['args'][0]"  # of a block, as guards name it

_MOST_VERSIONS = 16  # of one function, for different patches
_MOST_GRAPHS = 64  # of one version
_MOST_UNUSED = 256  # shelves that no model holds any more, but the next checkpoint may want


@functools.cache
def dynamo() -> Any:
    from ...compat import dynamo

    return dynamo


class Traced(NamedTuple):
    bytecode: CodeType  # which Dynamo runs in place of a frame
    graphs: list[Any]  # that it calls


@dataclass(eq=False)
class Version:
    """A function's graphs, for one state of the classes and functions that they stand for."""

    code: CodeType  # a private copy. Dynamo keeps the graphs on it
    # Dynamo's check of each weight would add a tenth to a UNet's step. So a graph makes a quicker
    # one, which can only tell that a weight was converted or unfrozen, until that happens.
    guards_weights: bool
    run: Function  # its own, since Dynamo tells by this whose graphs those of a helper function are
    watch: Watch = field(default_factory=Watch)
    numbers_seen: dict[Any, Any] = field(default_factory=dict)  # Dynamo frees those that change
    private_codes: set[CodeType] = field(default_factory=set)  # that have graphs
    graphs: list[Traced] = field(default_factory=list)
    blocks: dict[int, tuple[Any, Function]] = field(default_factory=dict)  # by that bytecode's id

    def __post_init__(self) -> None:
        # Also at exit: later on, Dynamo's own clean-up would print errors.
        weakref.finalize(self, _free, self.private_codes, self.graphs, self.blocks)

    @property
    def module_variable(self) -> str:
        """The argument of ``code`` that takes the module. Empty if that is part of ``*args``."""
        names = self.code.co_varnames[: self.code.co_argcount]
        return next(iter(names[self.code.co_filename == __file__ :]), "")

    def call(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Does what ``function`` does, under Dynamo."""
        if function is call_module and (code := self._bytecode_for_block(args, kwargs)):
            return FunctionType(code, globals())(function, *args, **kwargs)
        if self.code.co_filename == __file__:
            return self.run(FunctionType(self.code, globals()), (function, *args), kwargs)
        twin = FunctionType(
            self.code, function.__globals__, None, function.__defaults__, function.__closure__
        )
        twin.__kwdefaults__ = function.__kwdefaults__
        return self.run(twin, args, kwargs)

    def add_block(self, bytecode: CodeType, graph: Any) -> None:
        self.blocks[id(bytecode)] = graph, dynamo().returning_inputs(bytecode, globals())

    def graph_and_inputs(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """For a block's call. Both are None if no graph serves it."""
        graph, fetch = self.blocks.get(id(self._bytecode_for_block(args, kwargs)), (None, None))
        inputs = fetch and fetch(call_module, *args, **kwargs)
        return (graph, inputs) if type(inputs) is tuple else (None, None)

    def _bytecode_for_block(self, args: Any, kwargs: Any) -> Any:
        """A block is one whole graph, so it does not need Dynamo's hook, which takes 50 µs."""
        variables = {"function": call_module, "self": args[0], "args": args[1:], "kwargs": kwargs}
        return dynamo().graph_for(self.code, variables)


def _free(codes: set[CodeType], graphs: list[Traced], blocks: dict[int, Any]) -> None:
    dynamo().forget(codes)
    graphs.clear()
    blocks.clear()


class Shelf:
    """The versions of one function, for one kind of module."""

    def __init__(self) -> None:
        self._versions: list[Callable[[], Version | None]] = []  # some are weak references
        self._have_weights_changed = False

    def is_empty(self) -> bool:
        return not any(version.graphs for version in self._living())

    def matching(self) -> Version | None:
        for reference in self._versions:
            if (version := reference()) and version.watch.holds():
                return version
        return None

    def add(self, function: Function, new_runner: Callable[[], Function]) -> Version:
        version = Version(_private_code(function), self._have_weights_changed, new_runner())
        self._versions = [lambda: version, *self._versions[: _MOST_VERSIONS - 1]]
        return version

    def drop(self, version: Version) -> None:
        self._versions = [each for each in self._versions if each() not in (version, None)]

    def hold_weakly(self, version: Version) -> None:
        """For a version that would keep a model alive. That model has to hold it instead."""
        self._versions = [weakref.ref(version) if r() is version else r for r in self._versions]

    def drop_if_full(self, version: Version) -> bool:
        """Many models may each have added a graph. Those that are still in use will come back."""
        if is_full := len(version.graphs) >= _MOST_GRAPHS:
            self.drop(version)
        return is_full

    def guard_weights(self) -> None:
        self._versions, self._have_weights_changed = [], True

    def _living(self) -> list[Version]:
        return [version for reference in self._versions if (version := reference())]


_lock = threading.Lock()
_shelves = weakref.WeakValueDictionary[object, Shelf]()
_latest = collections.OrderedDict[object, Shelf]()


def shelf_for(key: object) -> Shelf:
    with _lock:
        shelf = _latest[key] = _shelves.setdefault(key, Shelf())
        _latest.move_to_end(key)
        if len(_latest) > _MOST_UNUSED:
            _latest.popitem(last=False)
        return shelf


def forget_all() -> None:
    """Has the next model start from nothing."""
    with _lock:
        _shelves.clear()
        _latest.clear()


def call_module(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    return module(*args, **kwargs)


def _through(function: Function, self: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function(self, *args, **kwargs)


def _private_code(function: Function) -> CodeType:
    if function is not call_module and dynamo().starts_in(function):
        return function.__code__.replace()
    return _through.__code__.replace(co_name=function.__qualname__.replace(".", "_"))
