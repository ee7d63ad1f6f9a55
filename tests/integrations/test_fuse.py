"""`fuse` and `unfuse` on models made of PyTorch's own modules."""

import copy
import functools
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn

from fused_groupnorm import GroupNormSiLU, fuse, unfuse

from checks import HAS_TORCHSCRIPT
from fusing import (
    DEVICE,
    assert_same_output,
    assert_same_training,
    classes,
    compiled_options,
    dummy_group,
    fused_copy,
    norm_calls,
    prepared,
    randn,
    with_kernels,  # noqa: F401
)


def block(activation=None, rank=2, **options):
    conv = getattr(nn, f"Conv{rank}d")
    layers = nn.GroupNorm(2, 8), activation or nn.SiLU(), nn.Dropout(0.5), conv(8, 4, 1)
    model = nn.Sequential(conv(3, 8, 3, padding=1, **options), *layers)
    input = randn(2, 3, *(5, 4, 3)[:rank])
    return prepared(model), lambda model: model(input)


class Doubled(nn.GroupNorm):
    def forward(self, input):
        return 2 * super().forward(input)


@pytest.mark.parametrize(
    ("activation", "name"),
    [
        (nn.SiLU(), "silu"),
        (nn.ReLU(inplace=True), "relu"),
        (nn.GELU(), "gelu"),
        (nn.GELU("tanh"), "gelu_tanh"),
        (nn.Mish(), "mish"),
        (nn.Tanh(), None),
        (type("Leaky", (nn.ReLU,), {"forward": lambda _, x: x.clamp(min=-0.1)})(), None),
    ],
)
def test_activations(activation, name):
    stock, run = block(activation)
    model = copy.deepcopy(stock)
    report = fuse(model)
    (call,) = assert_same_training(model, stock, run)
    assert call.get("activation") == name
    assert list(report.fused if name else report.norm_only) == ["1"]


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("options", [{}, {"bias": False}, {"padding_mode": "reflect"}], ids=str)
def test_bias_is_folded(rank, options):
    stock, run = block(rank=rank, **options)
    (call,) = assert_same_training(fused_copy(stock), stock, run)
    assert ("add" in call) == options.get("bias", True)


def test_launches_a_kernel(device, launches):
    stock = prepared(nn.Sequential(nn.GroupNorm(2, 8), nn.SiLU()))
    input = randn(2, 8, 6, 4)
    assert_same_output(fused_copy(stock), stock, lambda model: model(input))
    assert len(launches) == 1


def test_state_is_untouched_and_unfuse_restores_everything():
    model, _ = block()

    def state():
        return classes(model), [set(vars(m)) for m in model.modules()], model[0].weight.stride()

    before, parameters, keys = state(), list(model.parameters()), list(model.state_dict())
    first = fuse(model, channels_last=True, process_group=dummy_group())
    once = state()
    assert model[0].weight.is_contiguous(memory_format=torch.channels_last)
    assert fuse(model, channels_last=True) == first
    assert state() == once != before
    assert list(model.state_dict()) == keys
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    for _ in range(2):
        unfuse(model)
        assert state() == before


def test_unfuse_keeps_a_layout_that_the_user_chose():
    model = block()[0].to(memory_format=torch.channels_last)
    fuse(model, channels_last=True)
    unfuse(model)
    assert not model[0].weight.is_contiguous()


def test_fuses_only_within_one_call_of_the_container():
    stock, _ = block()
    model, input = fused_copy(stock), randn(2, 3, 5, 4)
    (call,) = assert_same_training(model, stock, lambda m: m[2:](m[:2](input) * 3 - 1))
    assert set(call) == {"add"}
    (call,) = assert_same_training(model, stock, lambda m: m[1](m[0](input)))
    assert not call


def test_container_edited_after_fusing():
    stock, run = block()
    model = fused_copy(stock)
    for each in (stock, model):
        each.insert(2, nn.Softsign())
    (call,) = assert_same_training(model, stock, run)
    assert "activation" not in call


