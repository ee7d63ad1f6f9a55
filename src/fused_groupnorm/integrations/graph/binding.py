"""Puts methods on one module, in such a way that nothing else about the module changes.

A bound method in a module's ``__dict__`` would keep the module alive until a garbage collection,
would go on running the original in a shallow copy, and would hide later patches of the class. So
ours hold their module weakly, look the class's function up when called, and are left out of
whatever lists or copies the ``__dict__``.
"""

import copy
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

import torch
from torch import nn

from ... import compat

Function = Callable[..., Any]


class Binding:
    """An attribute of ours, under this name in this module's ``__dict__``."""

    __slots__ = "__weakref__", "attribute", "module"

    def __init__(self, module: nn.Module, attribute: str) -> None:
        self.module: Callable[[], Any] = weakref.ref(module)
        self.attribute = attribute


class Router(Binding):
    """Takes the calls of its module, and decides how each of the module's functions runs."""

    __slots__ = ()

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module, compat.CALL_OVERRIDE)

    def __bool__(self) -> bool:
        return False  # or PEFT would take the module for a compiled one, and warn

    def run(self, module: nn.Module, function: Function, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError


class Method(Binding):
    """Passes for a bound method of the module's class, and sends its calls to the ``Router``."""

    __slots__ = "follows_class", "function", "module_class"

    def __init__(self, module: nn.Module, name: str, function: Function | None = None) -> None:
        super().__init__(module, name)
        self.follows_class, self.module_class = function is None, type(module)
        self.function = function or getattr(type(module), name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module, function = self.module(), self.function
        if self.follows_class and getattr(module, self.attribute) is self:
            function = getattr(type(module), self.attribute)
        if torch.compiler.is_compiling():
            return function(module, *args, **kwargs)
        if function is not self.function:
            # The patch may call this method, which it got earlier, and expect the old function.
            vars(module)[self.attribute] = Method(module, self.attribute)
        return _route(module, function, args, kwargs)

    @property
    def __self__(self) -> nn.Module:
        module: nn.Module = self.module()
        return module

    @property
    def __func__(self) -> Function:
        return routed(self._function_now())

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(MethodType(self._function_now(), self.__self__))

    def __getattr__(self, name: str) -> Any:
        if name in ("__wrapped__", "__dict__"):  # through which a wrapper would get past us
            raise AttributeError(name)
        return getattr(self._function_now(), name)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.__self__, self.attribute)

    def __deepcopy__(self, memo: dict[int, Any]) -> MethodType:
        return MethodType(self.__func__, copy.deepcopy(self.__self__, memo))

    def _function_now(self) -> Function:
        module = self.__self__
        if self.follows_class and getattr(module, self.attribute) is self:
            self.function, self.module_class = getattr(type(module), self.attribute), type(module)
        function: Function = self.function
        return function


def routed(function: Function) -> Function:
    """A function like this one, whose calls go to its module's ``Router`` if there is one."""

    def method(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return function(self, *args, **kwargs)
        return _route(self, function, args, kwargs)

    functools.update_wrapper(method, function, updated=())
    del vars(method)["__wrapped__"]  # accelerate would follow it past us
    vars(method)["__signature__"] = inspect.signature(function)
    return method


def _route(module: nn.Module, function: Function, args: Any, kwargs: Any) -> Any:
    router = router_of(module)
    if router is None:
        return function(module, *args, **kwargs)
    return router.run(module, function, args, kwargs)


def router_of(module: nn.Module) -> Router | None:
    router = vars(module).get(compat.CALL_OVERRIDE)
    return router if isinstance(router, Router) else None


def bind(module: nn.Module, bindings: list[Binding]) -> None:
    if not isinstance(vars(module), _Attributes):
        set_attributes(module, _Attributes(vars(module)))
    vars(module).update({binding.attribute: binding for binding in bindings})


def unbind(module: nn.Module) -> None:
    if isinstance(vars(module), _Attributes):
        set_attributes(module, vars(module).copy())


def set_attributes(module: nn.Module, attributes: dict[str, Any]) -> None:
    object.__setattr__(module, "__dict__", attributes)


class _Attributes(dict[str, Any]):
    """A module's ``__dict__``. Our bindings can be looked up in it, but are never listed."""

    __slots__ = ()

    def copy(self) -> dict[str, Any]:
        return {name: value for name, value in super().items() if not _is_bound(name, value)}

    def __iter__(self) -> Iterator[str]:
        return iter(self.copy())

    def keys(self) -> Any:
        return self.copy().keys()

    def values(self) -> Any:
        return self.copy().values()

    def items(self) -> Any:
        return self.copy().items()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())

    def __del__(self) -> None:
        """A method that outlives its module, as in ``load().decode``, gets a twin of it."""
        methods = [weakref.ref(value) for value in super().values() if isinstance(value, Method)]
        attributes = self.copy()
        for name in [name for name, value in super().items() if _is_bound(name, value)]:
            del self[name]
        for method in filter(None, (reference() for reference in methods)):
            if method.module() is None:
                heir = object.__new__(method.module_class)
                set_attributes(heir, attributes)
                method.module = functools.partial(_identity, heir)


def _is_bound(name: str, value: object) -> bool:
    return isinstance(value, Binding) and value.attribute == name


def _identity(module: nn.Module) -> nn.Module:
    return module
