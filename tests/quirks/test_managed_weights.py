"""The VAE node on layers that fetch their weights. tests/comfyui has it in a real ComfyUI."""

import copy
import logging
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fused_groupnorm import fuse
from fused_groupnorm.comfyui import FusedGroupNormVAE
from fused_groupnorm.convolution import launch, planner
from fused_groupnorm.quirks import comfy_layers

import managed_layers
from fake_clock import Clock
from fusing import DEVICE, error, randn, without_tf32
from graphs import any_kernel, fresh_dynamo, fused_calls  # noqa: F401


@pytest.fixture
def ops(monkeypatch):
    # Not under ComfyUI's own name, since Dynamo remembers which module a name has meant.
    monkeypatch.setattr(comfy_layers, "_FILE", managed_layers.__name__)
    with without_tf32(), torch.inference_mode():
        yield managed_layers
    assert not managed_layers.lent


class Block(nn.Module):
    def __init__(self, ops, width):
        super().__init__()
        self.first, self.second = (ops.Conv2d(width, width, 3, padding=1) for _ in range(2))
        self.norm = ops.GroupNorm(2, width)

    def forward(self, x):
        return x + self.second(F.silu(self.norm(self.first(x))))


class Autoencoder(nn.Module):
    def __init__(self, ops, blocks, width):
        super().__init__()
        self.decoder = nn.Sequential(*(Block(ops, width) for _ in range(blocks)))

    def decode(self, latent):
        return self.decoder(latent)


class VAE:
    def __init__(self, ops, blocks=2, width=8):
        self.first_stage_model = Autoencoder(ops, blocks, width).to(DEVICE, torch.float64)
        self.patcher = types.SimpleNamespace(model=self.first_stage_model)

    def throw_exception_if_invalid(self):
        pass


def norms_of_checked_call(stock, fused):
    latent = randn(2, 8, 6, 4)
    with fused_calls() as norms:
        actual = fused.first_stage_model.decode(latent)
    assert error(actual, stock.first_stage_model.decode(latent)) < 1e-5
    return norms


@pytest.mark.usefixtures("any_kernel")
def test_one_graph_reads_weights_only_while_it_has_them(ops, caplog):
    caplog.set_level(logging.INFO, "fused_groupnorm")
    stock = VAE(ops)
    (fused,) = FusedGroupNormVAE().fuse(stock)
    assert [norm.terms for norm in norms_of_checked_call(stock, fused)] == [{"add"}] * 2
    stock.first_stage_model.decoder[0].first.weight_function = [torch.neg]
    fused.first_stage_model = fused.patcher.model  # as Select VAE Device does
    assert len(norms_of_checked_call(stock, fused)) == 2
    lines = [each.getMessage() for each in caplog.records if each.name == "fused_groupnorm"]
    assert lines == ["Fused GroupNorm: Autoencoder.decode has 2 norms fused, in 1 graph."]


def test_convolution_that_waits_for_a_norm_still_has_its_weight(ops, hopper, monkeypatch):
    for name in ("pays", "pays_on_load"):
        monkeypatch.setattr(planner, name, lambda *_: True)
    stock, latent = VAE(ops, blocks=2, width=64), randn(1, 64, 8, 8).bfloat16()
    (fused,) = FusedGroupNormVAE().fuse(stock)
    expected = stock.first_stage_model.decode(latent.float())
    with mock.patch.object(launch, "convolve", wraps=launch.convolve) as convolve:
        actual = fused.first_stage_model.decode(latent)
    assert error(actual.float(), expected) < 1e-2
    calls = [call.args for call in convolve.call_args_list]
    assert [bool(load.norm) for _, load, *_ in calls] == [False, True] * 2
    assert all(weight.isnan().all() for _, _, weight, *_ in calls)  # so none was a copy


@pytest.mark.usefixtures("any_kernel")
def test_other_nodes_may_wrap_and_copy_the_module(ops):
    stock = VAE(ops, blocks=1)
    (fused,) = FusedGroupNormVAE().fuse(stock)
    latent, decode = randn(2, 8, 6, 4), fused.first_stage_model.decode
    expected = stock.first_stage_model.decode(latent)
    assert type(copy.deepcopy(fused.first_stage_model)) is Autoencoder
    fused.first_stage_model.decode = lambda latent: -decode(latent)
    with fused_calls() as norms:
        assert error(fused.first_stage_model.decode(latent), -expected) < 1e-5
    assert norms
    del fused.first_stage_model.decode
    assert error(stock.first_stage_model.decode(latent), expected) == 0


@pytest.mark.usefixtures("any_kernel")
def test_stock_code_takes_over_where_a_patch_resizes_a_weight(ops, monkeypatch):
    monkeypatch.delenv("FUSED_GROUPNORM_STRICT")
    stock = VAE(ops, blocks=1)
    (fused,) = FusedGroupNormVAE().fuse(stock)
    assert norms_of_checked_call(stock, fused)
    layer = stock.first_stage_model.decoder[0].first
    layer.weight_function = [lambda weight: weight[..., 1:2, 1:2]]
    assert not norms_of_checked_call(stock, fused)


@pytest.mark.usefixtures("any_kernel")
def test_node_steps_aside_where_each_block_breaks(ops, caplog):
    stock = VAE(ops, blocks=12)
    for block in stock.first_stage_model.decoder:
        block.second.register_forward_pre_hook(lambda *_: torch._dynamo.graph_break())
    (fused,) = FusedGroupNormVAE().fuse(stock)
    assert len(norms_of_checked_call(stock, fused)) < 12
    assert not norms_of_checked_call(stock, fused)
    assert caplog.text.count("Autoencoder.decode runs unchanged: its graph breaks") == 1


@pytest.mark.usefixtures("any_kernel")
def test_state_that_is_kept_by_thread():
    class ByThread(nn.GroupNorm):
        def forward(self, x):
            return F.silu(super().forward(x)) * self.factors[threading.get_ident()]

    def run(factor):
        model.factors[threading.get_ident()] = factor
        return model(x)

    model, x = ByThread(2, 8).to(DEVICE), randn(2, 8, 4)
    model.factors, report = {}, fuse(model, graph=True)
    with ThreadPoolExecutor(1) as other:
        assert error(2 * run(1), other.submit(run, 2).result()) < 1e-6
    assert report.fused
    assert not report.notes


@pytest.mark.usefixtures("any_kernel")
def test_trial_of_stock_code_draws_nothing_from_a_given_generator(ops, monkeypatch):
    def decode(self, latent, generator):
        return self.decoder(latent) + torch.rand((), generator=generator)

    def run(vae):
        generator = torch.Generator().manual_seed(0)
        return torch.stack([vae.first_stage_model.decode(latent, generator) for _ in range(16)])

    monkeypatch.setattr(Autoencoder, "decode", decode)
    stock, latent, clock = VAE(ops, blocks=1), randn(2, 8, 6, 4), Clock(monkeypatch, 0.05, 0.07)
    assert error(run(*FusedGroupNormVAE().fuse(stock)), run(stock)) < 1e-5
    assert clock.sides.count("stock") == 3
