"""The rest of diffusers' autoencoders and UNets, and MONAI's common networks, for model_bench.py.

A class has its default configuration where that is a published checkpoint's.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from workloads import WORKLOADS, Workload, maker, mixed_training

LEFT_OUT = {
    "RFD4ProteinaAutoencoder": "a transformer over a protein's residues, with no convolution",
    "LTX2VideoDiffusionDecoderModel": "a diffusion transformer",
    "MotionAdapter": "only holds weights, which UNetMotionModel runs",
    **dict.fromkeys(
        ("AceStepAudioTokenizer", "AceStepAudioTokenDetokenizer"), "a transformer over latents"
    ),
    **dict.fromkeys(
        ("LTX2Vocoder", "LTX2VocoderWithBWE", "MMAudioVocoder", "MiniMaxMusic3Vocoder"),
        "a vocoder, not an autoencoder",
    ),
}

_WIDTHS = 128, 256, 512, 512
_DOWN, _UP = ("DownEncoderBlock2D",) * 4, ("UpDecoderBlock2D",) * 4
_SD = {"block_out_channels": _WIDTHS, "down_block_types": _DOWN, "layers_per_block": 2}
_PATCH = 2, 1, 96, 96, 96


def _diffusers(name: str, *inputs: Any, method: str = "__call__", **config: Any) -> Workload:
    return Workload(maker(f"diffusers.models.{name}", **config), inputs, method)


def _decode(name: str, *inputs: Any, **config: Any) -> Workload:
    return _diffusers(name, *inputs, method="decode", **config)


def _encode(name: str, pixels: tuple[int, ...]) -> Workload:
    return Workload(WORKLOADS[name].make, (pixels,), "encode")


def _monai(name: str, *arguments: Any, **options: Any) -> Any:
    return maker(f"monai.networks.nets.{name}", *arguments, **options)


def _given(workload: Workload, **keywords: Any) -> Workload:
    return workload._replace(keywords=keywords)


def _adjusted(workload: Workload, adjust: Callable[[nn.Module], None]) -> Workload:
    @functools.wraps(workload.make)
    def make() -> Any:
        model = workload.make()
        adjust(model)
        return model

    return workload._replace(make=make)


def _damp(model: nn.Module, last_layer: str) -> None:
    """Weakens the residual branches. Random ones would amplify stock's own rounding to over 50%."""
    for name, parameter in model.named_parameters():
        if last_layer in name:
            parameter.detach().mul_(0.1)


def _replace_zeros(model: nn.Module) -> None:
    """Gives random weights to the layers that start at zero, which would hide any difference."""
    for module in model.modules():
        if isinstance(module, nn.Conv3d) and not (module.weight.is_meta or module.weight.any()):
            module.reset_parameters()


def _inference(make: Any, *inputs: Any, method: str = "__call__") -> Workload:
    return Workload(make, inputs, method, has_float32_weights=True)


