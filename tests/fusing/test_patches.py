"""A traced model runs the code that the stock one would run now, and copies of it run their own."""

import copy
import functools
import gc
import inspect
import os
import pickle
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from fused_groupnorm import fuse, unfuse

from fusing import DEVICE, error, fused_copy, prepared, without_tf32
from graphs import Parts, any_kernel, fresh_dynamo, fused_calls, sample  # noqa: F401

pytestmark = pytest.mark.usefixtures("any_kernel")


class Processor:
    def __call__(self, x):
        return x * 0.5


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(8, 8, 3, padding=1), nn.GroupNorm(2, 8)
        self.processor = Processor()

    def forward(self, x):
        return self.finish(F.silu(self.norm(self.conv(x))))

    def finish(self, x):
        return self.processor(x).float()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.gain = Block(), Block(), 1

    def forward(self, x):
        return torch.cat([self.second(self.first(x)) * self.gain, x], 1)

    def decode(self, x):
        return self.second(x) * self.gain


class OtherNet(Net):
    def forward(self, x):
        return self.first(x)


class OtherBlock(Block):
    def finish(self, x):
        return x + 1


@pytest.fixture
def pair():
    stock = prepared(Net())
    return fused_copy(stock, graph=True), stock


def activations(model, stock, run=lambda model, x: model(x)):
    """How many are fused, in a call that gives stock's result."""
    x = sample()
    with torch.no_grad(), without_tf32(), fused_calls() as calls:
        assert error(run(model, x), run(stock, x)) < 1e-4
    return sum(call.activation == "silu" for call in calls)


def doubled(function):
    return lambda *args, **kwargs: 2 * function(*args, **kwargs)


PATCHES = {
    "model": (Net, "forward"),
    "block": (Block, "forward"),
    "helper": (Block, "finish"),
    "processor": (Processor, "__call__"),
    "GroupNorm": (nn.GroupNorm, "forward"),
    "Conv2d": (nn.Conv2d, "forward"),
    "private method": (nn.Conv2d, "_conv_forward"),
    "inherited method": (nn.Conv2d, "__call__"),
    "torch.group_norm": (torch, "group_norm"),
    "torch.cat": (torch, "cat"),
    "F.silu": (F, "silu"),
    "F.linear, which only we would call": (F, "linear"),
    "F.conv2d": (F, "conv2d"),
    "Tensor.float": (torch.Tensor, "float"),
}


@pytest.mark.parametrize("name", PATCHES)
@pytest.mark.parametrize("when", ["before fuse", "after a call"])
def test_patch_and_its_removal(name, when):
    stock, (owner, attribute) = prepared(Net()), PATCHES[name]
    with pytest.MonkeyPatch.context() as patch:
        if when == "after a call":
            model = fused_copy(stock, graph=True)
            assert activations(model, stock) == 2
        patch.setattr(owner, attribute, doubled(getattr(owner, attribute)))
        if when == "before fuse":
            model = fused_copy(stock, graph=True)
        activations(model, stock)
    assert activations(model, stock) == 2
    assert activations(model, stock, lambda model, x: model.forward(x)) == 2


CHANGES = {
    "class": lambda model: setattr(model, "__class__", OtherNet),
    "block's class": lambda model: setattr(model.first, "__class__", OtherBlock),
    "forward": lambda model: setattr(model, "forward", doubled(model.forward)),
    "block's forward": lambda model: setattr(model.first, "forward", doubled(model.first.forward)),
    "helper": lambda model: setattr(model.first, "finish", torch.neg),
    "private method": lambda m: setattr(m.first.conv, "_conv_forward", lambda x, *_: x),
    "weight's layout": lambda model: model.to(memory_format=torch.channels_last),
    "tied weights": lambda model: setattr(model.first.conv, "bias", model.first.norm.bias),
}


@pytest.mark.parametrize("name", CHANGES)
def test_change_of_one_module(pair, name):
    activations(*pair)
    for each in pair:
        CHANGES[name](each)
    assert activations(*pair) > 0


def test_hook_for_all_modules(pair):
    activations(*pair)
    with nn.modules.module.register_module_forward_hook(lambda _, inputs, output: output + 1):
        activations(*pair)
    assert activations(*pair) == 2


