"""Swaps a module's class for one of ours that passes for the stock class, and back.

Only ``__class__`` changes, since a bound method or closure would keep pointing at the original
module in a copy or a DataParallel replica.
"""

import copy
from types import MethodType
from typing import Any

from torch import nn

from .. import compat
from ..quirks.offloading import saved_forwards


class Swapped(type):
    """The metaclass of our classes. Each names the class that it stands for as ``_stock_class``."""

    def __init__(cls, name: str, bases: tuple[type, ...], members: dict[str, Any]) -> None:
        super().__init__(name, bases, members)
        if "_stock_class" in members:
            cls._swapped_class = cls  # which tells it from someone else's subclass of it
            cls._swapped_forward = cls.forward  # type: ignore[attr-defined]
            cls.__prepare_scriptable__ = _stock_twin


class EqualsStock(Swapped):
    """Makes a class equal its stock class, for tools that look types up, such as quantisation.

    Not for a class whose own methods call ``super()`` in a model's forward: Dynamo finds the next
    class by equality, and would never get past the stock one.
    """

    def __eq__(cls, other: object) -> bool:
        return isinstance(other, type) and stock_class(cls) is stock_class(other)

    def __hash__(cls) -> int:
        return type.__hash__(stock_class(cls))


def stock_class(cls: Any) -> Any:
    """The class that ``cls`` stands for. Any other, even a subclass of ours, stands for itself."""
    is_ours = getattr(cls, "_swapped_class", None) is cls
    return cls._stock_class if is_ours else cls


def is_swapped(module: nn.Module) -> bool:
    return getattr(type(module), "_swapped_class", None) is type(module)


def _change_class(module: nn.Module, cls: type[nn.Module]) -> None:
    """Sets the module's class, and rebinds the forwards that offloading wrappers have saved."""
    saved = saved_forwards(module)
    module.__class__ = cls
    for holder, name in saved:
        holder[name] = MethodType(cls.forward, module)


def swap(module: nn.Module, cls: type[nn.Module]) -> None:
    """Changes the module's class from a stock class to ours, or back."""
    _change_class(module, cls)
    vars(module).pop("__module__", None)
    if cls.__module__ != stock_class(cls).__module__:
        # torch.fx traces into a module unless this says that it is one of PyTorch's.
        vars(module)["__module__"] = stock_class(cls).__module__


def _stock_twin(module: nn.Module) -> nn.Module:
    """Returns a stock module with the same parameters and children, for TorchScript to compile."""
    if getattr(module, "process_group", None) is not None:
        raise NotImplementedError("TorchScript cannot compile a GroupNorm with a process_group")
    twin = copy.copy(module)
    compat.unshare_children(twin)  # TorchScript puts the children's twins there
    swap(twin, stock_class(type(module)))
    return twin
