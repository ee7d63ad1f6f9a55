"""The nodes when ComfyUI is short of memory."""

import cProfile

import pytest
import torch

from fused_groupnorm.comfyui import FusedGroupNormModel, FusedGroupNormVAE

import comfy_models
import evicting
from comfy_checks import EIGHTFOLD, MARKS, SMALL, assert_same, compared, sample, traces, with_lora
from comfy_checks import comfy as comfy
from comfy_checks import log as log
from fusing import error
from graphs import any_kernel, fresh_dynamo  # noqa: F401

pytestmark = MARKS


@pytest.fixture(params=["for one layer", "none"])
def evictions(request, comfy, monkeypatch):
    """With no memory at all, weights pass through the buffers of ComfyUI's offloading streams."""
    counts = evicting.install(comfy, monkeypatch, request.param)
    yield counts
    comfy.model_management.unload_all_models()
    assert (counts.refusals if request.param == "none" else counts.uploads) > 40
    assert (counts.pinned, counts.most_pinned) == (0, 1)


def test_unet_with_a_lora(comfy, evictions):
    stock = comfy_models.sd15(comfy, torch.float32, **SMALL)
    (fused,) = FusedGroupNormModel().fuse(stock)
    plain, norms = compared(sample, stock, fused)
    assert sum("add" in norm.terms for norm in norms) > len(norms) / 2  # biases, read late
    patched = assert_same(sample, with_lora(comfy, stock), with_lora(comfy, fused))
    assert error(patched, plain) > 0.01


def test_resident_weights_follow_loras_and_evictions(comfy, monkeypatch):
    counts = evicting.install(comfy, monkeypatch, "plenty")
    stock = comfy_models.sd15(comfy, torch.float32, **SMALL)
    (fused,) = FusedGroupNormModel().fuse(stock)
    plain = assert_same(sample, stock, fused)

    def run(model):
        """Also returns how many layers have taken ComfyUI's general way."""
        with torch.inference_mode(), cProfile.Profile() as profile:
            result = sample(model)
        code = comfy.ops.cast_modules_with_vbar.__code__
        return result, sum(each.callcount for each in profile.getstats() if each.code is code)

    assert run(fused)[1] == 0 < run(stock)[1]
    fused.partially_unload(None, 2**40)
    result, uploads = run(fused)
    assert error(result, plain) < 1e-3
    assert uploads == run(stock)[1] / 2  # in the first step of two
    patched = assert_same(sample, with_lora(comfy, stock), with_lora(comfy, fused))
    assert error(patched, plain) > 0.01
    assert error(run(fused)[0], plain) < 1e-3
    assert counts.pinned == 0


def test_sd_vae(comfy, evictions):
    stock, latent = comfy_models.sd_vae(comfy, **EIGHTFOLD), torch.randn(1, 4, 8, 12)
    norms = compared(lambda vae: vae.decode(latent), stock, *FusedGroupNormVAE().fuse(stock))[1]
    assert sum("add" in norm.terms for norm in norms) == 22


def test_wan_vae(comfy, evictions):
    stock, latent = comfy_models.wan_vae(comfy, width=16, blocks=1), torch.randn(1, 16, 2, 4, 4)
    assert_same(lambda vae: vae.decode(latent), stock, *FusedGroupNormVAE().fuse(stock))


def test_cancelling_stops_a_graph_and_leaves_nothing_pinned(comfy, evictions, monkeypatch):
    stock, latent = comfy_models.sd_vae(comfy, **EIGHTFOLD), torch.randn(1, 4, 8, 12)
    (fused,) = FusedGroupNormVAE().fuse(stock)
    assert_same(lambda vae: vae.decode(latent), stock, fused)
    management, hand_back = comfy.model_management, comfy.ops.uncast_bias_weight

    def hand_back_and_cancel(layer, *args):
        hand_back(layer, *args)
        if layer is stock.first_stage_model.decoder.mid.block_1.conv2:
            management.interrupt_current_processing()

    monkeypatch.setattr(comfy.ops, "uncast_bias_weight", hand_back_and_cancel)
    with torch.inference_mode(), pytest.raises(management.InterruptProcessingException):
        fused.decode(latent)


def test_low_vram_mode_without_dynamic_vram(comfy, monkeypatch):
    monkeypatch.setattr(comfy.model_patcher, "CoreModelPatcher", comfy.model_patcher.ModelPatcher)
    monkeypatch.setattr(comfy.model_management, "NUM_STREAMS", 2)
    stock = with_lora(comfy, comfy_models.sd15(comfy, torch.float32, **SMALL))
    (fused,) = FusedGroupNormModel().fuse(stock)
    layer = stock.get_model_object("diffusion_model.input_blocks.1.0.in_layers.2")
    assert_same(sample, stock, fused)
    assert not layer.weight_function

    comfy.model_management.unload_all_models()
    loaded = comfy.model_management.LoadedModel
    load = loaded.model_load
    monkeypatch.setattr(loaded, "model_load", lambda model, *_, **__: load(model, 1e5))
    with traces() as causes:
        assert_same(sample, stock, fused)
    assert layer.weight_function
    # A LayerNorm looks at its own weight, so on a GPU its block is traced for the other device.
    assert all(".norm" in cause for cause in causes)
