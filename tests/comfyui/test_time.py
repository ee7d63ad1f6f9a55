"""The nodes where they gain no time, by a fake clock."""

import importlib

import pytest
import torch

from fused_groupnorm.comfyui import FusedGroupNormModel, FusedGroupNormVAE

import comfy_models
from comfy_checks import EIGHTFOLD, MARKS, SMALL, assert_same, compared, sample, traces
from comfy_checks import comfy as comfy
from comfy_checks import log as log
from fake_clock import Clock
from graphs import any_kernel, fresh_dynamo  # noqa: F401

pytestmark = MARKS

LOSS = "runs unchanged at sizes that gain little: a call took 60 ms fused, and 50 ms without."


def test_unet_and_control_net_step_aside_for_one_size(comfy, monkeypatch, log):
    stock = comfy_models.sd15(comfy, torch.float32, **SMALL)
    (fused,) = FusedGroupNormModel().fuse(stock)
    control = comfy_models.control_net(comfy, torch.float32, **SMALL)
    control.set_cond_hint(torch.rand(1, 3, 64, 64))

    def run(model, steps=7, size=8):
        return sample(model, size, steps=steps, control=control)

    assert_same(run, stock, fused)
    expected = assert_same(run, stock, fused)
    clock = Clock(monkeypatch, 0.06, 0.05)
    log()
    for _ in range(2):
        assert assert_same(run, stock, fused).equal(expected)
    assert clock.sides.count("stock") == 2 * 3
    assert not compared(run, stock, fused)[1]
    assert sorted(log()) == [f"Fused GroupNorm: {x} {LOSS}" for x in ("ControlNet", "UNetModel")]
    assert_same(lambda model: run(model, 2, size=12), stock, fused)


def test_patch_runs_once_in_each_step_of_a_trial(comfy, monkeypatch):
    def patch(tokens, options):
        blocks.append(options["block"])
        return tokens

    stock, blocks = comfy_models.sd15(comfy, torch.float32, **SMALL), []
    stock.set_model_attn1_output_patch(patch)
    clock = Clock(monkeypatch, 0.05, 0.07)
    assert_same(lambda model: sample(model, steps=14), stock, *FusedGroupNormModel().fuse(stock))
    assert clock.sides.count("stock") == 3
    assert blocks == blocks[:4] * 28


@pytest.mark.parametrize("method", ["decode", "encode"])
def test_vae_steps_aside(comfy, monkeypatch, log, method):
    stock = comfy_models.sd_vae(comfy, **EIGHTFOLD)
    (fused,) = FusedGroupNormVAE().fuse(stock)
    input = torch.randn(1, 4, 8, 12) if method == "decode" else torch.rand(1, 64, 96, 3)
    Clock(monkeypatch, 0.06, 0.05)
    runs = [compared(lambda vae: getattr(vae, method)(input), stock, fused) for _ in range(18)]
    assert all(norms for _, norms in runs[:14])
    assert not any(norms for _, norms in runs[-2:])
    assert log()[1:] == [f"Fused GroupNorm: AutoencoderKL.{method} {LOSS}"]


def test_loss_is_logged_though_the_call_that_found_it_was_cancelled(comfy, monkeypatch, log):
    def cancel(*_):
        raise comfy.model_management.InterruptProcessingException

    stock, latent = comfy_models.sd_vae(comfy, **EIGHTFOLD), torch.randn(1, 4, 8, 12)
    (fused,) = FusedGroupNormVAE().fuse(stock)
    Clock(monkeypatch, 0.06, 0.05)
    with torch.inference_mode():
        for _ in range(14):
            fused.decode(latent)
        assert len(log()) == 1
        with (
            stock.first_stage_model.decoder.register_forward_hook(cancel),
            pytest.raises(comfy.model_management.InterruptProcessingException),
        ):
            fused.decode(latent)
        for _ in range(2):
            fused.decode(latent)
    assert log() == [f"Fused GroupNorm: AutoencoderKL.decode {LOSS}"]


def counting(calls, function):
    def counted(*args, **kwargs):
        calls.append(None)
        return function(*args, **kwargs)

    return counted


def patch_from_wrapper(comfy, monkeypatch, model, calls):
    def wrapper(executor, x, timesteps, context, y, control, options, **kwargs):
        patches = {"attn1_output_patch": [counting(calls, lambda tokens, _: tokens)]}
        return executor(x, timesteps, context, y, control, options | {"patches": patches}, **kwargs)

    model.add_wrapper("diffusion_model", wrapper)


