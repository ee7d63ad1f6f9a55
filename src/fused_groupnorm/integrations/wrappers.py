"""Changes a module's class underneath the wrappers that offloading puts around its forward."""

from types import MethodType
from typing import Any

from torch import nn

_KNOWN_WRAPPERS = {"accelerate.hooks", "diffusers.hooks.hooks"}


def is_own_forward(module: nn.Module, function: Any) -> bool:
    return getattr(function, "__func__", None) is type(module).forward and (
        function.__self__ is module
    )


def follows_class(module: nn.Module) -> bool:
    """Whether a call would reach the new class's forward after ``change_class``."""
    forward = vars(module).get("forward")
    if forward is None or is_own_forward(module, forward):
        return True
    origin = getattr(getattr(forward, "func", None), "__module__", None)
    return origin in _KNOWN_WRAPPERS and bool(saved_forwards(module))


def change_class(module: nn.Module, cls: type[nn.Module]) -> None:
    saved = saved_forwards(module)
    module.__class__ = cls
    for holder, name in saved:
        holder[name] = MethodType(cls.forward, module)


def saved_forwards(module: nn.Module) -> list[tuple[dict[str, Any], str]]:
    """Where accelerate and diffusers keep the method that they wrapped."""
    return [
        (holder, name)
        for holder in holders(module)
        for name in ("forward", "_old_forward", "original_forward", "_original_forward")
        if is_own_forward(module, holder.get(name))
    ]


def holders(module: nn.Module) -> list[dict[str, Any]]:
    links = getattr(vars(module).get("_diffusers_hook"), "_fn_refs", [])
    return [vars(holder) for holder in (module, *links)]
