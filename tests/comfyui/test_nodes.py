"""The nodes, in the checkout of ComfyUI that the variable COMFYUI names."""

import asyncio
import gc
import importlib
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch

from fused_groupnorm import fuse
from fused_groupnorm.comfyui import FusedGroupNormModel, FusedGroupNormVAE

import comfy_models
from fusing import error, without_tf32
from graphs import any_kernel, fresh_dynamo, fused_calls  # noqa: F401

pytestmark = [
    pytest.mark.skipif(not comfy_models.CHECKOUT, reason="COMFYUI names no checkout"),
    pytest.mark.usefixtures("any_kernel"),
]
SMALL = {"width": 64, "levels": (1, 2), "blocks": 1}
EIGHTFOLD = {"width": 32, "levels": (1, 1, 1, 2), "blocks": 1}


@pytest.fixture
def comfy(monkeypatch):
    comfy = comfy_models.start()
    monkeypatch.setattr(comfy.model_management, "vae_dtype", lambda *_: torch.float32)
    with without_tf32():
        yield comfy
    comfy.model_management.unload_all_models()


def attributes(module):
    return [(type(m), "forward" in vars(m), "decode" in vars(m)) for m in module.modules()]


def assert_same(run, stock, fused):
    """Returns the fused run's norms. The incoming object goes second, to show it unchanged."""
    with torch.inference_mode():
        with fused_calls() as norms:
            actual = run(fused)
        with fused_calls() as stock_norms:
            expected = run(stock)
    assert error(actual, expected) < 1e-3
    assert not stock_norms
    assert sum(norm.activation == "silu" for norm in norms) > len(norms) / 2
    return actual


def sample(comfy, model, size=8):
    generator = torch.Generator().manual_seed(0)
    noise, text = (torch.randn(s, generator=generator) for s in ((1, 4, size, 8), (2, 1, 77, 768)))
    prompts = [[[embedding, {}]] for embedding in text]
    return importlib.import_module("comfy.sample").sample(
        model, noise, 2, 2.0, "euler", "normal", *prompts, 0 * noise, disable_pbar=True, seed=0
    )


def with_lora(comfy, model):
    lora, keys = {}, {}
    for layer in ("input_blocks.1.0.in_layers.2", "output_blocks.0.0.out_layers.3"):
        keys[layer] = f"diffusion_model.{layer}.weight"
        outputs, *inputs = model.get_model_object(keys[layer]).shape
        generator = torch.Generator().manual_seed(1)
        lora[f"{layer}.lora_up.weight"] = torch.randn(outputs, 2, 1, 1, generator=generator) / 4
        lora[f"{layer}.lora_down.weight"] = torch.randn(2, *inputs, generator=generator) / 4
        lora[f"{layer}.diff_b"] = torch.randn(outputs, generator=generator)
    clone = model.clone()
    assert len(clone.add_patches(comfy.lora.load_lora(lora, keys))) == 4
    return clone


def test_unet_with_changing_sizes_and_a_lora_on_either_side(comfy):
    stock = comfy_models.sd15(comfy, torch.float32, **SMALL)
    before = attributes(stock.model)
    (fused,) = FusedGroupNormModel().fuse(stock)
    for size in (12, 10, 8):
        plain = assert_same(lambda model: sample(comfy, model, size), stock, fused)  # noqa: B023
    for patched in (with_lora(comfy, fused), *FusedGroupNormModel().fuse(with_lora(comfy, stock))):
        result = assert_same(lambda model: sample(comfy, model), with_lora(comfy, stock), patched)
        assert error(result, plain) > 0.01
    assert attributes(stock.model) == before
    assert not stock.wrappers


def test_unet_in_low_vram_mode(comfy, monkeypatch):
    stock = with_lora(comfy, comfy_models.sd15(comfy, torch.float32, **SMALL))
    load = comfy.model_management.LoadedModel.model_load
    monkeypatch.setattr(
        comfy.model_management.LoadedModel, "model_load", lambda model, *_, **__: load(model, 1e5)
    )
    (fused,) = FusedGroupNormModel().fuse(stock)
    assert_same(lambda model: sample(comfy, model), stock, fused)
    assert stock.get_model_object("diffusion_model.input_blocks.1.0.in_layers.2").weight_function