def test_active_dropout_runs():
    stock, run = block()
    assert_same_training(fused_copy(stock).train(), stock.train(), run)


def test_report():
    model = nn.ModuleDict(
        {"a": block()[0], "b": nn.GroupNorm(2, 8), "c": Doubled(2, 8), "d": GroupNormSiLU(2, 8)}
    )
    report = fuse(model)
    assert [list(report.fused), list(report.norm_only), list(report.skipped)] == [
        ["a.1"],
        ["b", "c"],
        ["d"],
    ]
    for text in ("silu in Sequential", "a.1", "Doubled.forward runs", "Skipped: 1"):
        assert text in str(report)
    assert not report.notes


@pytest.mark.parametrize(
    ("layers", "notes"),
    [
        ([nn.Conv2d(2, 2, 3)], ["no GroupNorm was found", "not applied to the model: none of"]),
        ([nn.Conv2d(2, 2, 3), GroupNormSiLU(1, 2)], ["every GroupNorm was skipped", "not applied"]),
        ([nn.Conv1d(2, 2, 3), nn.GroupNorm(1, 2)], ["it has no 2-D or 3-D convolution"]),
        (
            [nn.utils.parametrizations.weight_norm(nn.Conv2d(2, 2, 3)), nn.GroupNorm(1, 2)],
            ["in 1 convolution(s): their weights are parametrized"],
        ),
    ],
)
def test_report_says_what_was_left_undone(layers, notes):
    report = fuse(nn.Sequential(*layers), channels_last=True)
    assert len(report.notes) == len(notes)
    assert all(note in str(report) for note in notes)


@pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this PyTorch has no torch.jit.script")
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_scripted_norm_is_reported():
    report = fuse(nn.Sequential(torch.jit.script(nn.GroupNorm(1, 2))))
    assert "TorchScript" in report.skipped["0"]


@pytest.mark.filterwarnings("ignore:Full backward hook is firing")
@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
@pytest.mark.parametrize("index", range(4))
def test_hooks_see_stock_values(kind, index):
    stock, run = block()
    model, seen = fused_copy(stock), []

    def hook(_, *values):
        seen.append(values[-1])

    handles = [getattr(m[index], f"register_{kind}_hook")(hook) for m in (stock, model)]
    assert_same_training(model, stock, run)
    expected, actual = seen
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    for handle in handles:
        handle.remove()
    assert set(*assert_same_output(model, stock, run)) == {"activation", "add"}


def test_global_hook_sees_every_module():
    stock, run = block()
    model, seen = fused_copy(stock), []
    with nn.modules.module.register_module_forward_hook(lambda m, *_: seen.append(m)):
        run(model)
    assert seen == [*model, model]


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("target", ["class", "instance"])
@pytest.mark.parametrize("index", [None, 0, 1, 2], ids=["container", "conv", "norm", "activation"])
def test_monkey_patches_are_obeyed(monkeypatch, when, target, index):
    stock, run = block()
    model = copy.deepcopy(stock)

    def patch(holder):
        forward = holder.forward
        monkeypatch.setattr(holder, "forward", functools.wraps(forward)(lambda *a: forward(*a) * 2))

    if when == "after":
        fuse(model)
    victims = [each if index is None else each[index] for each in (stock, model)]
    for holder in victims if target == "instance" else [type(victims[0])]:
        patch(holder)
    if when == "before":
        assert bool(fuse(model).fused) == (index == 0)
    assert_same_training(model, stock, run)
    unfuse(model)
    assert_same_training(model, stock, run)


def test_parametrized_convolution_keeps_its_bias():
    stock, run = block()
    model = fused_copy(stock)
    for each in (stock, model):
        nn.utils.parametrize.register_parametrization(each[0], "bias", nn.Softplus())
    assert set(*assert_same_training(model, stock, run)) == {"activation"}


