"""ComfyUI's models for model_bench.py, stock and behind our nodes."""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fused_groupnorm.comfyui import FusedGroupNormModel, FusedGroupNormVAE
from fused_groupnorm.profiling.sides import Side

import comfy_models


class Slot(nn.Module):
    """Holds a MODEL or a VAE. ComfyUI alone manages the module inside it."""

    def __init__(self, held: Any, node: Any) -> None:
        super().__init__()
        self.held, self._node = held, node

    def apply_node(self) -> None:
        (self.held,) = self._node.fuse(self.held)


NODE = Side("node", Slot.apply_node)


class ComfyWorkload(NamedTuple):
    make: Callable[[Any], Any]
    node: type
    run: Callable[[Any, Tensor], Tensor]
    latent: tuple[int, ...]

    def build(self, device: torch.device) -> tuple[nn.Module, Callable[..., Tensor]]:
        torch.manual_seed(0)
        comfy = comfy_models.start()
        held, latent = self.make(comfy), torch.randn(self.latent)
        comfy.model_management.load_models_gpu([getattr(held, "patcher", held)])
        step = torch.inference_mode(lambda slot: self.run(slot.held, latent))
        return Slot(held, self.node()), step


def _decode_on_gpu(vae: Any, latent: Tensor) -> Tensor:
    return vae.first_stage_model.decode(latent.to(vae.device, vae.vae_dtype))


def _decode_to_host(vae: Any, latent: Tensor) -> Tensor:
    """All that the node VAE Decode does."""
    return vae.decode(latent)


def _sample(model: Any, noise: Tensor) -> Tensor:
    """Five steps with guidance."""
    texts = torch.randn(2, 1, 77, 768, generator=torch.Generator().manual_seed(0))
    prompts = [[[text, {}]] for text in texts]
    return importlib.import_module("comfy.sample").sample(
        model, noise, 5, 2.0, "euler", "normal", *prompts, 0 * noise, disable_pbar=True, seed=0
    )


_SD_VAE = comfy_models.sd_vae, FusedGroupNormVAE
COMFY_WORKLOADS = {
    "comfy-sd-vae": ComfyWorkload(*_SD_VAE, _decode_on_gpu, (1, 4, 128, 128)),
    "comfy-sd-vae-to-host": ComfyWorkload(*_SD_VAE, _decode_to_host, (1, 4, 128, 128)),
    "comfy-wan-vae": ComfyWorkload(
        comfy_models.wan_vae, FusedGroupNormVAE, _decode_on_gpu, (1, 16, 3, 60, 104)
    ),
    "comfy-sd15": ComfyWorkload(
        lambda comfy: comfy_models.sd15(comfy, torch.float16),
        FusedGroupNormModel,
        _sample,
        (1, 4, 64, 64),
    ),
}
