"""What the tests of `fuse` share."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
from torch import nn

from fused_groupnorm import compat, fuse
from fused_groupnorm.integrations import norm

from checks import in_layout
from hardware import HAS_GPU

DEVICE = "cuda" if HAS_GPU else "cpu"


def randn(*shape):
    return torch.randn(*shape).to(DEVICE)  # the same numbers with and without a GPU


def prepared(model):
    """On the test device, and with norms that a wrong weight or bias would show in."""
    for module in model.modules():
        if isinstance(module, nn.GroupNorm) and module.affine:
            nn.init.normal_(module.weight, 1, 0.2)
            nn.init.normal_(module.bias, 0, 0.2)
    return model.to(DEVICE).eval()


@pytest.fixture(autouse=True)
def with_kernels(device):
    """Imported by a test module. Without a GPU, fused models run stock code unless this is on."""


def sandwich(*more, layout="contiguous"):
    """A norm and its activation between two convolutions, and a function that runs it or a copy."""
    layers = nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 4, 3)
    input = in_layout(randn(2, 3, 8, 6), layout)
    return prepared(nn.Sequential(*layers, *more)), lambda model: model(input)


def as_on_cuda(stock):
    """Has a stock model's norms return the layout that they would on a GPU."""
    if not (HAS_GPU or compat.STOCK_NORM_KEEPS_LAYOUT):
        for module in stock.modules():
            if isinstance(module, nn.GroupNorm):
                module.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())
    return stock


def dummy_group():
    return torch.distributed.ProcessGroup(0, 1)


def classes(model):
    """By identity, since a fused module's class is equal to the stock one."""
    return [id(type(module)) for module in model.modules()]


def fused_copy(model, **options):
    model = copy.deepcopy(model)
    fuse(model, **options)
    return model


@contextlib.contextmanager
def norm_calls():
    """Gives a list of the options, other than None, of each call that reaches `group_norm`."""
    calls, group_norm = [], norm.group_norm

    def record(*arguments, **options):
        calls.append({name: value for name, value in options.items() if value is not None})
        options.pop("process_group", None)  # the tests pass a dummy
        return group_norm(*arguments, **options)

    with mock.patch.object(norm, "group_norm", record):
        yield calls


def count(calls, option):
    return sum(option in call for call in calls)


def without_tf32():
    return torch.backends.cudnn.flags(enabled=True, allow_tf32=False)


def error(actual, expected):
    assert actual.shape == expected.shape
    assert actual.dtype == expected.dtype
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def output_and_gradients(model, run):
    model.zero_grad()
    torch.manual_seed(1)
    with without_tf32():
        output = run(model)
        weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(2))
        (output * weights.to(output)).sum().backward()
    return output, {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_same_training(model, stock, run, limit=1e-3):
    """Compares the output and each gradient. Returns the model's calls of `group_norm`."""
    expected, expected_gradients = output_and_gradients(stock, run)
    with norm_calls() as calls:
        output, gradients = output_and_gradients(model, run)
    assert error(output, expected) < limit
    assert gradients.keys() == expected_gradients.keys()
    # A bias before a norm can have a gradient that is zero but for rounding.
    floor = max(gradient.norm() for gradient in expected_gradients.values()) / 100
    for name, gradient in expected_gradients.items():
        assert (gradients[name] - gradient).norm() < limit * (gradient.norm() + floor), name
    return calls


def assert_same_output(model, stock, run, limit=1e-4):
    """Returns the model's calls of `group_norm`."""
    with torch.no_grad(), without_tf32():
        torch.manual_seed(1)
        expected = run(stock)
        torch.manual_seed(1)
        with norm_calls() as calls:
            assert error(run(model), expected) < limit
    return calls


def compiled_options(model, stock, run):
    """Compiles without a graph break, compares, and returns the options that were traced."""
    torch.compiler.reset()
    with torch.no_grad(), without_tf32(), norm_calls() as calls:
        output = run(torch.compile(model, backend="eager", fullgraph=True))
        assert error(output, run(stock)) < 1e-4
    return calls