def test_sd_vae_whole_and_in_tiles(comfy):
    stock = comfy_models.sd_vae(comfy, **EIGHTFOLD)
    before = attributes(stock.first_stage_model)
    (fused,) = FusedGroupNormVAE().fuse(*FusedGroupNormVAE().fuse(stock))
    latent, image = torch.randn(1, 4, 8, 12), torch.rand(1, 32, 32, 3)
    assert_same(lambda vae: vae.decode(latent), stock, fused)
    assert_same(lambda vae: vae.decode_tiled(latent, 8, 8, 2), stock, fused)
    assert_same(lambda vae: torch.manual_seed(0) and vae.encode(image), stock, fused)
    assert attributes(stock.first_stage_model) == before
    assert fused.get_sd().keys() == stock.get_sd().keys()

    module = weakref.ref(stock.first_stage_model)
    del stock, fused
    comfy.model_management.unload_all_models()
    gc.collect()
    assert module() is None


def test_wan_vae(comfy):
    stock = comfy_models.wan_vae(comfy, width=8, blocks=1)
    (fused,) = FusedGroupNormVAE().fuse(stock)
    latent, video = torch.randn(1, 16, 3, 4, 4), torch.rand(9, 16, 16, 3)
    for _ in range(2):
        assert_same(lambda vae: vae.decode(latent), stock, fused)
    assert_same(lambda vae: vae.encode(video), stock, fused)


def test_fuse_points_to_the_nodes(comfy):
    for model in (comfy_models.sd_vae(comfy, **SMALL), comfy_models.sd15(comfy, None, **SMALL)):
        with pytest.raises(TypeError, match=r"use the nodes Fused GroupNorm \(Model\)"):
            fuse(model)


def test_workflow_with_the_repository_as_a_custom_node(comfy, monkeypatch):
    nodes, execution = map(importlib.import_module, ("nodes", "execution"))
    assert asyncio.run(nodes.load_custom_node(str(Path(__file__).parents[2])))
    model = comfy_models.sd15(comfy, torch.float32, **SMALL)
    vae, images = comfy_models.sd_vae(comfy, **EIGHTFOLD), []

    class Source:
        FUNCTION, RETURN_TYPES = "run", ("MODEL", "VAE", "CONDITIONING")
        INPUT_TYPES = staticmethod(dict)

        def run(self):
            return model, vae, [[torch.linspace(-1, 1, 77 * 768).view(1, 77, 768), {}]]

    class Sink:
        FUNCTION, RETURN_TYPES, OUTPUT_NODE = "run", (), True
        INPUT_TYPES = staticmethod(lambda: {"required": {"image": ("IMAGE",)}})

        def run(self, image):
            images.append(image)
            return ()

    monkeypatch.setitem(nodes.NODE_CLASS_MAPPINGS, "Source", Source)
    monkeypatch.setitem(nodes.NODE_CLASS_MAPPINGS, "Sink", Sink)

    def run(is_fused):
        model, vae = (["model", 0], ["vae", 0]) if is_fused else (["source", 0], ["source", 1])
        sampler = {"seed": 0, "steps": 2, "cfg": 2, "sampler_name": "euler", "scheduler": "normal"}
        sampler |= {"positive": ["source", 2], "negative": ["source", 2], "denoise": 1}
        steps = {
            "source": ("Source", {}),
            "model": ("FusedGroupNormModel", {"model": ["source", 0]}),
            "vae": ("FusedGroupNormVAE", {"vae": ["source", 1]}),
            "empty": ("EmptyLatentImage", {"width": 64, "height": 64, "batch_size": 1}),
            "sampler": ("KSampler", {**sampler, "model": model, "latent_image": ["empty", 0]}),
            "decode": ("VAEDecode", {"samples": ["sampler", 0], "vae": vae}),
            "sink": ("Sink", {"image": ["decode", 0]}),
        }
        prompt = {key: {"class_type": cls, "inputs": given} for key, (cls, given) in steps.items()}
        is_valid, problem, outputs, _ = asyncio.run(execution.validate_prompt("id", prompt, None))
        assert is_valid, problem
        executor = execution.PromptExecutor(mock.Mock(client_id=None))
        executor.execute(prompt, "id", {}, outputs)
        assert executor.success, executor.status_messages
        return images.pop()

    assert_same(run, False, True)