def patch_layer(comfy, monkeypatch, model, calls):
    class Fading(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("gain", torch.ones(()))

        def forward(self, x):
            return torch.nn.functional.silu(x) * self.gain.mul_(0.9)

    def reset(patcher):
        fading.gain = torch.ones((), device=patcher.load_device)

    fading = Fading()
    model.add_object_patch("diffusion_model.out.1", fading)
    model.add_callback("on_pre_run", reset)


def patch_function(comfy, monkeypatch, model, calls):
    def embedding(*args, **kwargs):
        calls[0] += 1
        return stock(*args, **kwargs)

    file = comfy.ldm.modules.diffusionmodules.openaimodel
    stock = file.timestep_embedding
    monkeypatch.setattr(file, "timestep_embedding", embedding)


def patch_block(comfy, monkeypatch, model, calls):
    attention = comfy.ldm.modules.attention.CrossAttention
    monkeypatch.setattr(attention, "forward", counting(calls, attention.forward))


@pytest.mark.parametrize("patch", [patch_from_wrapper, patch_layer, patch_function, patch_block])
def test_code_of_other_nodes_does_not_see_a_trial(comfy, monkeypatch, patch):
    def run(model):
        calls[:] = [torch.zeros(())]
        result = sample(model, steps=14)
        counts.append(len(calls) + int(calls[0]))
        return result

    stock, calls, counts = comfy_models.sd15(comfy, torch.float32, **SMALL), [], []
    patch(comfy, monkeypatch, stock, calls)
    clock = Clock(monkeypatch, 0.05, 0.07)
    assert_same(run, stock, *FusedGroupNormModel().fuse(stock))
    assert clock.sides.count("stock") == 3
    assert counts[0] == counts[1]


def test_vae_that_remembers_its_last_call_does_not_see_a_trial(comfy, monkeypatch):
    class Streaming(comfy.sd.AutoencoderKL):
        def decode(self, latent):
            last, self.last = self.last, latent.clone()
            return super().decode(latent + last)

    def run(vae):
        module.last = 0
        return torch.cat([vae.decode(latent) for latent in latents])

    stock, latents = comfy_models.sd_vae(comfy, **EIGHTFOLD), torch.randn(14, 1, 4, 8, 8)
    module = stock.first_stage_model
    module.__class__ = Streaming
    clock = Clock(monkeypatch, 0.05, 0.07)
    compared(run, stock, *FusedGroupNormVAE().fuse(stock))
    assert clock.sides.count("stock") == 3


def test_vae_that_has_stepped_aside_asks_for_the_memory_of_stock(comfy, monkeypatch):
    def need(vae):
        return vae.memory_used_decode(latent.shape, torch.float32)

    stock, latent = comfy_models.sd_vae(comfy, **EIGHTFOLD), torch.randn(1, 4, 8, 12)
    (fused,) = FusedGroupNormVAE().fuse(stock)
    Clock(monkeypatch, 0.06, 0.05)
    with torch.inference_mode():
        fused.decode(latent)
        assert need(fused) < need(stock)
        for _ in range(15):
            fused.decode(latent)
    assert need(fused) == need(stock)


def test_control_lora_is_judged_once_though_each_run_builds_it_anew(comfy, monkeypatch, log):
    stock = comfy_models.sd15(comfy, torch.float32, **SMALL)
    (fused,) = FusedGroupNormModel().fuse(stock)
    net = comfy_models.control_net(comfy, torch.float32, **SMALL).control_model
    weights = {name: weight.detach() for name, weight in net.named_parameters()}
    layer = "input_blocks.1.0.in_layers.2"
    weights |= {f"{layer}.up": torch.randn(64, 2, 1, 1), f"{layer}.down": torch.randn(2, 64, 3, 3)}
    control = importlib.import_module("comfy.controlnet").ControlLora(weights)
    control.set_cond_hint(torch.rand(1, 3, 64, 64))

    def run(model):
        return sample(model, steps=14, control=control.copy())

    clock = Clock(monkeypatch, 0.05, 0.07)
    assert_same(run, stock, fused)
    assert_same(run, stock, fused)
    assert clock.sides.count("stock") == 2 * 3
    log()
    with traces() as causes:
        assert len(compared(run, stock, fused)[1]) == 14 * (21 + 10)
    assert not causes
    assert clock.sides.count("stock") == 2 * 3
    assert not log()
