"""Makes a VAE that fuses whichever module it holds.

A VAE has no wrappers. Other nodes copy it, and may give the copy a module anew, as Select VAE
Device does. Only its class is sure to survive that.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from .calls import fused

_MODULE = "first_stage_model"
_METHODS = "encode", "decode", "encode_tiled", "decode_tiled"
# A VAE keeps the GPU busy, so it still gains if its attention, say, breaks the graph.
_MOST_BREAKS = 8


class _Fusing:
    """Comes before the class of a VAE, and hands its module out as a ``_Twin``."""

    @property
    def first_stage_model(self) -> Any:
        module = vars(self)[_MODULE]
        if not isinstance(module, nn.Module):
            return module
        cls: Any = type(module)
        twin: Any = object.__new__(_twin_class(cls))
        object.__setattr__(twin, "__dict__", vars(module))
        object.__setattr__(twin, "fused_module", module)
        return twin

    @first_stage_model.setter
    def first_stage_model(self, module: Any) -> None:
        vars(self)[_MODULE] = getattr(module, "fused_module", module)


def fused_vae(vae: Any) -> Any:
    clone = copy.copy(vae)
    if not isinstance(clone, _Fusing):
        clone.__class__ = _fusing_class(vae.__class__)
    return clone


@functools.cache
def _fusing_class(cls: type) -> type:
    return type(cls.__name__, (_Fusing, cls), {})


@functools.cache
def _twin_class(cls: type) -> type:
    """A twin shares the module's attributes. Only its ``encode`` and ``decode`` are its own."""
    methods = {name: property(_fusing(name)) for name in _METHODS if hasattr(cls, name)}
    return type(cls.__name__, (cls,), {"__slots__": ("fused_module",), **methods})


def _fusing(method: str) -> Callable[[Any], Any]:
    return lambda twin: functools.partial(_call, twin.fused_module, method)


def _call(module: nn.Module, method: str, /, *args: Any, **kwargs: Any) -> Any:
    with fused(module, f"{type(module).__name__}.{method}", method, _MOST_BREAKS):
        return getattr(module, method)(*args, **kwargs)
