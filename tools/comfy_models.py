"""ComfyUI's models with random weights, from the checkout that COMFYUI names."""

import importlib
from unittest import mock

import torch


def randomized(module):
    """ComfyUI leaves weights uninitialised."""
    device = "cuda" if torch.cuda.is_available() else "cpu"  # where drawing is quick
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            if name.endswith("bias"):
                spread = 0, 0.05
            elif parameter.squeeze().dim() <= 1:
                spread = 1, 0.1
            else:
                spread = 0, parameter[0].numel() ** -0.5
            parameter.copy_(torch.empty_like(parameter, device=device).normal_(*spread))
    return module


def _vae_layers(latents, width, levels, blocks):
    layers = {"double_z": True, "z_channels": latents, "resolution": 256, "in_channels": 3}
    layers |= {"ch": width, "ch_mult": levels, "num_res_blocks": blocks, "attn_resolutions": []}
    return layers | {"out_ch": 3}


def sd_vae(comfy, width=128, levels=(1, 2, 4, 4), blocks=2):
    config = {"ddconfig": _vae_layers(4, width, levels, blocks), "embed_dim": 4}
    weights = randomized(comfy.sd.AutoencoderKL(**config)).state_dict()
    return comfy.sd.VAE(weights, config={"params": config})


def vae_with(comfy, module, like):
    """A VAE with the settings of one that ComfyUI has recognised, and this module."""
    vae, management = like, comfy.model_management
    vae.first_stage_model = randomized(module).to(vae.vae_dtype).eval()
    management.archive_model_dtypes(module)
    vae.patcher = type(vae.patcher)(module, vae.device, vae.patcher.offload_device)
    return vae


def wan_vae(comfy, width=96, blocks=2):
    def build(width, blocks):
        layers = {"dim": width, "z_dim": 16, "num_res_blocks": blocks}
        return comfy.ldm.wan.vae.WanVAE(**layers, temperal_downsample=[False, True, True])

    vae = comfy.sd.VAE(randomized(build(96, 2)).state_dict())  # it recognises only the real size
    return vae if (width, blocks) == (96, 2) else vae_with(comfy, build(width, blocks), vae)


def cogvideox_vae(comfy, widths=(128, 256, 256, 512), blocks=3):
    layers = {"block_out_channels": widths, "layers_per_block": blocks}
    module = importlib.import_module("comfy.ldm.cogvideo.vae").AutoencoderKLCogVideoX(**layers)
    return vae_with(comfy, module, wan_vae(comfy))  # whose latents have the same form


def hunyuan_vae(comfy, width=128, blocks=2):
    layers = _vae_layers(16, width, (1, 2, 4, 4), blocks) | {"conv3d": True, "time_compress": 4}
    return vae_with(comfy, comfy.sd.AutoencoderKL(ddconfig=layers, embed_dim=16), wan_vae(comfy))


def ltx_vae(comfy, width=128, blocks=5):
    file = importlib.import_module("comfy.ldm.lightricks.vae.causal_video_autoencoder")
    config = file.VideoVAE.get_default_config(None, 2)
    config |= {"encoder_base_channels": width, "decoder_base_channels": width}
    for name, options in (*config["encoder_blocks"], *config["decoder_blocks"]):
        options |= {"num_layers": min(blocks, options["num_layers"])} if name == "res_x" else {}
    module = built(comfy, lambda: file.VideoVAE(config=config))
    module.per_channel_statistics.get_buffer("std-of-means").fill_(1)
    module.per_channel_statistics.get_buffer("mean-of-means").fill_(0)
    return vae_with(comfy, module, wan_vae(comfy))


def built(comfy, build):
    """With dynamic VRAM, some layers would get their parameters only from a checkpoint."""
    with mock.patch.object(comfy.memory_management, "aimdo_enabled", False):
        return build()


def _unet_layers(width, levels, blocks):
    depths = [int(level < len(levels) - 1) for level in range(len(levels))]
    unet = {"image_size": 32, "in_channels": 4, "model_channels": width}
    unet |= {"channel_mult": levels, "num_res_blocks": [blocks] * len(levels)}
    unet |= {"transformer_depth": [depth for depth in depths for _ in range(blocks)]}
    unet |= {"transformer_depth_output": [depth for depth in depths for _ in range(blocks + 1)]}
    unet |= {"transformer_depth_middle": 1, "use_spatial_transformer": True, "legacy": False}
    return unet | {"context_dim": 768, "use_linear_in_transformer": False, "adm_in_channels": None}


def sd15(comfy, dtype, width=320, levels=(1, 2, 4, 4), blocks=2):
    config = comfy.supported_models.SD15(_unet_layers(width, levels, blocks) | {"out_channels": 4})
    config.set_inference_dtype(dtype, None)
    management = comfy.model_management
    model = built(comfy, lambda: config.get_model({}, device=torch.device("cpu")))
    randomized(model.diffusion_model)
    devices = management.get_torch_device(), management.unet_offload_device()
    return comfy.model_patcher.CoreModelPatcher(model, *devices)


def control_net(comfy, dtype, width=320, levels=(1, 2, 4, 4), blocks=2):
    """One for `sd15`."""
    file = importlib.import_module("comfy.controlnet")
    layers = _unet_layers(width, levels, blocks) | {"hint_channels": 3, "num_heads": 8}
    module = built(comfy, lambda: comfy.cldm.cldm.ControlNet(**layers, dtype=dtype))
    device = comfy.model_management.get_torch_device()
    return file.ControlNet(randomized(module).eval(), load_device=device)


def sample(model, noise, steps=5, cfg=2.0, tokens=77, control=None):
    """Guided steps, from a prompt of random numbers."""
    texts = torch.randn(2, 1, tokens, 768, generator=torch.Generator().manual_seed(0))
    prompts = [[[text, {"control": control} if control else {}]] for text in texts]
    return importlib.import_module("comfy.sample").sample(
        model, noise, steps, cfg, "euler", "normal", *prompts, 0 * noise, disable_pbar=True, seed=0
    )
