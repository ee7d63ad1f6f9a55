"""The VAE node on layers that fetch their weights. tests/comfyui has it in a real ComfyUI."""

import copy
import importlib.util
import logging
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fused_groupnorm import fuse
from fused_groupnorm.comfyui import FusedGroupNormVAE

from fusing import DEVICE, error, randn, without_tf32
from graphs import any_kernel, fresh_dynamo, fused_calls  # noqa: F401

pytestmark = pytest.mark.usefixtures("any_kernel")


@pytest.fixture
def ops(monkeypatch):
    path = Path(__file__).parents[1] / "support" / "managed_layers.py"
    spec = importlib.util.spec_from_file_location("comfy.ops", path)
    ops = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(ops)
    monkeypatch.setitem(sys.modules, "comfy.ops", ops)
    with without_tf32(), torch.inference_mode():
        yield ops
    assert not ops.lent


class Block(nn.Module):
    def __init__(self, ops):
        super().__init__()
        self.first, self.second = (ops.Conv2d(8, 8, 3, padding=1) for _ in range(2))
        self.norm = ops.GroupNorm(2, 8)

    def forward(self, x):
        return x + self.second(F.silu(self.norm(self.first(x))))


class Autoencoder(nn.Module):
    def __init__(self, ops, blocks):
        super().__init__()
        self.decoder = nn.Sequential(*(Block(ops) for _ in range(blocks)))

    def decode(self, latent):
        return self.decoder(latent)


class VAE:
    def __init__(self, ops, blocks=2):
        self.first_stage_model = Autoencoder(ops, blocks).to(DEVICE, torch.float64)
        self.patcher = types.SimpleNamespace(model=self.first_stage_model)

    def throw_exception_if_invalid(self):
        pass


def norms_of_checked_call(stock, fused):
    latent = randn(2, 8, 6, 4)
    with fused_calls() as norms:
        actual = fused.first_stage_model.decode(latent)
    assert error(actual, stock.first_stage_model.decode(latent)) < 1e-5
    return norms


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


def test_stock_code_takes_over_where_a_patch_resizes_a_weight(ops, monkeypatch):
    monkeypatch.delenv("FUSED_GROUPNORM_STRICT")
    stock = VAE(ops, blocks=1)
    (fused,) = FusedGroupNormVAE().fuse(stock)
    assert norms_of_checked_call(stock, fused)
    layer = stock.first_stage_model.decoder[0].first
    layer.weight_function = [lambda weight: weight[..., 1:2, 1:2]]
    assert not norms_of_checked_call(stock, fused)


def test_node_steps_aside_where_each_block_breaks(ops, caplog):
    stock = VAE(ops, blocks=12)
    for block in stock.first_stage_model.decoder:
        block.second.register_forward_pre_hook(lambda *_: torch._dynamo.graph_break())
    (fused,) = FusedGroupNormVAE().fuse(stock)
    assert len(norms_of_checked_call(stock, fused)) < 12
    assert not norms_of_checked_call(stock, fused)
    assert caplog.text.count("Autoencoder.decode runs unchanged: its graph breaks") == 1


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