def test_replaced_attention_costs_no_fusion(monkeypatch):
    stock = Parts(lambda m, x: F.scaled_dot_product_attention(F.silu(m.norm(x)), x, x))
    monkeypatch.setattr(F, "scaled_dot_product_attention", doubled(F.scaled_dot_product_attention))
    assert activations(fused_copy(stock, graph=True), stock) == 1


def test_patch_that_calls_the_method_that_it_found(pair, monkeypatch):
    found = {each: each.forward for each in pair}
    monkeypatch.setattr(Net, "forward", lambda self, x: found[self](x) + 1)
    assert activations(*pair) == 2


@pytest.mark.parametrize("is_patched_first", [False, True])
def test_wrapper_keeps_the_function_that_it_found(pair, monkeypatch, is_patched_first):
    steps = [
        lambda: monkeypatch.setattr(Net, "forward", doubled(Net.forward)),
        lambda: [CHANGES["forward"](each) for each in pair],
    ]
    for step in steps if is_patched_first else reversed(steps):
        step()
    assert activations(*pair) == 2


@pytest.mark.parametrize("forward", [staticmethod(torch.neg), mock.Mock(side_effect=torch.neg)])
def test_forward_that_is_no_method(pair, monkeypatch, forward):
    monkeypatch.setattr(Net, "forward", forward)
    for _ in range(2):
        assert activations(*pair) == 0


class Gains:
    @classmethod
    def of(cls, x):
        return x * int(os.environ.get("GAIN", "1"))


def test_class_method_and_environment(monkeypatch):
    stock = Parts(lambda m, x: Gains.of(F.silu(m.norm(x))))
    pair = fused_copy(stock, graph=True), stock
    activations(*pair)
    monkeypatch.setenv("GAIN", "2")
    assert activations(*pair) == 1
    monkeypatch.setattr(Gains, "of", classmethod(lambda cls, x: -x))
    assert activations(*pair) == 1


def test_block_that_the_user_has_compiled_keeps_its_backend(pair):
    graphs = []
    pair[0].first.compile(backend=lambda graph, _: graphs.append(graph) or graph.forward)
    assert activations(*pair) == 1
    assert len(graphs) == 1


def test_patch_that_comes_and_goes_is_traced_once(pair, monkeypatch):
    frames, patched = torch._dynamo.utils.counters["frames"], doubled(Block.finish)
    for step in range(6):
        before = frames["total"]
        with monkeypatch.context() as patch:
            if step % 2:
                patch.setattr(Block, "finish", patched)
            assert activations(*pair) == 2
        assert frames["total"] - before == (step < 2)


def test_weights_that_are_unfrozen_later(pair):
    x = sample()
    for each in pair:
        each.requires_grad_(False)(x)
        each.requires_grad_(True)
        with without_tf32():
            each(x).square().sum().backward()
    for ours, theirs in zip(*(each.parameters() for each in pair), strict=True):
        assert ours.grad.stride() == theirs.grad.stride()
        assert error(ours.grad, theirs.grad) < 1e-3


def test_function_mode_is_applied_once(pair):
    class Shift(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            return result + 1 if function is F.silu else result

    activations(*pair)
    with Shift():
        assert activations(*pair) == 0
    with torch.device(DEVICE):
        assert activations(*pair) == 2


def by_attributes(model):
    twin = object.__new__(type(model))
    vars(twin).update(vars(model))
    return twin


COPIES = {
    "shallow": copy.copy,
    "deep": copy.deepcopy,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "attributes": by_attributes,
    "replica": lambda model: model._replicate_for_data_parallel(),
}


@pytest.mark.parametrize("name", COPIES)
def test_copy_runs_with_its_own_attributes(pair, name):
    activations(*pair)
    twins = [COPIES[name](each) for each in pair]
    for twin in twins:
        twin.gain = 3
    for method in ("__call__", "forward", "decode"):
        activations(*twins, lambda model, x: getattr(model, method)(x))  # noqa: B023
    assert activations(*pair) == 2


def test_copy_of_a_wrapper_that_forwards_attributes(pair):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["conv"])
    twins = [copy.deepcopy(peft.get_peft_model(each, config)) for each in pair]
    assert isinstance(twins[0], peft.PeftModel)
    assert activations(*twins) == 2


