"""Norms with a forward of their own, in the idioms of research code and of ComfyUI."""

import abc
import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fused_groupnorm import fuse, unfuse

from fusing import (
    as_on_cuda,
    assert_same_output,
    assert_same_training,
    compiled_options,
    fused_copy,
    prepared,
    randn,
    with_kernels,  # noqa: F401
)


class InFloat32(nn.GroupNorm):
    def forward(self, x):
        return super().forward(x.float()).type(x.dtype)


class Patched(nn.GroupNorm, metaclass=abc.ABCMeta):
    def forward(self, *args, **kwargs):
        return self.with_patches(*args, **kwargs)

    def with_patches(self, input):
        self.calls = getattr(self, "calls", 0) + 1
        return F.group_norm(input, self.num_groups, bias=self.bias, weight=2 * self.weight, eps=0.1)


class PerFrame(nn.GroupNorm):
    def forward(self, input, *, gain=3):
        frames = input.transpose(1, 2).flatten(0, 1)
        return gain * torch.group_norm(frames, self.num_groups, self.weight, self.bias)


class Activated(nn.GroupNorm):
    """Its attributes have names that our own modules use."""

    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.activation, self.process_group = nn.SiLU(), "its own"

    def forward(self, input):
        return self.activation(super().forward(input))


class Inherited(nn.GroupNorm):
    def __reduce__(self):
        return type(self), (self.num_groups, self.num_channels), self.__dict__


class NoSubclass(nn.Module):
    def __init__(self, groups, channels):
        super().__init__()
        self.groups, self.weight = groups, nn.Parameter(torch.randn(channels))

    def forward(self, x):
        return torch.nn.functional.group_norm(x, num_groups=self.groups, weight=self.weight)


every_class = pytest.mark.parametrize(
    "cls", [InFloat32, Patched, PerFrame, Activated, Inherited, NoSubclass]
)


def layer(cls):
    input = randn(2, 8, 6, 4)
    return prepared(cls(2, 8)), lambda model: model(input)


@every_class
def test_gets_the_kernel(launches, cls):
    stock, run = layer(cls)
    model = copy.deepcopy(stock)
    assert list(fuse(model).norm_only) == [""]
    assert_same_training(model, stock, run)
    assert len(launches) == 2
    unfuse(model)
    assert type(model) is cls
    assert vars(model).keys() == vars(stock).keys()
    assert not assert_same_output(model, stock, run)


@every_class
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies(cls, duplicate):
    stock, run = layer(cls)
    assert assert_same_output(duplicate(fused_copy(stock)), stock, run) == [{}]


@every_class
def test_compile(cls):
    stock, run = layer(cls)
    assert compiled_options(fused_copy(stock), stock, run) == [{}]


@pytest.mark.parametrize("cls", [Activated, NoSubclass])
def test_fx_and_export(cls):
    stock, run = layer(cls)
    model = fused_copy(stock)
    exported = run(lambda input: torch.export.export(model, (input,))).module()
    for traced in (torch.fx.symbolic_trace(model), exported):
        assert not assert_same_output(traced, stock, run)


def test_layout_is_stocks():
    stock = layer(InFloat32)[0]
    input = randn(2, 8, 6, 4).contiguous(memory_format=torch.channels_last)
    assert fused_copy(stock)(input).stride() == as_on_cuda(stock)(input).stride()


def test_nothing_is_caught_after_the_call(launches):
    stock, run = layer(InFloat32)
    model = fused_copy(stock)
    run(model)
    with pytest.raises(RuntimeError, match="divisible"):
        model(randn(2, 7, 3))
    run(stock)
    assert len(launches) == 1


@pytest.mark.parametrize("name", ["group_norm", "silu"])
def test_replaced_function_runs_once(monkeypatch, name):
    stock, run = layer(Activated)
    model, original = fused_copy(stock), getattr(F, name)
    monkeypatch.setattr(F, name, lambda *a, **k: 2 * original(*a, **k))
    assert not assert_same_output(model, stock, run)


def test_classes_that_cannot_be_rewritten():
    class Final(nn.GroupNorm):
        def __init_subclass__(cls):
            raise TypeError("it is final")

    parametrized = nn.GroupNorm(2, 8)
    nn.utils.parametrize.register_parametrization(parametrized, "weight", nn.Softplus())
    report = fuse(nn.ModuleList([Final(2, 8), parametrized]))
    assert "it is final" in report.skipped["0"]
    assert "parametrized" in report.skipped["1"]
    nn.utils.parametrize.remove_parametrizations(parametrized, "weight")
