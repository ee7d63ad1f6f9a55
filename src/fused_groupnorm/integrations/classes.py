"""Makes the subclasses that other libraries' modules become."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from .. import modules, quirks
from ..recomputation import as_in_first_run
from . import diffusers, subclasses, timm
from .adapter import Adapter
from .guards import trust
from .norm import refuse_if_sharded
from .swapping import EqualsStock, Swapped, stock_class

_LIBRARIES: dict[str, Callable[[type], Adapter | None]] = {
    "diffusers": diffusers.adapter_for,
    "timm": timm.adapter_for,
}


def adapter_for(stock: Any) -> Adapter | None:
    """Returns the adapter for exactly this class, or None. A subclass may behave differently."""
    if hasattr(stock, "_stock_class") or issubclass(stock, modules.GroupNorm):
        return None
    find = _LIBRARIES.get(stock.__module__.partition(".")[0])
    adapter = None if find is None else find(stock)
    if issubclass(stock, nn.GroupNorm):
        return adapter if adapter and adapted_class(stock, adapter) else subclasses.ADAPTER
    return adapter or (subclasses.ADAPTER if quirks.calls_group_norm(stock) else None)


def adapted_class(stock: Any, adapter: Adapter) -> type[nn.Module] | None:
    """Returns our subclass of ``stock``, or None if the adapter does not know this version."""
    subclass = _subclass(stock, adapter, getattr(stock, adapter.method, None))
    if subclass is not None and adapter.method == "forward" and adapter.is_exact:
        trust(stock)  # so that a parent's adapter may do this module's work
    return subclass


def blank_module(stock: type[nn.Module]) -> nn.Module:
    """Returns an empty adapted module to unpickle into. Pickles name it: do not move or rename."""
    return _adapted(object.__new__(stock))


def rebuilt_module(build: Callable[..., nn.Module], arguments: tuple[Any, ...]) -> nn.Module:
    """Like ``blank_module``, for a class that pickles in a way of its own."""
    return _adapted(build(*arguments))


def _adapted(module: nn.Module) -> nn.Module:
    stock = stock_class(type(module))
    adapter = adapter_for(stock)
    object.__setattr__(module, "__class__", (adapter and adapted_class(stock, adapter)) or stock)
    return module


def _reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
    stock = stock_class(type(module))
    if stock.__reduce__ is object.__reduce__ and stock.__reduce_ex__ is object.__reduce_ex__:
        return blank_module, (stock,), *object.__reduce_ex__(module, 2)[2:]
    twin = object.__new__(stock)
    vars(twin).update(vars(module))
    build, arguments, *rest = twin.__reduce_ex__(protocol)
    return rebuilt_module, (build, arguments), *rest


@functools.cache
def _subclass(stock: Any, adapter: Adapter, known: Any) -> type[nn.Module] | None:
    if not (inspect.isfunction(known) and adapter.knows(known)):
        return None
    name, run = adapter.method, adapter.run

    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        current = getattr(stock, name)
        if not adapter.is_exact:
            return run(current, module, *args, **kwargs)
        if as_in_first_run(module, current is known):
            return run(known, module, *args, **kwargs)
        refuse_if_sharded(module)
        return current(module, *args, **kwargs)

    members = {
        name: _method_like(known, call),
        "_stock_class": stock,
        "__reduce_ex__": _reduce,
        # diffusers looks classes up by name, and writes their package into saved pipelines.
        "__module__": stock.__module__,
        "__qualname__": stock.__qualname__,
        "__doc__": stock.__doc__,
    }
    takes_process_group = adapter.is_exact and issubclass(stock, nn.GroupNorm)
    bases = (stock, modules.GroupNorm) if takes_process_group else (stock,)
    metaclass: Any = EqualsStock if adapter.is_exact else Swapped
    if type(stock) is not type:
        metaclass = type(metaclass.__name__, (metaclass, type(stock)), {})
    subclass: type[nn.Module] = metaclass(stock.__name__, bases, members)
    return subclass


def _method_like(known: Any, call: Callable[..., Any]) -> Callable[..., Any]:
    """A function that calls ``call``, and that passes for ``known``.

    Its ``__wrapped__`` is not ``known``: accelerate would follow it, and drop our function. But
    torch.fx reads the parameters from the code that it finds there. So that is a second function,
    with the parameters of ``known``.
    """
    parameters = [
        parameter.replace(default=parameter.empty, annotation=parameter.empty)
        for parameter in inspect.signature(known, follow_wrapped=False).parameters.values()
    ]
    arguments = (f"{p.name}={p.name}" if p.kind is p.KEYWORD_ONLY else str(p) for p in parameters)
    source = f"lambda {', '.join(map(str, parameters))}: _fused_call({', '.join(arguments)})"
    innermost: Any = functools.update_wrapper(eval(source, {"_fused_call": call}), known)
    del innermost.__wrapped__
    innermost.__defaults__, innermost.__kwdefaults__ = known.__defaults__, known.__kwdefaults__
    innermost.__signature__ = inspect.signature(known)

    def method(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return call(self, *args, **kwargs)

    # torch.compile limits its recompilations per code object, so each class gets its own.
    method.__code__ = method.__code__.replace(co_name=known.__qualname__.replace(".", "_"))
    return functools.update_wrapper(method, innermost)