_IMAGE_AUTOENCODERS = {
    "asymmetric-vae": _given(
        _decode(
            "AsymmetricAutoencoderKL",
            (2, 4, 64, 64),
            down_block_types=_DOWN,
            down_block_out_channels=_WIDTHS,
            layers_per_down_block=2,
            up_block_types=_UP,
            up_block_out_channels=(192, 384, 768, 768),
            layers_per_up_block=3,
        ),
        image=(2, 3, 512, 512),
        mask=(2, 1, 512, 512),
    ),
    "consistency-decoder": _decode("ConsistencyDecoderVAE", (1, 4, 32, 32)),
    "flux2-vae": _decode("AutoencoderKLFlux2", (1, 32, 128, 128)),
    "hunyuan-image-vae": _decode(
        "AutoencoderKLHunyuanImage",
        (1, 64, 32, 32),
        in_channels=3,
        out_channels=3,
        latent_channels=64,
        block_out_channels=(*_WIDTHS, 1024, 1024),
        layers_per_block=2,
        spatial_compression_ratio=32,
        sample_size=384,
    ),
    "hunyuan-refiner-vae": _decode("AutoencoderKLHunyuanImageRefiner", (1, 32, 1, 48, 48)),
    "kvae": _decode("AutoencoderKLKVAE", (1, 16, 96, 96)),
    "qwen-image21-vae": _decode("AutoencoderKLQwenImage21", (1, 64, 1, 64, 64)),
    "taesd": _decode("AutoencoderTiny", (4, 4, 128, 128)),
    "movq": _decode(  # Kandinsky 2's, but for its attention outside the middle block
        "VQModel",
        (1, 4, 96, 96),
        **_SD | {"block_out_channels": (128, 256, 256, 512)},
        up_block_types=_UP,
        latent_channels=4,
        num_vq_embeddings=16384,
        norm_type="spatial",
    ),
    "rae": _decode(
        "AutoencoderRAE",
        (32, 768, 16, 16),
        decoder_hidden_size=1152,
        decoder_num_hidden_layers=28,
        decoder_intermediate_size=4096,
    ),
    "minimax-h3-image-vae": _decode("AutoencoderKLMiniMaxH3Image", (16, 24, 16, 16)),
    # The decoders of these three are large transformers. Their convolutions are in the encoders.
    "minimax-h3-encoder": _diffusers(
        "AutoencoderKLMiniMaxH3", (1, 3, 17, 256, 256), part="encoder"
    ),
    "p-h3-encoder": _diffusers("AutoencoderKLPH3Image", (1, 3, 1, 1024, 1024), part="encoder"),
    "p-oss-encoder": _diffusers("AutoencoderKLPImageOSS", (1, 3, 1, 1024, 1024), part="encoder"),
}
_VIDEO_AUTOENCODERS = {
    # One tile: it decodes in no other way.
    "allegro-vae": _diffusers("AutoencoderKLAllegro", (1, 4, 6, 40, 40), part="decoder"),
    "kandinsky6-sr-vae": _decode("Kandinsky6SRVAE", (1, 64, 3, 16, 16)),
    "kvae-video": _decode("AutoencoderKLKVAEVideo", (1, 16, 3, 32, 32)),
    "magvit-vae": _decode("AutoencoderKLMagvit", (1, 16, 3, 48, 48)),
    "svd-vae": _decode("AutoencoderKLTemporalDecoder", (4, 4, 72, 128), 4, **_SD),
    "vidtok": _decode("AutoencoderVidTok", (1, 4, 5, 32, 32)),
}
_AUDIO_AUTOENCODERS = {
    "cosmos3-audio": _decode("Cosmos3AVAEAudioTokenizer", (1, 64, 250)),
    "kvae-audio": _decode("AutoencoderKLKVAEAudio", (1, 64, 500)),
    "longcat-audio": _decode("LongCatAudioDiTVae", (1, 64, 352), strides=[2, 4, 4, 8, 8]),
    "ltx2-audio": _decode("AutoencoderKLLTX2Audio", (8, 8, 256, 16)),
    "minimax-h3-audio": _inference(
        maker("diffusers.models.AutoencoderKLMiniMaxH3Audio"), (2, 32, 400), method="decode"
    ),
    "mmaudio-vae": _decode("MMAudioVAE", (8, 40, 345)),
    "oobleck": _decode("AutoencoderOobleck", (1, 64, 1024)),
    "same": _decode("AutoencoderSAME", (1, 256, 1024)),
}
_ENCODERS = {
    "sd-vae-encode": _encode("sd-vae", (1, 3, 1024, 1024)),
    "wan-vae-encode": _encode("wan-vae", (1, 3, 9, 480, 832)),
    "mochi-vae-encode": _encode("mochi-vae", (1, 3, 13, 240, 416)),
    "dc-ae-encode": _encode("dc-ae", (1, 3, 1024, 1024)),
    "cogvideox-vae-encode": _diffusers(
        "AutoencoderKLCogVideoX", (1, 3, 9, 480, 720), method="encode"
    ),
    "hunyuan-vae-encode": _diffusers(
        "AutoencoderKLHunyuanVideo", (1, 3, 13, 256, 256), method="encode"
    ),
}
_UNETS = {
    "animatediff": _diffusers(
        "UNetMotionModel", (1, 4, 16, 64, 64), [500], (16, 77, 768), cross_attention_dim=768
    ),
    "audioldm2": _given(
        _diffusers(
            "AudioLDM2UNet2DConditionModel",
            *((2, 8, 256, 16), [500] * 2, (2, 8, 768)),
            in_channels=8,
            out_channels=8,
            block_out_channels=(128, 256, 384, 640),
            down_block_types=("DownBlock2D", *["CrossAttnDownBlock2D"] * 3),
            up_block_types=(*["CrossAttnUpBlock2D"] * 3, "UpBlock2D"),
            cross_attention_dim=[[None, 768, 1024]] * 4,
        ),
        encoder_hidden_states_1=(2, 32, 1024),
    ),
    "controlnet-xs": _diffusers(
        "UNetControlNetXSModel", (2, 4, 64, 64), [500] * 2, (2, 77, 1024), (2, 3, 512, 512)
    ),
    "dance-diffusion": _diffusers(
        "UNet1DModel",
        *((1, 2, 65536), [500]),
        extra_in_channels=16,
        time_embedding_dim=16,
        block_out_channels=(128, 128, 256, 256, *[512] * 10),
        down_block_types=("DownBlock1DNoSkip", *["DownBlock1D"] * 7, *["AttnDownBlock1D"] * 6),
        up_block_types=(*["AttnUpBlock1D"] * 6, *["UpBlock1D"] * 7, "UpBlock1DNoSkip"),
    ),
    "dreamlite": _diffusers("DreamLiteUNetModel", (2, 4, 128, 128), [500] * 2, (2, 77, 2048)),
    "i2vgen-xl": _diffusers(
        "I2VGenXLUNet",
        *((1, 4, 16, 32, 56), [500], [16], (1, 4, 16, 32, 56), (1, 1, 1024), (1, 77, 1024)),
    ),
    "kandinsky3": _adjusted(
        _diffusers("Kandinsky3UNet", (2, 4, 128, 128), [500] * 2, (2, 128, 4096), [[1] * 128] * 2),
        functools.partial(_damp, last_layer="resnet_blocks.3.projection"),
    ),
    "modelscope-t2v": _diffusers(
        "UNet3DConditionModel", (2, 4, 16, 32, 32), [500] * 2, (2, 77, 1024)
    ),
    "stable-cascade": _diffusers(
        "StableCascadeUNet",
        *((2, 16, 24, 24), (2,), (2, 1, 1280), (2, 77, 1280), (2, 1, 768)),
        clip_text_in_channels=1280,
        clip_image_in_channels=768,
        switch_level=(False,),
    ),
    "svd": _diffusers(
        "UNetSpatioTemporalConditionModel", (1, 14, 8, 72, 128), [500], (1, 1, 1024), (1, 3)
    ),
    "amused": _diffusers("UVit2DModel", [[[0] * 16] * 16] * 8, (8, 77, 768), (8, 768), (8, 5)),
}