def test_pickle_is_stock(pair):
    activations(*pair)
    assert b"fused_groupnorm" not in pickle.dumps(pair[0])
    assert [list(vars(m)) for m in pair[0].modules()] == [list(vars(m)) for m in pair[1].modules()]


@pytest.fixture
def no_collections():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("trains", [False, True])
def test_model_and_input_are_freed_at_once(no_collections, trains):
    model, x = prepared(Net()), sample()
    report = fuse(model, graph=True)
    with torch.set_grad_enabled(trains):
        model(x)
    references = [weakref.ref(each) for each in (x, *model.modules(), *model.parameters())]
    del model, x
    assert len(report.fused) == 2
    assert [reference() for reference in references if reference() is not None] == []


def test_method_outlives_its_model(no_collections):
    stock = prepared(Net())
    model = fused_copy(stock, graph=True)
    decode, weight = model.decode, weakref.ref(model.second.conv.weight)
    model.gain = stock.gain = 3
    del model
    assert activations(decode, stock.decode) == 1
    del decode
    assert weight() is None


def test_method_passes_for_a_bound_one(pair):
    model, stock = pair
    assert inspect.signature(model.decode) == inspect.signature(stock.decode)
    wrapper = functools.wraps(model.forward)(lambda *args: None)
    assert inspect.signature(wrapper) == inspect.signature(stock.forward)
    assert (model.forward.__self__, model.forward.__name__) == (model, "forward")
    assert inspect.getsource(model.forward) == inspect.getsource(stock.forward)
    forward = model.forward
    unfuse(model)
    assert activations(forward, stock) == 0


def test_method_outlives_an_unfused_model():
    stock = prepared(Net())
    model = fused_copy(stock, graph=True)
    forward = model.forward
    unfuse(model)
    del model
    assert activations(forward, stock) == 0


def test_graphs_are_freed_with_their_model():
    model = prepared(Net())
    nn.utils.parametrizations.weight_norm(model.first.conv)
    fuse(model, graph=True)
    model(sample())
    weights = list(map(weakref.ref, model.parameters()))
    del model
    gc.collect()
    gc.collect()  # a parametrized module's class is a cycle, which the graph held until now
    assert not any(weight() is not None for weight in weights)


def test_symbolic_trace(pair):
    activations(*pair)
    ours, theirs = map(torch.fx.symbolic_trace, pair)
    assert ours.code == theirs.code


@pytest.mark.parametrize("tool", ["export", "compile", "jit.trace"])
def test_other_tracers_get_the_stock_model(pair, tool):
    model, stock = pair
    activations(model, stock)
    traced = {
        "export": lambda: torch.export.export(model, (sample(),)).module(),
        "compile": lambda: torch.compile(model, backend="eager", fullgraph=True),
        "jit.trace": lambda: torch.jit.trace(model, sample()),
    }[tool]()
    assert activations(traced, stock) == 0


@pytest.mark.skipif(torch.__version__ < "2.11", reason="its Dynamo keeps weak references")
def test_conversion_that_swaps_tensors(pair):
    activations(*pair)
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        for each in pair:
            each.double().float()
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    assert activations(*pair) == 2


@pytest.mark.parametrize("when", ["before", "after"])
def test_accelerate_prepares_and_unwraps(when):
    accelerate = pytest.importorskip("accelerate")
    stock = prepared(Net())
    model, x = copy.deepcopy(stock), sample()
    accelerator = accelerate.Accelerator(mixed_precision="bf16")
    try:
        if when == "before":
            fuse(model, graph=True)
        model, stock = accelerator.prepare(model, stock)
        report = fuse(model, graph=True)
        with fused_calls() as calls:
            assert error(model(x), stock(x)) < 2e-2
        assert ([call.activation for call in calls], report.notes) == (["silu"] * 2, [])
        pair = [accelerator.unwrap_model(each, keep_fp32_wrapper=False) for each in (model, stock)]
    finally:
        accelerate.state.AcceleratorState._reset_state(True)
    assert activations(*pair) == 2
