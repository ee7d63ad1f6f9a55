"""The models that model_bench.py times, at their real sizes and with random weights."""

import contextlib
import functools
import importlib
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Workload(NamedTuple):
    make: Callable[[], nn.Module]
    inputs: tuple[Any, ...]  # as `_made` takes them
    method: str = "__call__"
    trains: bool = False
    has_float32_weights: bool = False  # under bfloat16 autocast. Otherwise they are bfloat16
    breaks_graph: bool = False  # under plain torch.compile
    keywords: dict[str, Any] | None = None

    def build(self, device: torch.device) -> tuple[nn.Module, Callable[..., Tensor]]:
        """The model, and a function that does one step with it."""
        torch.manual_seed(0)
        dtype = torch.float32 if self.has_float32_weights else torch.bfloat16
        with device:
            # diffusers' own `to` warns of layers to keep in float32, which these do not have.
            model = nn.Module.to(self.make(), device, dtype).train(self.trains)
            inputs = [_made(x, dtype) for x in self.inputs], _made(self.keywords or {}, dtype)

        def step(model: nn.Module, in_float32: bool = False) -> Tensor:
            given, options = _widened(inputs) if in_float32 else inputs
            is_mixed = self.has_float32_weights and not in_float32
            cast = torch.autocast(device.type, torch.bfloat16) if is_mixed else None
            with torch.set_grad_enabled(self.trains), cast or contextlib.nullcontext():
                output = getattr(model, self.method)(*given, **options)
            output = output if isinstance(output, Tensor) else output[0]
            output = getattr(output, "parameters", output)  # of an encoder's distribution
            if self.trains:
                output.float().square().mean().backward()
            return output

        return model, step


def _made(value: Any, dtype: torch.dtype) -> Any:
    """A tuple stands for a random tensor of that shape, and a list for a tensor of its values."""
    if isinstance(value, dict):
        return {name: _made(part, dtype) for name, part in value.items()}
    if isinstance(value, tuple):
        return torch.randn(value, dtype=dtype)
    return torch.tensor(value) if isinstance(value, list) else value


def _widened(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _widened(part) for name, part in value.items()}
    if isinstance(value, tuple | list):
        return [_widened(part) for part in value]
    return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value


class FluxResidual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.first, self.second = SwishConv(inputs, outputs), SwishConv(outputs, outputs)
        self.shortcut = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        h = self.second(self.first(x))
        return self.shortcut(x) + h


