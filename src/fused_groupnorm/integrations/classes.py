"""Makes the subclasses that other libraries' modules become.

Only ``__class__`` changes, since a bound method or closure would keep pointing at the original
module in a copy or a DataParallel replica.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from .. import modules
from . import diffusers, timm
from .adapter import Adapter
from .guards import trust
from .norm import refuse_if_sharded

_LIBRARIES: dict[str, Callable[[type], Adapter | None]] = {
    "diffusers": diffusers.adapter_for,
    "timm": timm.adapter_for,
}


def stock_class(module: nn.Module) -> type[nn.Module]:
    """The class that the module had before ``fuse``."""
    stock: type[nn.Module] = vars(type(module)).get("_stock_class", type(module))
    return stock


def adapter_for(stock: type) -> Adapter | None:
    """By exact type: a subclass may compute something else."""
    find = _LIBRARIES.get(stock.__module__.partition(".")[0])
    return None if find is None or hasattr(stock, "_stock_class") else find(stock)


def adapted_class(stock: Any, adapter: Adapter) -> type[nn.Module] | None:
    """None if the adapter does not know this version of the class."""
    subclass = _subclass(stock, adapter, getattr(stock, adapter.method, None))
    if subclass is not None and adapter.method == "forward":
        trust(stock)  # so that a parent's adapter may do this module's work
        trust(subclass)
    return subclass


def blank_module(stock: type[nn.Module]) -> nn.Module:
    """Starts unpickling, for the version now installed. Pickles name it: do not move or rename."""
    adapter = adapter_for(stock)
    return object.__new__((adapter and adapted_class(stock, adapter)) or stock)


def _reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
    return blank_module, (stock_class(module),), *object.__reduce_ex__(module, 2)[2:]


@functools.cache
def _subclass(stock: type[nn.Module], adapter: Adapter, known: Any) -> type[nn.Module] | None:
    if not adapter.knows(known):
        return None
    name, run = adapter.method, adapter.run

    @functools.wraps(known)
    def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        current = getattr(stock, name)
        if current is known:
            return run(known, self, *args, **kwargs)
        refuse_if_sharded(self)
        return current(self, *args, **kwargs)

    # torch.compile limits its recompilations per code object, so each class gets its own.
    method.__code__ = method.__code__.replace(co_name=f"{stock.__name__}_{name}")  # type: ignore[attr-defined]
    members = {
        name: method,
        "_stock_class": stock,
        "__reduce_ex__": _reduce,
        # diffusers looks classes up by name, and writes their package into saved pipelines.
        "__module__": stock.__module__,
    }
    bases = (stock, modules.GroupNorm) if issubclass(stock, nn.GroupNorm) else (stock,)
    return type(stock.__name__, bases, members)
