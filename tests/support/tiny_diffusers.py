"""Small diffusers models. Each function returns one, and a function that runs it or a copy."""

from importlib import import_module

import pytest
import torch

from fusing import DEVICE, prepared, randn

diffusers = pytest.importorskip("diffusers")
ResnetBlock2D = import_module("diffusers.models.resnet").ResnetBlock2D
Decoder = import_module("diffusers.models.autoencoders.vae").Decoder

WIDTHS = {"block_out_channels": (8, 16), "norm_num_groups": 4, "layers_per_block": 1}


def resnet(in_channels=8, batch=2, **options):
    options = {"out_channels": 16, "temb_channels": 6, "groups": 4, **options}
    block = ResnetBlock2D(in_channels=in_channels, **options)
    input = randn(batch, in_channels, 6, 4)
    embedding = randn(batch, 6) if options["temb_channels"] else None
    return prepared(block), lambda model: model(input, embedding)


def unet(**options):
    model = diffusers.UNet2DModel(
        sample_size=8,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        **WIDTHS,
        **options,
    )
    input, steps = randn(2, 3, 8, 8), torch.tensor([3, 700], device=DEVICE)
    return prepared(model), lambda model: model(input, steps).sample


def conditional_unet(**options):
    model = diffusers.UNet2DConditionModel(
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=8,
        attention_head_dim=2,
        **WIDTHS,
        **options,
    )
    input, steps, text = randn(2, 4, 8, 8), torch.tensor([3, 700], device=DEVICE), randn(2, 3, 8)
    return prepared(model), lambda model: model(input, steps, text).sample


def vae(batch=2, layers=1):
    model = diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        **{**WIDTHS, "layers_per_block": layers},
    )
    input = randn(batch, 3, 12, 12)
    return prepared(model), lambda model: model(input).sample


def video_unet():
    model = diffusers.UNetSpatioTemporalConditionModel(
        down_block_types=("CrossAttnDownBlockSpatioTemporal",),
        up_block_types=("UpBlockSpatioTemporal",),
        block_out_channels=(64,),
        layers_per_block=1,
        num_attention_heads=(2,),
        cross_attention_dim=8,
        addition_time_embed_dim=4,
        projection_class_embeddings_input_dim=12,
    )
    input, image, times = randn(2, 3, 8, 4, 4), randn(2, 1, 8), randn(2, 3)
    return prepared(model), lambda model: model(input, 5, image, times).sample


def video_decoder():
    module = import_module("diffusers.models.autoencoders.autoencoder_kl_temporal_decoder")
    model = module.TemporalDecoder(block_out_channels=(64,), layers_per_block=2)
    input, indicator = randn(6, 4, 4, 4), torch.zeros(2, 3, device=DEVICE)
    return prepared(model), lambda model: model(input, indicator, num_frames=3)


def hunyuan_vae():
    model = diffusers.AutoencoderKLHunyuanVideo(
        latent_channels=4, **{**WIDTHS, "block_out_channels": (8, 8, 8, 16)}
    )
    input = randn(1, 3, 5, 16, 16)
    return prepared(model), lambda model: model(input).sample
