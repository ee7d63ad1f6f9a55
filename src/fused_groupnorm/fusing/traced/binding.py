"""Puts methods on one module, in such a way that nothing else about the module changes.

A bound method in a module's ``__dict__`` would keep the module alive until a garbage collection,
would go on running the original in a shallow copy, and would hide later patches of the class. So
ours hold their module weakly, look the class's function up when called, and are left out of
whatever lists or copies the ``__dict__``.
"""

import abc
import copy
import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import MethodType
from typing import Any

import torch
from torch import nn

from ... import compat

Function = Callable[..., Any]


class Binding:
    """An attribute of ours, under this name in this module's ``__dict__``."""

    # A subclass repeats those that are traced, since PyTorch 2.7 misses an inherited slot.
    __slots__ = "__weakref__", "attribute", "module"

    def __init__(self, module: nn.Module, attribute: str) -> None:
        self.module: Callable[[], Any] = weakref.ref(module)
        self.attribute = attribute


class Router(Binding, abc.ABC):
    """Takes the calls of its module, and decides how each of the module's functions runs."""

    __slots__ = ("module",)

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module, compat.CALL_OVERRIDE)

    def __bool__(self) -> bool:
        return False  # or PEFT would take the module for a compiled one, and warn

    @abc.abstractmethod
    def run(self, module: nn.Module, function: Function, args: Any, kwargs: Any) -> Any: ...

    @abc.abstractmethod
    def for_copy(self, twin: nn.Module) -> "Router": ...


class Method(Binding):
    """Passes for a bound method of the module's class, and sends its calls to the ``Router``."""

    __slots__ = "attribute", "follows_class", "function", "module", "module_class"

    def __init__(self, module: nn.Module, name: str, function: Function | None = None) -> None:
        super().__init__(module, name)
        self.follows_class, self.module_class = function is None, type(module)
        self.function = function or _function_of(type(module), name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module, function = self.module(), self.function
        if self.follows_class and getattr(module, self.attribute) is self:
            function = getattr(type(module), self.attribute)
        if torch.compiler.is_compiling():
            return function(module, *args, **kwargs)
        if function is not self.function:
            # The patch may call this method, which it got earlier, and expect the old function.
            successor = vars(module)[self.attribute] = Method(module, self.attribute)
            if isinstance(attributes := vars(module), _Attributes):
                attributes.methods.append(weakref.ref(successor))
            function = successor.function
        return _route(module, function, args, kwargs)

    @property
    def __self__(self) -> nn.Module:
        module: nn.Module = self.module()
        return module

    @property
    def __func__(self) -> Function:
        return routed(self.function_now())

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(MethodType(self.function_now(), self.__self__))

    def __getattr__(self, name: str) -> Any:
        if name == "__dict__":  # ``functools.wraps`` would copy the function's into a wrapper
            raise AttributeError(name)
        function = self.function_now()
        return function if name == "__wrapped__" else getattr(function, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.__self__, self.attribute)

    def __deepcopy__(self, memo: dict[int, Any]) -> MethodType:
        return MethodType(self.__func__, copy.deepcopy(self.__self__, memo))

    def function_now(self) -> Function:
        module = self.module()
        if self.follows_class and getattr(module, self.attribute) is self:
            self.module_class = type(module)
            self.function = _function_of(type(module), self.attribute)
        function: Function = self.function
        return function


def _function_of(cls: type, name: str) -> Function:
    """The class's attribute as a function of the module, even if it is static, or a mock."""
    attribute: Any = next(vars(base)[name] for base in cls.__mro__ if name in vars(base))
    if inspect.isfunction(attribute):
        return attribute
    return functools.partial(_call_attribute, attribute)


def _call_attribute(attribute: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    binds = hasattr(type(attribute), "__get__") and not isinstance(attribute, MethodType)
    return (attribute.__get__(module, type(module)) if binds else attribute)(*args, **kwargs)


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


def bind(module: nn.Module, router: Router, method_names: Iterable[str]) -> None:
    """Puts the router and these methods on a module that has none yet."""
    attributes = _Attributes(vars(module))
    methods = [Method(module, name) for name in method_names if name not in attributes]
    attributes.methods = list(map(weakref.ref, methods))
    attributes.update({binding.attribute: binding for binding in (router, *methods)})
    set_attributes(module, attributes)


def unbind(module: nn.Module) -> None:
    if isinstance(attributes := vars(module), _Attributes):
        set_attributes(module, dict(attributes.items()))


def set_attributes(module: nn.Module, attributes: dict[str, Any]) -> None:
    object.__setattr__(module, "__dict__", attributes)


class _Attributes(dict[str, Any]):
    """A module's ``__dict__``. Our bindings can be looked up in it, but are never listed."""

    __slots__ = ("methods",)
    methods: list[weakref.ref[Method]]

    def __iter__(self) -> Iterator[str]:
        return iter(self._stock())

    def keys(self) -> Any:
        return self._stock().keys()

    def values(self) -> Any:
        return self._stock().values()

    def items(self) -> Any:
        return self._stock().items()

    def copy(self) -> dict[str, Any]:
        """What ``Module.__getstate__`` returns."""
        state = _State(self._stock())
        state.router = super().get(compat.CALL_OVERRIDE)
        state.method_names = list({method.attribute for method in self._living_methods()})
        return state

    def get(self, name: str, default: Any = None) -> Any:
        # ``Module.__setattr__`` starts so. A method that it displaces keeps the present function.
        if name == compat.FIRST_READ_BY_SETATTR and not torch.compiler.is_compiling():
            for method in self._living_methods():
                method.function_now()
        return super().get(name, default)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _reduce_to_dict(self)

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        """A method that outlives this, as ``load().decode`` does, must now hold a module itself."""
        if is_exiting():  # this file's names may be gone
            return
        attributes = self._stock()
        for name in super().keys() - attributes.keys():
            del self[name]
        for method in self._living_methods():
            module = method.module()
            if module is None:
                module = object.__new__(method.module_class)
                set_attributes(module, attributes)
            method.module = functools.partial(_identity, module)

    def _stock(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in super().items()
            if not (isinstance(value, Binding) and value.attribute == name)
        }

    def _living_methods(self) -> list[Method]:
        self.methods = [each for each in self.methods if each() is not None]
        return [method for each in self.methods if (method := each()) is not None]


class _State(dict[str, Any]):
    """A bound module's state. A deep copy of the module is bound too, and shares its graphs."""

    router: object
    method_names: list[str]

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        state = copy.deepcopy(dict(self), memo)
        if isinstance(self.router, Router):
            twin = memo.get(id(self.router.module()))  # still without attributes
            if isinstance(twin, nn.Module) and not vars(twin):
                names = [name for name in self.method_names if name not in state]
                bind(twin, self.router.for_copy(twin), names)
        return state

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _reduce_to_dict(self)


def _reduce_to_dict(attributes: dict[str, Any]) -> tuple[Any, ...]:
    return dict, (), None, None, iter(attributes.items())


def _identity(module: nn.Module) -> nn.Module:
    return module