_LATENT_VAE = _monai(
    "AutoencoderKL",
    3,
    channels=(64, 128, 256),
    latent_channels=8,
    num_res_blocks=2,
    attention_levels=(False,) * 3,
    with_encoder_nonlocal_attn=False,
    with_decoder_nonlocal_attn=False,
)
_LATENT_UNET = _monai(
    "DiffusionModelUNet",
    *(3, 8, 8),
    channels=(256, 256, 512),
    attention_levels=(False, True, True),
    num_head_channels=(0, 64, 64),
    num_res_blocks=2,
)
_SEGRESNET_DS = _monai("SegResNetDS", init_filters=32, blocks_down=(1, 2, 2, 4, 4), norm="instance")
_MONAI = {
    "monai-unet": _inference(WORKLOADS["monai-unet-train"].make, (8, 1, 128, 128, 128)),
    "segresnet": _inference(WORKLOADS["segresnet-train"].make, (1, 4, 224, 224, 144)),
    "nnunet": _inference(WORKLOADS["nnunet-train"].make, (2, 1, 128, 128, 128)),
    "basic-unet-train": mixed_training(_monai("BasicUNet"), (_PATCH,)),
    "attention-unet-train": mixed_training(
        _monai("AttentionUnet", 3, 1, 3, (16, 32, 64, 128, 256), (2,) * 4), (_PATCH,)
    ),
    "vnet-train": mixed_training(_monai("VNet"), (_PATCH,)),
    "segresnet-ds-train": mixed_training(_SEGRESNET_DS, ((1, 1, 128, 128, 128),)),
    "unetr-train": mixed_training(_monai("UNETR", 1, 14, _PATCH[2:]), (_PATCH,)),
    "swin-unetr-train": mixed_training(
        _monai("SwinUNETR", 1, 14, feature_size=48), ((1, *_PATCH[1:]),)
    ),
    "monai-vae": _inference(_LATENT_VAE, (1, 8, 36, 44, 28), method="decode"),
    "monai-diffusion-train": _adjusted(
        mixed_training(_LATENT_UNET, ((1, 8, 36, 44, 28), [500])), _replace_zeros
    ),
}

SURVEY = (
    _IMAGE_AUTOENCODERS | _VIDEO_AUTOENCODERS | _AUDIO_AUTOENCODERS | _ENCODERS | _UNETS | _MONAI
)
