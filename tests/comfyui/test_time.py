"""The nodes where they gain no time, by a fake clock."""

import pytest
import torch

from fused_groupnorm.comfyui import FusedGroupNormModel, FusedGroupNormVAE

import comfy_models
from comfy_checks import EIGHTFOLD, MARKS, SMALL, assert_same, compared, sample
from comfy_checks import comfy as comfy
from comfy_checks import log as log
from fake_clock import Clock
from graphs import any_kernel, fresh_dynamo  # noqa: F401

pytestmark = MARKS

LOSS = "runs unchanged at sizes that gain nothing: a call took 60 ms fused, and 50 ms without."


def test_unet_and_control_net_step_aside_for_one_size(comfy, monkeypatch, log):
    stock = comfy_models.sd15(comfy, torch.float32, **SMALL)
    (fused,) = FusedGroupNormModel().fuse(stock)
    control = comfy_models.control_net(comfy, torch.float32, **SMALL)
    control.set_cond_hint(torch.rand(1, 3, 64, 64))

    def run(model, steps=4, size=8):
        return sample(model, size, steps=steps, control=control)

    assert_same(run, stock, fused)
    expected = assert_same(run, stock, fused)
    clock = Clock(monkeypatch, 0.06, 0.05)
    log()
    for _ in range(2):
        assert assert_same(run, stock, fused).equal(expected)
    assert clock.sides.count("stock") == 2 * 5
    assert_same(run, stock, fused)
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
    assert_same(lambda model: sample(model, steps=8), stock, *FusedGroupNormModel().fuse(stock))
    assert clock.sides.count("stock") == 2
    assert blocks == blocks[:4] * 16


@pytest.mark.parametrize("method", ["decode", "encode"])
def test_vae_steps_aside(comfy, monkeypatch, log, method):
    stock = comfy_models.sd_vae(comfy, **EIGHTFOLD)
    (fused,) = FusedGroupNormVAE().fuse(stock)
    input = torch.randn(1, 4, 8, 12) if method == "decode" else torch.rand(1, 64, 96, 3)
    Clock(monkeypatch, 0.06, 0.05)
    runs = [compared(lambda vae: getattr(vae, method)(input), stock, fused) for _ in range(12)]
    assert all(norms for _, norms in runs[:9])
    assert not any(norms for _, norms in runs[-2:])
    assert log()[1:] == [f"Fused GroupNorm: AutoencoderKL.{method} {LOSS}"]
