"""Fuses a MODEL's UNet and the ControlNets that guide it, through ComfyUI's wrappers."""

import contextlib
import functools
from collections.abc import Hashable, Iterator
from typing import Any

from torch import nn

from ..quirks import OPTIONS, has_patches
from .calls import Setup, carry_over, fused, has_foreign_code
from .pacing import Function, Sides

_KEY = "fused_groupnorm"
# A UNet mostly waits for the host, so calling many graphs would cost more than they save.
_IN_ONE_GRAPH = 0

# The classes of ControlNets. The very first call of one fills a dictionary that is a default
# argument. It runs as stock code, or the second call would need another trace.
_have_run: set[type] = set()


def fused_model(model: Any) -> Any:
    clone = model.clone()
    for kind, wrapper in (("apply_model", _apply_model), ("calc_cond_batch", _apply_conditions)):
        clone.remove_wrappers_with_key(kind, _KEY)
        clone.add_wrapper_with_key(kind, _KEY, wrapper)
    return clone


def _apply_model(executor: Any, /, *args: Any, **kwargs: Any) -> Any:
    model = executor.class_obj
    unet = model.diffusion_model
    options = kwargs.get(OPTIONS) or next(
        (each for each in args if isinstance(each, dict) and "wrappers" in each), {}
    )
    name, choice = type(unet).__name__, functools.partial(_choose, unet)
    with fused(unet, name, _patches_of(model, options), _IN_ONE_GRAPH, choice=choice):
        return executor(*args, **kwargs)


def _apply_conditions(executor: Any, model: Any, conditions: Any, /, *args: Any, **kw: Any) -> Any:
    with contextlib.ExitStack() as stack:
        for net in dict.fromkeys(_control_nets(conditions)):
            if type(net) in _have_run:  # it may be for some of the steps only
                name, choice = type(net).__name__, functools.partial(_choose, net)
                stack.enter_context(fused(net, name, None, _IN_ONE_GRAPH, False, choice))
            else:
                stack.enter_context(net.register_forward_hook(_note_run))
        return executor(model, conditions, *args, **kw)


def _choose(
    net: nn.Module, setup: Setup, ours: Function, stock: Function, args: Any, kwargs: Any
) -> Any:
    def can_repeat() -> bool:
        # A wrapper may have added patches to the options that the model was called with.
        options = (each for each in (*args, *kwargs.values()) if isinstance(each, dict))
        return not (any(map(has_patches, options)) or has_foreign_code(net, setup.lent))

    return setup.pacer.call(Sides(ours, stock, can_repeat), args, kwargs)


def _note_run(net: nn.Module, *_: object) -> None:
    _have_run.add(type(net))


def _control_nets(conditions: Any) -> Iterator[nn.Module]:
    pending = [each.get("control") for side in conditions for each in side or ()]
    while pending:
        if (control := pending.pop()) is not None:
            pending.append(getattr(control, "previous_controlnet", None))
            if isinstance(net := getattr(control, "control_model", None), nn.Module):
                if weights := getattr(control, "control_weights", None):  # of a control LoRA
                    carry_over(next(iter(weights.values())), net)
                yield net


def _patches_of(model: Any, options: dict[str, Any]) -> Hashable:
    """The code that other nodes have put into the model. One may spoil a graph that others fit."""
    patches = frozenset(
        (place, getattr(patch, "__code__", type(patch)))
        for place, found in options.get("patches", {}).items()
        for patch in (found if isinstance(found, list) else [found])
    )
    patcher = getattr(model, "current_patcher", None)
    wrappers = options.get("wrappers", {}).values()  # such as that of TorchCompileModel
    named = *wrappers, *(getattr(patcher, name, ()) for name in ("object_patches", "injections"))
    return patches, has_patches(options), *map(frozenset, named)
