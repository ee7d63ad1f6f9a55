"""PEFT's LoRA layers, whose names, strengths and ranks change from one request to the next."""

import re
import types
from collections.abc import Callable
from typing import Any

from torch import nn

from .. import compat

_PACKAGE = "peft.tuners.lora."
_BASES = nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d
_PARTS = "lora_A", "lora_B", "lora_dropout"  # each has a module for every adapter's name
_STATE = re.compile(r"lora_|_adapter|\.scaling")
_SCALING_WRAPPER = "diffusers.utils.peft_utils", "forward_fn"  # its file, and what it calls


def is_adapter(module: nn.Module) -> bool:
    """Whether it is a LoRA layer. Its result has the shape and dtype of ``adapted_layer``'s."""
    return type(module).__module__.startswith(_PACKAGE) and isinstance(
        adapted_layer(module), _BASES
    )


def adapted_layer(adapter: nn.Module) -> Any:
    return compat.own_children(adapter).get("base_layer")


def only_computes(adapter: Any) -> bool:
    """Whether a call of the layer would run nothing but PEFT's and PyTorch's own code."""
    if not type(adapter).forward.__globals__["__name__"].startswith(_PACKAGE):
        return False
    children, active = compat.own_children(adapter), adapter.active_adapters
    parts = [adapter, children["base_layer"]]
    for kind in _PARTS:
        by_name = compat.own_children(children[kind])
        parts += [by_name[name] for name in active if name in by_name]
    return not any(compat.may_have_hooks(part) or "forward" in vars(part) for part in parts)


def names_adapter_state(guard: str) -> bool:
    """Whether this text of Dynamo's is about which adapters a layer has, or how strong they are."""
    return bool(_STATE.search(guard))


def with_scaling_outside(function: Any, run: Callable[..., Any]) -> Callable[..., Any] | None:
    """diffusers wraps a ``forward`` in code that sets each layer's strength for that one call.

    For such a function, returns a copy that calls ``run(forward, args, kwargs)`` in its place.
    """
    file, name = _SCALING_WRAPPER
    if getattr(function, "__globals__", {}).get("__name__") != file:
        return None
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    if name not in cells:
        return None
    forward = cells[name].cell_contents
    if not isinstance(forward, types.FunctionType):
        return None
    cells[name] = types.CellType(lambda *args, **kwargs: run(forward, args, kwargs))
    return types.FunctionType(function.__code__, function.__globals__, closure=(*cells.values(),))
