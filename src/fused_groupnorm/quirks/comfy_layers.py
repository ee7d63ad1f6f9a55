"""ComfyUI's layers, which ask it for their weight and bias in each call, and then hand them back.

In between, ComfyUI may upload, cast and patch them. Afterwards it may put other weights in their
memory. Where a weight rests, in which dtype and with which LoRA is therefore none of a graph's
business: it has one node for the question, and asks ComfyUI when it runs.
"""

import inspect
import sys
from types import CodeType
from typing import Any

import torch
from torch import nn

from .. import compat
from .comfy_residents import Fetched, Residents

_FILE = "comfy.ops"
# The two functions are what ComfyUI offers to the authors of layers.
_FETCH, _HAND_BACK, _BOTH = "cast_bias_weight", "uncast_bias_weight", "CastBiasWeightContext"
_ALWAYS_FETCHES = "comfy_cast_weights"
_CHECK_FOR_CANCELLING = "run_every_op"


class Fetch:
    """One layer's question."""

    def __init__(self, function: Any, options: dict[str, Any], results: int) -> None:
        self.options = options  # with ``dtype``, ``bias_dtype`` and ``device``
        self.results = results  # how many the caller expects. The third is for handing back
        self._function, self._ops = function, function.__globals__
        self._residents = Residents(self._ops, options)

    def __call__(self, layer: Any) -> Fetched:
        options = self.options
        if not (layer.weight_function or layer.bias_function):
            own: Any = compat.own_parameters(layer)
            weight = own["weight"]
            if weight.device != options["device"]:
                if resident := self._residents.pinned(vars(layer)):
                    return resident
            elif weight.dtype == options["dtype"] and (
                (bias := own.get("bias")) is None
                or (bias.device == options["device"] and bias.dtype == options["bias_dtype"])
            ):
                return weight, bias, None, None
        answer = self._function(layer, **options)
        return answer[0], answer[1], lambda: self._ops[_HAND_BACK](layer, *answer), None

    def raise_if_cancelled(self) -> None:
        if check := self._ops.get(_CHECK_FOR_CANCELLING):
            check()


def is_fetch(function: Any) -> bool:
    is_named = getattr(getattr(function, "__code__", None), "co_name", "") == _FETCH
    return is_named and function.__globals__.get("__name__") == _FILE


def fetch_for(function: Any, args: Any, kwargs: Any) -> Fetch | None:
    """What a call of the function asks, whose input is an example. None if that is unusual."""
    try:
        (_, layer), *rest = inspect.signature(function).bind(*args, **kwargs).arguments.items()
    except TypeError:
        return None
    options = {name: value for name, value in rest if value is not None}
    if (input := options.pop("input", None)) is not None:
        options = {"dtype": input.dtype, "device": input.device} | options
        options.setdefault("bias_dtype", options["dtype"])
    is_plain = not (options.get("want_requant") or compat.tensors_in(list(options.values())))
    if not (is_plain and fetches_weights(layer) and {"dtype", "device"} <= options.keys()):
        return None
    options.setdefault("bias_dtype", None)
    results = 3 if options.get("offloadable") else 2
    return Fetch(function, options | {"offloadable": True}, results)


def fetches_weights(module: nn.Module) -> bool:
    """Whether it is such a layer, with weights that are not quantised."""
    if not hasattr(type(module), _ALWAYS_FETCHES) or torch.is_grad_enabled():
        return False
    own = compat.own_parameters(module)
    weight, bias = own.get("weight"), own.get("bias")
    return type(weight) is nn.Parameter and (bias is None or type(bias) is nn.Parameter)


def evictable_bytes(device: torch.device) -> int:
    """Dynamic VRAM keeps the GPU full of weights, and evicts them when PyTorch allocates."""
    if not getattr(sys.modules.get("comfy.memory_management"), "aimdo_enabled", False):
        return 0
    count = getattr(sys.modules.get("comfy_aimdo.model_vbar"), "vbars_analyze", None)
    return int(count(device.index)) if count else 0


def assumed_attribute(module: nn.Module, name: str) -> bool | None:
    """Has every layer fetch in a graph. Which of them need to changes whenever a model loads."""
    return True if name == _ALWAYS_FETCHES and fetches_weights(module) else None


def calls_fused_norm(code: CodeType, scope: dict[str, Any]) -> bool:
    """Whether ComfyUI's code names a GroupNorm kernel of its own, as FLUX.2's VAE does.

    It runs those in place and in strips of rows, to save memory that a graph would need again.
    """
    is_comfyuis = str(scope.get("__name__")).startswith("comfy.")
    imported = (name for name in code.co_names if name not in scope)  # from a library of kernels
    return is_comfyuis and any(name.startswith("group_norm_") for name in imported)


def only_hands_back(code: CodeType, scope: dict[str, Any]) -> bool:
    """Whether a function's ``with`` is the one around a layer's op, which handles no error."""
    return _BOTH in code.co_names and scope.get("__name__") == _FILE
