"""Makes a VAE that fuses whichever module it holds.

A VAE has no wrappers. Other nodes copy it, and may give the copy a module anew, as Select VAE
Device does. Only its class is sure to survive that.
"""

import copy
import functools
from typing import Any

import torch
from torch import Tensor, nn

from ..fusing.traced.binding import Method
from ..fusing.traced.lending import Lent
from . import memory_needs
from .calls import VAE_METHODS, fused, has_foreign_code
from .pacing import Sides

_MODULE = "first_stage_model"
# A VAE keeps the GPU busy, so it still gains if its attention, say, breaks the graph.
_MOST_BREAKS = 8
# Other arguments, such as a generator or a cache of frames, would see a call that is made twice.
_STATELESS = Tensor, int, float, str, torch.device, type(None)


class _Fusing:
    """Comes before the class of a VAE, and hands its module out as a twin."""

    memory_used_decode = memory_needs.Need("decode", _MODULE)
    memory_used_encode = memory_needs.Need("encode", _MODULE)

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
    own: dict[str, Any] = {name: _FusedMethod(name) for name in VAE_METHODS if hasattr(cls, name)}
    own["__reduce_ex__"] = lambda twin, protocol: (copy.copy, (twin.fused_module,))
    return type(cls.__name__, (cls,), {"__slots__": ("fused_module",), **own})


class _FusedMethod:
    """Other nodes may replace it with a wrapper around what they got from it."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, twin: Any, cls: Any) -> Any:
        if twin is None:
            return getattr(cls.__base__, self._name)
        return functools.partial(self._call, twin.fused_module, vars(twin).get(self._name))

    def __set__(self, twin: Any, function: Any) -> None:
        vars(twin)[self._name] = function

    def __delete__(self, twin: Any) -> None:
        delattr(twin.fused_module, self._name)

    def _call(self, module: nn.Module, patch: Any, /, *args: Any, **kwargs: Any) -> Any:
        name, needs = self._name, list[int]()
        with fused(module, f"{type(module).__name__}.{name}", name, _MOST_BREAKS) as setup:
            function: Any = patch or vars(module).get(name)
            if not (patch or isinstance(function, Method)):
                function = functools.partial(getattr(type(module), name), module)
            if setup is None:
                return function(*args, **kwargs)
            with setup.lent.estimating(needs):
                if patch or setup.lent.why_aside:  # a wrapper is timed where it calls ours
                    result = function(*args, **kwargs)
                else:
                    sides = _sides(module, function, setup.lent, [*args, *kwargs.values()])
                    result = setup.pacer.call(sides, args, kwargs)
        if needs and args and isinstance(args[0], Tensor):
            memory_needs.learn(module, name, args[0], max(needs), result)
        if setup.pacer.lost_shapes:
            memory_needs.note_stock(module, name, setup.pacer.lost_shapes)
        return result


def _sides(module: nn.Module, function: Any, lent: Lent, arguments: list[Any]) -> Sides:
    def stock(*args: Any, **kwargs: Any) -> Any:
        with lent.withdrawn():
            return function(*args, **kwargs)

    def can_repeat() -> bool:
        is_plain = all(isinstance(each, _STATELESS) for each in arguments)
        return is_plain and not has_foreign_code(module, lent)

    return Sides(function, stock, can_repeat)
