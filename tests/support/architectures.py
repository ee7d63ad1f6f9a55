"""Real architectures at toy size. Each entry gives a model, and a function that runs it."""

import pytest
import torch

import tiny_diffusers as tiny
from fusing import DEVICE, prepared, randn
from idioms import IDIOMS, Blocks
from tiny_diffusers import WIDTHS

ARCHITECTURES = {
    "diffusers/UNet2DModel": tiny.unet,
    "diffusers/UNet2DModel, scale and shift": lambda: tiny.unet(
        resnet_time_scale_shift="scale_shift"
    ),
    "diffusers/UNet2DConditionModel": tiny.conditional_unet,
    "diffusers/AutoencoderKL": tiny.vae,
    "diffusers/UNetSpatioTemporalConditionModel": tiny.video_unet,
    "diffusers/TemporalDecoder": tiny.video_decoder,
    "diffusers/AutoencoderKLHunyuanVideo": tiny.hunyuan_vae,
}


def add(name, make, *inputs, label="", **keywords):
    """`make` takes the named class or function. A tuple among the inputs is a tensor's shape."""

    def build():
        module, _, attribute = name.rpartition(".")
        model = make(getattr(pytest.importorskip(module), attribute))
        given = [randn(*x) if isinstance(x, tuple) else x for x in inputs]
        named = {key: randn(*x) if isinstance(x, tuple) else x for key, x in keywords.items()}
        return prepared(model), lambda model: model(*given, **named)

    ARCHITECTURES[f"{name.partition('.')[0]}/{label or name.rpartition('.')[2]}"] = build


def add_class(name, options, *inputs, **keywords):
    add(name, lambda cls: cls(**options), *inputs, **keywords)


def add_timm(name, size=32, **options):
    add("timm.create_model", lambda create: create(name, **options), (2, 3, size, size), label=name)


def add_transformers(name, options, *inputs, **keywords):
    add(f"transformers.{name}", lambda cls: cls(cls.config_class(**options)), *inputs, **keywords)


IMAGE, CLIP, VOLUME = (2, 3, 16, 16), (1, 3, 5, 16, 16), (1, 1, 16, 16, 16)
CODER = {
    "down_block_types": ("DownEncoderBlock2D",) * 2,
    "up_block_types": ("UpDecoderBlock2D",) * 2,
    **WIDTHS,
}
TEXT = {"cross_attention_dim": 8, **WIDTHS}
FOUR_LEVELS = {**WIDTHS, "block_out_channels": (8, 8, 8, 16)}

add_class("diffusers.VQModel", CODER, IMAGE)
add_class(
    "diffusers.VQModel",
    {**CODER, "block_out_channels": (32, 32), "norm_type": "spatial"},
    IMAGE,
    label="MoVQ",
)
add_class("diffusers.AutoencoderKLFlux2", CODER, IMAGE)
add_class("diffusers.AutoencoderKLCogVideoX", {**FOUR_LEVELS, "latent_channels": 4}, CLIP)
add_class(
    "diffusers.AutoencoderKLMagvit",
    {**WIDTHS, "block_out_channels": (8, 8, 8, 8), "latent_channels": 4},
    CLIP,
)
add_class(
    "diffusers.UNet1DModel",
    {
        **{"in_channels": 4, "out_channels": 4, "block_out_channels": (8, 16), "act_fn": "mish"},
        **{"down_block_types": ("DownResnetBlock1D",) * 2, "up_block_types": ("UpResnetBlock1D",)},
        **{"mid_block_type": "MidResTemporalBlock1D", "out_block_type": "OutConv1DBlock"},
        **{"time_embedding_type": "positional", "use_timestep_embedding": True},
    },
    (2, 4, 16),
    10,
)
add_class(
    "diffusers.UNet3DConditionModel",
    {
        **TEXT,
        "down_block_types": ("CrossAttnDownBlock3D", "DownBlock3D"),
        "up_block_types": ("UpBlock3D", "CrossAttnUpBlock3D"),
        "attention_head_dim": 4,
    },
    (1, 4, 3, 8, 8),
    10,
    (1, 3, 8),
)
add_class(
    "diffusers.UNetMotionModel",
    {
        **TEXT,
        "down_block_types": ("CrossAttnDownBlockMotion", "DownBlockMotion"),
        "up_block_types": ("UpBlockMotion", "CrossAttnUpBlockMotion"),
        **{"num_attention_heads": 2, "motion_num_attention_heads": 2},
    },
    (1, 4, 3, 8, 8),
    10,
    (3, 3, 8),
)
add_class(
    "diffusers.ControlNetModel",
    {
        **TEXT,
        "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
        **{"attention_head_dim": 2, "conditioning_embedding_out_channels": (4, 8)},
    },
    (2, 4, 8, 8),
    10,
    (2, 3, 8),
    IMAGE,
)
add_class(
    "diffusers.Kandinsky3UNet",
    {
        **{"block_out_channels": (16, 32), "groups": 2, "layers_per_block": 2},
        **{"time_embedding_dim": 8, "attention_head_dim": 4},
        **{"cross_attention_dim": 8, "encoder_hid_dim": 8},
    },
    (2, 4, 8, 8),
    10,
    (2, 3, 8),
    torch.ones(2, 3, device=DEVICE),
)

