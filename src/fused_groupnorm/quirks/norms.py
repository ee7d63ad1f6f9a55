"""Recognises the modules that are norms, before any of them has run."""

import collections
import functools
import gc
import inspect
import re
import sys
import types
from collections.abc import Iterable
from typing import Any

from torch import nn

from .. import compat

_NORMS = nn.GroupNorm, nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d
_CONVOLUTIONS = nn.Conv2d, nn.Conv3d
_NORM_OPS = {"group_norm", "instance_norm", "rms_norm", "normalize"}
_ENTRANCES = "__call__", "forward", "encode", "decode"
_ROOTS = {"sqrt", "rsqrt"}
_RMS_NAME = re.compile("rms_?norm|pixel_?norm", re.IGNORECASE)


def norm_modules(modules: Iterable[nn.Module]) -> set[nn.Module]:
    """Those that are norms. An RMS norm shows only by its name and a convolution beside it."""
    found = set()
    for module in modules:
        is_leaf = next(module.children(), None) is None
        if isinstance(module, _NORMS) or (is_leaf and calls_group_norm(type(module))):
            found.add(module)
        named = [child for child in module.children() if _RMS_NAME.search(type(child).__name__)]
        if named and any(isinstance(part, _CONVOLUTIONS) for part in module.modules()):
            found.update(named)
    return found


def may_normalise(modules: Iterable[nn.Module]) -> bool:
    """Whether any code that these modules lead to names an op from which a norm can be spelled."""
    pending: list[Any] = [
        value
        for module in modules
        for value in (type(module), *vars(module).values(), *compat.forward_hooks(module))
    ]
    seen: dict[int, Any] = {}
    # A method counts once some code names it. diffusers' methods for loading lead to all its norms.
    named, methods = set(_ENTRANCES), collections.defaultdict[str, list[Any]](list)
    while pending or (pending := [m for name in named & methods.keys() for m in methods.pop(name)]):
        value = pending.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, types.CodeType):
            names = set(value.co_names)
            if names & _NORM_OPS or ("mean" in names and names & _ROOTS):
                return True
            named |= names | {text for text in value.co_consts if isinstance(text, str)}
        elif isinstance(value, types.FunctionType | types.BuiltinFunctionType) and (
            value.__name__ in _NORM_OPS
        ):
            return True
        for cls in value.__mro__ if isinstance(value, type) else ():
            own = {} if _is_library(cls) else vars(cls)
            if "getattr" in getattr(getattr(own.get("forward"), "__code__", None), "co_names", ()):
                pending += own.values()  # any of which it may look up
            for name, method in own.items():
                methods[name].append(method)
        pending += _code_behind(value)
    return False


def _code_behind(value: Any) -> list[Any]:
    """What may run when a value is used. Inside PyTorch, only a module's ``forward`` counts."""
    if isinstance(value, types.CodeType):
        return list(value.co_consts)
    if isinstance(value, list | tuple | dict):
        return list(value.values() if isinstance(value, dict) else value)
    if isinstance(value, functools.partial):
        return [value.func, *value.args]
    if isinstance(value, types.MethodType | staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, type):
        return [getattr(getattr(value, "forward", None), "__code__", None)]
    if not isinstance(value, types.FunctionType):
        return [type(value)]
    if _is_library(value):
        return []
    names, scope = value.__code__.co_names, value.__globals__
    named = [scope.get(name) for name in names]
    files = [vars(each) for each in named if isinstance(each, types.ModuleType)]
    cells = [gc.get_referents(cell) for cell in value.__closure__ or ()]  # a cell may be empty
    return [value.__code__, *named, *cells, *(file.get(name) for file in files for name in names)]


def _is_library(value: Any) -> bool:
    return str(value.__module__).partition(".")[0] in ("torch", *sys.stdlib_module_names)


def calls_group_norm(cls: Any) -> bool:
    """Whether the class's forward names the function, as the norms of EDM's code do."""
    forward = inspect.getattr_static(cls, "forward")
    return inspect.isfunction(forward) and "group_norm" in forward.__code__.co_names