class SwishConv(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.norm, self.conv = nn.GroupNorm(32, inputs, 1e-6), nn.Conv2d(inputs, outputs, 3, 1, 1)

    def forward(self, x: Tensor) -> Tensor:
        h = self.norm(x)
        return self.conv(h * torch.sigmoid(h))


class FluxAttention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.out = nn.GroupNorm(32, width, 1e-6), nn.Conv2d(width, width, 1)
        self.projections = nn.ModuleList(nn.Conv2d(width, width, 1) for _ in "qkv")

    def forward(self, x: Tensor) -> Tensor:
        h = self.norm(x)
        heads = [project(h).flatten(2).mT[:, None].contiguous() for project in self.projections]
        return x + self.out(F.scaled_dot_product_attention(*heads).mT.reshape(x.shape))


class Chain(nn.ModuleList):
    """``Module.compile`` would trace the layers of a ``Sequential`` one by one."""

    def forward(self, x: Tensor) -> Tensor:
        for layer in self:
            x = layer(x)
        return x


def flux_decoder() -> nn.Module:
    """The ops of FLUX's own autoencoder, which is written in plain modules."""
    layers = [nn.Conv2d(16, 512, 3, 1, 1), FluxResidual(512, 512), FluxAttention(512)]
    layers.append(FluxResidual(512, 512))
    for before, width in itertools.pairwise((512, 512, 512, 256, 128)):
        layers += [FluxResidual(inputs, width) for inputs in (before, width, width)]
        if width > 128:
            layers += [nn.Upsample(scale_factor=2), nn.Conv2d(width, width, 3, 1, 1)]
    return Chain([*layers, SwishConv(128, 3)])


def maker(name: str, *arguments: Any, part: str = "", **options: Any) -> Callable[[], nn.Module]:
    def make() -> nn.Module:
        module, _, attribute = name.rpartition(".")
        model = getattr(importlib.import_module(module), attribute)(*arguments, **options)
        return model.get_submodule(part)

    make.class_name = name
    return make


_SD_VAE = maker(
    "diffusers.AutoencoderKL",
    block_out_channels=(128, 256, 512, 512),
    down_block_types=("DownEncoderBlock2D",) * 4,
    up_block_types=("UpDecoderBlock2D",) * 4,
    layers_per_block=2,
)
_SD15 = maker("diffusers.UNet2DConditionModel", cross_attention_dim=768)
_SD15_INPUTS = (8, 4, 64, 64), [500] * 8, (8, 77, 768)
sdxl_unet = functools.partial(
    lambda **options: maker("diffusers.UNet2DConditionModel", **options)(),
    block_out_channels=(320, 640, 1280),
    down_block_types=("DownBlock2D", *["CrossAttnDownBlock2D"] * 2),
    up_block_types=(*["CrossAttnUpBlock2D"] * 2, "UpBlock2D"),
    transformer_layers_per_block=(1, 2, 10),
    attention_head_dim=(5, 10, 20),
    cross_attention_dim=2048,
    use_linear_projection=True,
    addition_embed_type="text_time",
    addition_time_embed_dim=256,
    projection_class_embeddings_input_dim=2816,
)
_DDPM = maker(
    "diffusers.UNet2DModel",
    block_out_channels=(128, 128, 256, 256, 512, 512),
    down_block_types=(*["DownBlock2D"] * 4, "AttnDownBlock2D", "DownBlock2D"),
    up_block_types=("UpBlock2D", "AttnUpBlock2D", *["UpBlock2D"] * 4),
)
_SEGRESNET = maker("monai.networks.nets.SegResNet", init_filters=32, in_channels=4, out_channels=3)
_NNUNET = maker("monai.networks.nets.DynUNet", 3, 1, 3, [3] * 6, [1, *[2] * 5], [2] * 5)
_MONAI_UNET = maker(
    "monai.networks.nets.UNet", 3, 1, 3, (32, 64, 128, 256), (2, 2, 2), num_res_units=2
)

mixed_training = functools.partial(Workload, trains=True, has_float32_weights=True)


def _decoder(family: str, latent: tuple[int, ...], **options: bool) -> Workload:
    return Workload(maker(f"diffusers.AutoencoderKL{family}", part="decoder"), (latent,), **options)


def _whole(family: str, latent: tuple[int, ...]) -> Workload:
    return Workload(maker(f"diffusers.Autoencoder{family}"), (latent,), "decode")


def _chunked(family: str, latent: tuple[int, ...]) -> Workload:
    vae = maker(f"diffusers.AutoencoderKL{family}")
    return Workload(vae, (latent,), "decode", breaks_graph=True)


WORKLOADS = {
    "sd-vae": Workload(_SD_VAE, ((1, 4, 128, 128),), "decode"),
    "flux-native": Workload(flux_decoder, ((1, 16, 128, 128),)),
    "hunyuan-vae": _decoder("HunyuanVideo", (1, 16, 5, 32, 32)),
    "cogvideox-vae": _decoder("CogVideoX", (1, 16, 3, 60, 90)),
    "wan-vae": _chunked("Wan", (1, 16, 3, 60, 104)),
    "qwen-image-vae": _chunked("QwenImage", (1, 16, 1, 128, 128)),
    "hunyuan15-vae": _decoder("HunyuanVideo15", (1, 32, 5, 16, 16), breaks_graph=True),
    "ltx-vae": _decoder("LTXVideo", (1, 128, 7, 16, 24)),
    "ltx2-vae": _whole("KLLTX2Video", (1, 128, 5, 16, 24)),
    "mochi-vae": _whole("KLMochi", (1, 12, 3, 30, 52)),
    "cosmos-vae": _whole("KLCosmos", (1, 16, 3, 44, 80)),
    "dc-ae": _whole("DC", (1, 32, 32, 32)),
    "sd15-b8": Workload(_SD15, _SD15_INPUTS),
    "sdxl-b2": Workload(
        sdxl_unet,
        ((2, 4, 128, 128), [500] * 2, (2, 77, 2048)),
        keywords={"added_cond_kwargs": {"text_embeds": (2, 1280), "time_ids": (2, 6)}},
    ),
    "sd15-b8-train": Workload(_SD15, _SD15_INPUTS, trains=True),
    "ddpm-256-train": mixed_training(_DDPM, ((8, 3, 256, 256), [500] * 8)),
    "segresnet-train": mixed_training(_SEGRESNET, ((1, 4, 160, 160, 128),)),
    "nnunet-train": mixed_training(_NNUNET, ((2, 1, 128, 128, 128),)),
    "monai-unet-train": mixed_training(_MONAI_UNET, ((4, 1, 128, 128, 128),)),
    "resnet50gn-train": mixed_training(
        maker("timm.create_model", "resnet50_gn"), ((128, 3, 224, 224),)
    ),
}