add_timm("resnet50_gn", layers=(1, 1, 1, 1), channels=(32, 32, 32, 32))
add_timm("resnetv2_50x1_bit")
add_timm("regnety_040_sgn", 64)
add_timm("efficientnet_b0_gn", 64)
add_timm("poolformer_s12")
add_timm("mobilevitv2_050", 64)
for name in ("resnet18", "mobilenet_v2"):
    add(
        f"torchvision.models.{name}",
        lambda create: create(norm_layer=lambda width: torch.nn.GroupNorm(4, width)),
        (2, 3, 64, 64),
    )

SPEECH = {
    **{"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2},
    **{"intermediate_size": 16, "num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2},
    **{"conv_dim": (8, 8), "conv_stride": (4, 2), "conv_kernel": (8, 3)},
}
add_transformers("Wav2Vec2Model", SPEECH, (2, 256))
add_transformers("HubertModel", SPEECH, (2, 256))
add_transformers(
    "BitModel",
    {"embedding_size": 8, "hidden_sizes": [32, 32], "depths": [1, 2], "num_groups": 2},
    (2, 3, 32, 32),
)
add_transformers(
    "EncodecModel",
    {
        **{"norm_type": "time_group_norm", "use_causal_conv": False, "upsampling_ratios": [2, 2]},
        **{"num_filters": 4, "hidden_size": 8, "codebook_size": 4, "num_lstm_layers": 1},
        **{"sampling_rate": 4000, "target_bandwidths": [6.0]},
    },
    (2, 1, 32),
)
add_transformers(
    "JanusVQVAE",
    {"base_channels": 32, "channel_multiplier": [1, 1], "num_res_blocks": 1, "num_patches": 8}
    | {"num_embeddings": 8, "latent_channels": 8},
    IMAGE,
)

NETS = "monai.networks.nets"
add_class(f"{NETS}.SegResNet", {"blocks_down": (1, 2), "blocks_up": (1,)}, VOLUME)
add_class(
    f"{NETS}.DynUNet",
    {
        **{"spatial_dims": 3, "in_channels": 1, "out_channels": 2, "filters": (4, 8, 8)},
        **{"kernel_size": (3, 3, 3), "strides": (1, 2, 2), "upsample_kernel_size": (2, 2)},
    },
    VOLUME,
)
add_class(
    f"{NETS}.UNet",
    {"spatial_dims": 3, "in_channels": 1, "out_channels": 2}
    | {"channels": (4, 8, 8), "strides": (2, 2), "num_res_units": 2},
    VOLUME,
)
add_class(f"{NETS}.BasicUNet", {"spatial_dims": 2, "features": (4,) * 6}, (2, 1, 32, 32))
LATENT = {"spatial_dims": 2, "channels": (8, 8), "num_res_blocks": 1, "norm_num_groups": 2}
add_class(f"{NETS}.AutoencoderKL", {**LATENT, "attention_levels": (False, True)}, (2, 1, 8, 8))
add_class(
    f"{NETS}.DiffusionModelUNet",
    {**LATENT, "in_channels": 1, "out_channels": 1, "attention_levels": (False, True)},
    (2, 1, 8, 8),
    torch.tensor([3, 700], device=DEVICE),
)

for name, (block, rank) in IDIOMS.items():
    add(
        "idioms.Blocks",
        lambda _, block=block, rank=rank: Blocks(block, rank),
        (2, 8, *[6] * rank),
        label=name,
    )


def video_vae(name, **options):
    def build():
        torch.manual_seed(0)
        return prepared(
            getattr(pytest.importorskip("diffusers"), f"AutoencoderKL{name}")(**options)
        )

    return build


WAN = {"base_dim": 8, "z_dim": 4, "dim_mult": [1, 2, 2], "num_res_blocks": 1}
WAN |= {"temperal_downsample": [True, True]}
VIDEO_VAES = {
    "Wan": video_vae("Wan", **WAN, scale_factor_spatial=4),
    "QwenImage": video_vae("QwenImage", **WAN),
    "HunyuanVideo15": video_vae(
        "HunyuanVideo15",
        **{"latent_channels": 4, "block_out_channels": (8, 16, 16), "layers_per_block": 1},
        spatial_compression_ratio=4,
    ),
    "LTXVideo": video_vae(
        "LTXVideo",
        **{"latent_channels": 8, "block_out_channels": (8, 8, 8, 8), "patch_size": 1},
        **{"decoder_block_out_channels": (8, 8, 8, 8), "layers_per_block": (1,) * 5},
        **{"decoder_layers_per_block": (1,) * 5},
        spatio_temporal_scaling=(True, True, False, False),
        decoder_spatio_temporal_scaling=(True, True, False, False),
    ),
}