def test_unfuse_refuses_a_class_changed_again():
    model = fused_copy(block()[0])
    nn.utils.parametrize.register_parametrization(model[1], "weight", nn.Softplus())
    with pytest.raises(ValueError, match="cannot unfuse 1: its class was changed again"):
        unfuse(model)
    assert type(model) is not nn.Sequential


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_are_fused_and_independent(duplicate):
    stock, run = block()
    model = fused_copy(stock)
    twin = duplicate(model)
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    assert set(*assert_same_training(twin, stock, run)) == {"activation", "add"}


def test_names_that_pickles_hold():
    data = pickle.dumps(fused_copy(block()[0]), protocol=2)
    assert b"fused_groupnorm.integrations.sequential\nSequential" in data
    assert b"fused_groupnorm.integrations.norm\nGroupNorm" in data


@pytest.mark.parametrize(("stop", "is_half"), [(None, True), (3, False)])
def test_autocast_writes_half_only_for_a_convolution(stop, is_half):
    stock = block()[0][1:stop]
    input = randn(2, 8, 5, 4)
    with torch.autocast(DEVICE, torch.bfloat16):
        (call,) = assert_same_output(fused_copy(stock), stock, lambda m: m(input), limit=1e-2)
    assert call.get("out_dtype") == (torch.bfloat16 if is_half else None)


def test_compile():
    stock, run = block()
    assert set(*compiled_options(fused_copy(stock), stock, run)) == {"activation", "add"}


def test_sliced_under_compile():
    class Sliced(nn.Module):
        def __init__(self, layers):
            super().__init__()
            self.layers = layers

        def forward(self, input):
            return self.layers[3:](-self.layers[:3](input))

    layers, run = block()
    stock = Sliced(layers)
    torch.compiler.reset()
    compiled = torch.compile(fused_copy(stock), backend="eager")
    assert set(*assert_same_output(compiled, stock, run)) == {"activation", "add"}


def test_export_and_fx():
    stock, _ = block()
    model, input = fused_copy(stock), randn(2, 3, 5, 4)
    for traced in (torch.export.export(model, (input,)).module(), torch.fx.symbolic_trace(model)):
        assert_same_output(traced, stock, lambda m: m(input))


def test_process_group_reaches_every_norm():
    model, run = block()
    group = dummy_group()
    fuse(model, process_group=group)
    with norm_calls() as calls:
        run(model)
        model[1](randn(2, 8, 3))
    assert [call["process_group"] for call in calls] == [group, group]


@pytest.mark.parametrize("obstacle", [Doubled, GroupNormSiLU])
def test_process_group_refuses_before_changing_anything(obstacle):
    model = nn.Sequential(nn.GroupNorm(2, 8), obstacle(2, 8))
    before = classes(model)
    with pytest.raises(ValueError, match="process_group cannot reach 1"):
        fuse(model, process_group=dummy_group())
    with pytest.raises(TypeError, match=r"must be a torch.distributed.ProcessGroup .* 'nccl'"):
        fuse(model, process_group="nccl")
    assert classes(model) == before


@pytest.mark.parametrize("patched", [(nn.GroupNorm, "forward"), (nn.functional, "group_norm")])
def test_process_group_refuses_a_later_patch(monkeypatch, patched):
    model, run = block()
    fuse(model, process_group=dummy_group())
    monkeypatch.setattr(*patched, lambda *_: None)
    with pytest.raises(RuntimeError, match="cannot honour process_group"):
        run(model)


@pytest.mark.parametrize("function", [fuse, unfuse])
def test_not_a_model(function):
    with pytest.raises(TypeError, match="or a diffusers pipeline, not dict"):
        function({})


def test_other_libraries_are_not_imported():
    program = """
import sys, torch, fused_groupnorm
assert fused_groupnorm.fuse(torch.nn.Sequential(torch.nn.GroupNorm(1, 2), torch.nn.SiLU())).fused
assert not {"accelerate", "diffusers", "timm"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
