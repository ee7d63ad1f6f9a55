"""The two nodes for ComfyUI.

All clones of a ComfyUI model share one module. So a node's result has it compiled only for the
length of each call, and changes none of its classes or weights.
"""

import contextlib
import copy
import functools
import importlib
import logging
from collections.abc import Callable
from typing import Any

from torch import nn

from .fusing.traced.attach import attached
from .quirks import norm_modules

__all__ = ["NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS"]

_WRAPPER = "apply_model", "fused_groupnorm"  # its kind in ComfyUI, and our key
_log = logging.getLogger("fused_groupnorm")


class FusedGroupNormModel:
    CATEGORY = "model_patches"
    DESCRIPTION = "Speeds up a UNet. The first step takes some seconds longer."
    FUNCTION = "fuse"
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"model": ("MODEL",)}}

    def fuse(self, model: Any) -> tuple[Any]:
        clone = model.clone()
        if _has_norms(model.get_model_object("diffusion_model")):
            clone.remove_wrappers_with_key(*_WRAPPER)
            clone.add_wrapper_with_key(*_WRAPPER, _apply_model)
        return (clone,)


class FusedGroupNormVAE:
    CATEGORY = "model_patches"
    DESCRIPTION = "Speeds up encoding and decoding. The first call takes some seconds longer."
    FUNCTION = "fuse"
    RETURN_TYPES = ("VAE",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"vae": ("VAE",)}}

    def fuse(self, vae: Any) -> tuple[Any]:
        vae.throw_exception_if_invalid()
        clone, shared = copy.copy(vae), vae.patcher.model
        if _has_norms(shared):
            twin = clone.first_stage_model = copy.copy(shared)  # with the same children
            for name in ("encode", "decode"):
                setattr(twin, name, functools.partial(_call_fused, shared, name))
        return (clone,)


def _apply_model(executor: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    model = executor.class_obj  # type: ignore[attr-defined]
    with _fused(model.diffusion_model, model):
        return executor(*args, **kwargs)


def _call_fused(vae: nn.Module, method: str, /, *args: Any, **kwargs: Any) -> Any:
    with _fused(vae, vae):
        return getattr(vae, method)(*args, **kwargs)


def _fused(module: nn.Module, loaded: nn.Module) -> contextlib.AbstractContextManager[object]:
    """Returns a context that fuses the module, unless several streams fetch offloaded weights."""
    # A graph would lose the order between those streams.
    streams = getattr(importlib.import_module("comfy.model_management"), "NUM_STREAMS", 0)
    if streams > 1 and getattr(loaded, "model_lowvram", False):
        return contextlib.nullcontext()
    return attached(module)


def _has_norms(module: nn.Module) -> bool:
    found = bool(norm_modules(module.modules()))
    if not found:
        _log.warning("Fused GroupNorm: %s has no norm to fuse.", type(module).__name__)
    return found


NODE_CLASS_MAPPINGS = {cls.__name__: cls for cls in (FusedGroupNormModel, FusedGroupNormVAE)}
NODE_DISPLAY_NAME_MAPPINGS = {
    "FusedGroupNormModel": "Fused GroupNorm (Model)",
    "FusedGroupNormVAE": "Fused GroupNorm (VAE)",
}
