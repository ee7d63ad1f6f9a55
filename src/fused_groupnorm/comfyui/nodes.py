"""The two nodes, as ComfyUI reads them."""

from typing import Any

from .calls import has_norms
from .models import fused_model
from .vaes import fused_vae

_CATEGORY = "model/patch"


class FusedGroupNormModel:
    CATEGORY = _CATEGORY
    DESCRIPTION = "Speeds up a UNet and its ControlNets. The first step takes some seconds longer."
    FUNCTION = "fuse"
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"model": ("MODEL",)}}

    def fuse(self, model: Any) -> tuple[Any]:
        is_wanted = has_norms(model.get_model_object("diffusion_model"))
        return (fused_model(model) if is_wanted else model,)


class FusedGroupNormVAE:
    CATEGORY = _CATEGORY
    DESCRIPTION = "Speeds up encoding and decoding. The first call takes some seconds longer."
    FUNCTION = "fuse"
    RETURN_TYPES = ("VAE",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"vae": ("VAE",)}}

    def fuse(self, vae: Any) -> tuple[Any]:
        vae.throw_exception_if_invalid()
        return (fused_vae(vae) if has_norms(vae.patcher.model) else vae,)
