"""ComfyUI's models with random weights, from the checkout that COMFYUI names."""

import importlib
import os
import sys

import torch

CHECKOUT = os.environ.get("COMFYUI")


def start():
    """Returns the `comfy` package, ready to use."""
    sys.path.insert(0, CHECKOUT)
    importlib.import_module("comfy.cli_args").args.cpu = not torch.cuda.is_available()
    importlib.import_module("utils.install_util")  # before nodes.py puts another `utils` first
    importlib.import_module("comfy.sd")
    return sys.modules["comfy"]


def randomized(module):
    """ComfyUI leaves weights uninitialised."""
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            if name.endswith("bias"):
                parameter.normal_(0, 0.05)
            elif parameter.squeeze().dim() <= 1:
                parameter.normal_(1, 0.1)
            else:
                parameter.normal_(0, parameter[0].numel() ** -0.5)
    return module


def sd_vae(comfy, width=128, levels=(1, 2, 4, 4), blocks=2):
    layers = {"double_z": True, "z_channels": 4, "resolution": 256, "in_channels": 3, "out_ch": 3}
    layers |= {"ch": width, "ch_mult": levels, "num_res_blocks": blocks, "attn_resolutions": []}
    config = {"ddconfig": layers, "embed_dim": 4}
    weights = randomized(comfy.sd.AutoencoderKL(**config)).state_dict()
    return comfy.sd.VAE(weights, config={"params": config})


def wan_vae(comfy, width=96, blocks=2):
    def build(width, blocks):
        layers = {"dim": width, "z_dim": 16, "num_res_blocks": blocks}
        return comfy.ldm.wan.vae.WanVAE(**layers, temperal_downsample=[False, True, True])

    vae = comfy.sd.VAE(build(96, 2).state_dict())  # it recognises only the real size
    model = vae.first_stage_model = randomized(build(width, blocks)).to(vae.vae_dtype).eval()
    vae.patcher = comfy.model_patcher.ModelPatcher(model, vae.device, vae.patcher.offload_device)
    return vae


def sd15(comfy, dtype, width=320, levels=(1, 2, 4, 4), blocks=2):
    depths = [int(level < len(levels) - 1) for level in range(len(levels))]
    unet = {"image_size": 32, "in_channels": 4, "out_channels": 4, "model_channels": width}
    unet |= {"channel_mult": levels, "num_res_blocks": [blocks] * len(levels)}
    unet |= {"transformer_depth": [depth for depth in depths for _ in range(blocks)]}
    unet |= {"transformer_depth_output": [depth for depth in depths for _ in range(blocks + 1)]}
    unet |= {"transformer_depth_middle": 1, "use_spatial_transformer": True, "legacy": False}
    unet |= {"context_dim": 768, "use_linear_in_transformer": False, "adm_in_channels": None}
    config = comfy.supported_models.SD15(unet)
    config.set_inference_dtype(dtype, None)
    management = comfy.model_management
    device = management.get_torch_device()
    model = config.get_model({}, device=device)
    randomized(model.diffusion_model)
    return comfy.model_patcher.ModelPatcher(model, device, management.unet_offload_device())
