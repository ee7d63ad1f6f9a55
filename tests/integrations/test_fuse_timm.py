"""`fuse` on timm's GroupNorm layers and the networks built from them."""

import copy
import functools
import pickle

import pytest
import torch
from torch import nn

from fused_groupnorm import fuse, unfuse

from fusing import (
    DEVICE,
    assert_same_output,
    assert_same_training,
    compiled_options,
    count,
    dummy_group,
    fused_copy,
    norm_calls,
    output_and_gradients,
    prepared,
    randn,
    with_kernels,  # noqa: F401
)

timm = pytest.importorskip("timm")
layers = timm.layers


def layer(build=layers.GroupNormAct, **options):
    input = randn(2, 64, 3, 3)
    return prepared(build(64, **options)), lambda model: model(input)


@pytest.mark.parametrize(
    ("build", "options", "activation"),
    [
        (layers.GroupNorm, {}, None),
        (layers.GroupNorm1, {}, None),
        (layers.GroupNormAct, {}, "relu"),
        (layers.GroupNorm1Act, {"act_layer": "silu"}, "silu"),
        (layers.GroupNormAct, {"act_layer": "gelu"}, "gelu"),
        (layers.GroupNormAct, {"act_layer": "gelu_tanh"}, "gelu_tanh"),
        (layers.GroupNormAct, {"act_layer": "hard_swish"}, None),
        (layers.GroupNormAct, {"apply_act": False}, None),
        (layers.GroupNormAct, {"drop_layer": functools.partial(nn.Dropout, 0.5)}, None),
    ],
)
def test_layers(build, options, activation):
    stock, run = layer(build, **options)
    model = copy.deepcopy(stock.train())
    report = fuse(model)
    (call,) = assert_same_training(model, stock, run)
    assert call.get("activation") == activation
    assert list(report.fused if activation else report.norm_only) == [""]
    unfuse(model)
    assert type(model) is build


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("name", "is_activated"), [("resnetv2_50d_gn", True), ("resnet50_gn", False)]
)
@pytest.mark.wide
def test_resnets(name, is_activated, channels_last):
    # In float64, so that rounding cannot flip a ReLU and with it a gradient.
    stock = prepared(timm.create_model(name, layers=(1, 1, 1, 1), channels=(128,) * 4)).double()
    input = randn(2, 3, 32, 32).double()
    model = fused_copy(stock, channels_last=channels_last)
    calls = assert_same_training(model, stock, lambda m: m(input), limit=1e-10)
    assert len(calls) == sum(isinstance(m, nn.GroupNorm) for m in stock.modules())
    assert count(calls, "activation") == (len(calls) if is_activated else 0)


def test_hook_on_the_activation():
    stock, run = layer()
    model = fused_copy(stock)
    for each in (stock, model):
        each.act.register_forward_pre_hook(lambda _, inputs: inputs[0] + 1)
    assert assert_same_training(model, stock, run) == [{}]


def test_fast_norm_stays_half_under_autocast():
    stock, run = layer()
    stock._fast_norm = True
    with torch.autocast(DEVICE, torch.bfloat16):
        (call,) = assert_same_output(fused_copy(stock), stock, run, limit=2e-2)
    assert call["out_dtype"] == torch.bfloat16


def test_unknown_version_runs_its_own_forward(monkeypatch):
    monkeypatch.setattr(
        layers.GroupNormAct, "forward", lambda self, x: self.act(nn.functional.group_norm(x, 2) - 1)
    )
    stock, run = layer()
    model = copy.deepcopy(stock)
    assert "GroupNormAct.forward runs" in fuse(model).norm_only[""]
    assert assert_same_output(model, stock, run) == [{}]


@pytest.mark.parametrize("channels_last", [False, True])
def test_poolformer_trains_on_channels_last_input(channels_last):
    """Its padded pooling follows a norm. The oracle is the CPU, whose pooling is right."""
    network = timm.create_model("poolformer_s12")
    stock = prepared(nn.Sequential(network.stem, *network.stages[0].blocks)).double()
    model = fused_copy(stock, channels_last=channels_last)
    input = randn(2, 3, 32, 32).double().contiguous(memory_format=torch.channels_last)
    _, expected = output_and_gradients(stock.cpu(), lambda m: m(input.cpu().contiguous()))
    with norm_calls() as calls:
        _, gradients = output_and_gradients(model, lambda m: m(input))
    assert len(calls) == 4
    torch.testing.assert_close(gradients, expected, check_device=False)


def test_pickle_and_compile():
    stock, run = layer()
    model = pickle.loads(pickle.dumps(fused_copy(stock)))
    assert compiled_options(model, stock, run) == [{"activation": "relu"}]


def test_process_group():
    model, run = layer()
    group = dummy_group()
    fuse(model, process_group=group)
    with norm_calls() as calls:
        run(model)
    assert calls == [{"activation": "relu", "process_group": group}]
