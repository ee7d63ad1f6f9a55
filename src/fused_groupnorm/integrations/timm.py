"""Adapters for timm's GroupNorm layers, which are recognised by name, without importing timm."""

import sys
from typing import Any

from torch import Tensor, nn

from ..quirks.source import fingerprint
from .adapter import Adapter, one_of
from .guards import trust
from .norm import normalize, refuse_if_sharded, replaces_stock
from .steps import autocast_dtype, does_nothing, fusable_activation

# The classes that timm builds for act_layer="gelu" and "gelu_tanh".
_ACTIVATIONS = {"GELU": ("gelu", "90ee6370f5c2"), "GELUTanh": ("gelu_tanh", "7d30454a18f9")}


def _normalize(layer: Any, x: Tensor, activation: str | None = None) -> Tensor:
    # timm's "fast norm" mode stays in half precision under autocast.
    dtype = autocast_dtype(x) if layer._fast_norm else None
    return normalize(layer, x, activation=activation, out_dtype=dtype)


def _norm(stock: Any, layer: Any, x: Tensor) -> Any:
    return _normalize(layer, x) if _replaces_stock(layer, x) else stock(layer, x)


def _norm_act(stock: Any, layer: Any, x: Tensor) -> Any:
    if not _replaces_stock(layer, x):
        return stock(layer, x)
    activation = fusable_activation(layer.act)
    if activation is not None and does_nothing(layer.drop):
        return _normalize(layer, x, activation)
    return layer.act(layer.drop(_normalize(layer, x)))


def _replaces_stock(layer: Any, x: Tensor) -> bool:
    """``replaces_stock``, but False if timm's fast mode is on and its function was replaced."""
    if layer._fast_norm:
        function = sys.modules[type(layer).__module__].fast_group_norm
        if getattr(function, "__globals__", {}).get("__name__") != "timm.layers.fast_norm":
            refuse_if_sharded(layer)
            return False
    return replaces_stock(layer, x)


def _norm_act_pairs(layer: Any) -> Any:
    return [(layer, layer.act if does_nothing(layer.drop) else layer.drop)]


_NORM = Adapter(_norm, one_of("be13105d608a"), lambda layer: [(layer, None)])
_NORM_ACT = Adapter(_norm_act, one_of("2b065681c8c3"), _norm_act_pairs)
_ADAPTERS = {
    "GroupNorm": _NORM,
    "GroupNorm1": _NORM,
    "GroupNormAct": _NORM_ACT,
    "GroupNorm1Act": _NORM_ACT,
}


def adapter_for(cls: type) -> Adapter | None:
    adapter = _ADAPTERS.get(cls.__name__)
    if adapter is _NORM_ACT:
        for name, (activation, known) in _ACTIVATIONS.items():
            layer = getattr(sys.modules.get("timm.layers.activations"), name, None)
            if layer is not None and fingerprint(layer.forward) == known:
                trust(layer, activation, [(nn.functional, "gelu")])
    return adapter
