"""The wrappers that accelerate and diffusers put around a ``forward`` to offload its weights."""

from typing import Any

from torch import nn

_KNOWN_WRAPPERS = {"accelerate.hooks", "diffusers.hooks.hooks"}


def is_own_forward(module: nn.Module, function: Any) -> bool:
    return getattr(function, "__func__", None) is type(module).forward and (
        function.__self__ is module
    )


def follows_class(module: nn.Module) -> bool:
    """Whether the module's ``forward`` is its class's, or a known wrapper around that."""
    forward = vars(module).get("forward")
    if forward is None or is_own_forward(module, forward):
        return True
    origin = getattr(getattr(forward, "func", None), "__module__", None)
    return origin in _KNOWN_WRAPPERS and bool(saved_forwards(module))


def saved_forwards(module: nn.Module) -> list[tuple[dict[str, Any], str]]:
    """Where accelerate and diffusers keep the method that they wrapped."""
    return [
        (holder, name)
        for holder in holders(module)
        for name in ("forward", "_old_forward", "original_forward", "_original_forward")
        if is_own_forward(module, holder.get(name))
    ]


def holders(module: nn.Module) -> list[dict[str, Any]]:
    """The attributes of the module, and then of each wrapper that diffusers has put on it."""
    links = getattr(vars(module).get("_diffusers_hook"), "_fn_refs", [])
    return [vars(holder) for holder in (module, *links)]


def is_offloaded_by_layer(module: nn.Module) -> bool:
    """Whether accelerate has hooked the module's children. Dynamo can fail inside such hooks."""
    return any("_hf_hook" in vars(child) for child in module.children())
