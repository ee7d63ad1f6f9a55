"""Notices when a function that a graph stands for has been patched, or a patch removed.

Dynamo takes it for granted that the methods of a class, and PyTorch's own functions, never change.
"""

import operator
import types
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F

_ALWAYS = torch, F, torch.Tensor, torch.nn.Module
_IS_PATCHABLE = 1 << 9  # the flag of a class that is written in Python


def is_patched(owner: object, name: str) -> bool:
    """Whether this function of PyTorch's is someone else's now, even one that ``wraps`` it."""
    function = getattr(owner, name, None)
    if isinstance(function, types.FunctionType):
        return str(function.__globals__.get("__name__")).partition(".")[0] != "torch"
    is_builtin = isinstance(function, types.BuiltinFunctionType | types.MethodDescriptorType)
    return callable(function) and not (is_builtin or isinstance(function, type))


class Watch:
    def __init__(self) -> None:
        self._namespaces: dict[object, _Namespace] = {}

    def add(self, classes: Iterable[type]) -> None:
        bases = {base for cls in classes for base in cls.__mro__ if base.__flags__ & _IS_PATCHABLE}
        new = {owner: _Namespace(owner) for owner in {*_ALWAYS, *bases} - self._namespaces.keys()}
        self._namespaces = self._namespaces | new  # another thread may be going through the old

    def holds(self) -> bool:
        return all(map(_Namespace.is_unchanged, self._namespaces.values()))


class _Namespace:
    """The functions of one class or Python module. Each call asks, so it must be quick."""

    def __init__(self, owner: object) -> None:
        self._attributes = vars(owner)
        self._is_class, self._size = isinstance(owner, type), len(self._attributes)
        self._names = self._function_names()
        # With fewer than two names, it would not return a tuple.
        self._look_up = operator.itemgetter("__doc__", "__doc__", *self._names)
        self._functions = self._look_up(self._attributes)

    def is_unchanged(self) -> bool:
        if self._is_class and len(self._attributes) != self._size:
            if self._function_names() != self._names:  # such as an override of an inherited one
                return False
            self._size = len(self._attributes)
        try:
            return bool(self._look_up(self._attributes) == self._functions)
        except KeyError:
            return False

    def _function_names(self) -> set[str]:
        return {name for name, value in self._attributes.copy().items() if _is_function(value)}


def _is_function(value: Any) -> bool:
    """Dynamo guards plain data itself. A class counts, since it may be called."""
    return callable(value) or isinstance(value, property | classmethod)
