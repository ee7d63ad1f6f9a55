"""Whatever users replace or hook, at any time, a fused model obeys as the stock one does."""

import contextlib
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import fused_groupnorm
from fused_groupnorm import recomputation
from fused_groupnorm.integrations import sequential
from fused_groupnorm.jit import compiler, devices
from fused_groupnorm.jit.errors import KernelError

from fusing import (
    assert_same_output,
    assert_same_training,
    fused_copy,
    output_and_gradients,
    sandwich,
    with_kernels,  # noqa: F401
)

OPEN_DEVICE = devices.open_device.__wrapped__


def tiling(conv, input, weight, bias):
    return F.conv2d(F.pad(input, (1, 1, 1, 1), "circular"), weight, conv.bias)


@pytest.mark.parametrize("target", ["instance", "class"])
def test_convolution_that_reads_its_own_bias(monkeypatch, target):
    stock, run = sandwich()
    model = fused_copy(stock)
    if target == "class":
        monkeypatch.setattr(nn.Conv2d, "_conv_forward", tiling)
    else:
        for each in (stock, model):
            each[0]._conv_forward = tiling.__get__(each[0])
    assert assert_same_training(model, stock, run) == [{"activation": "silu"}]


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(
    ("owner", "name"),
    [
        *((F, name) for name in ("group_norm", "silu", "conv2d")),
        *((nn.Module, name) for name in ("__call__", "_call_impl")),
        (torch, "group_norm"),
    ],
)
def test_replaced_function(monkeypatch, owner, name, when):
    stock, run = sandwich()
    model, original = fused_copy(stock), getattr(owner, name)
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, lambda *a, **k: original(*a, **k).sin())
        assert_same_training(fused_copy(stock) if when == "before" else model, stock, run)
    assert set(*assert_same_training(model, stock, run)) == {"activation", "add"}


def test_function_replaced_before_our_import():
    program = """
import functools, torch, torch.nn.functional as F
from torch import nn
norm, silu = F.group_norm, F.silu
F.group_norm = functools.wraps(norm)(lambda *a: 2 * norm(*a))
F.silu = F.mish
import fused_groupnorm
model = nn.Sequential(nn.GroupNorm(1, 2), nn.SiLU())
assert "was replaced" in fused_groupnorm.fuse(model).skipped["0"]
F.group_norm = norm
assert fused_groupnorm.fuse(model).norm_only
F.silu = silu
assert fused_groupnorm.fuse(model).fused
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_pytorchs_function_replaced_by_ours(monkeypatch, launches):
    stock, run = sandwich()
    model, expected = fused_copy(stock), run(stock)
    monkeypatch.setattr(F, "group_norm", fused_groupnorm.group_norm)
    torch.testing.assert_close(run(model), expected, rtol=2e-3, atol=2e-3)
    assert len(launches) == 1


class FunctionMode(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        output = func(*args, **(kwargs or {}))
        return output + 1 if func is F.group_norm else output


class DispatchMode(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        output = op(*args, **(kwargs or {}))
        return output + 1 if op is torch.ops.aten.silu.default else output


@pytest.mark.parametrize("mode", [FunctionMode, DispatchMode])
def test_mode_that_changes_an_op(mode):
    stock, run = sandwich()
    model = fused_copy(stock)
    with mode():
        assert not assert_same_output(model, stock, run)


def test_default_device_costs_no_kernel(device, launches):
    stock, run = sandwich()
    model = fused_copy(stock)
    with torch.device(device):
        assert_same_output(model, stock, run)
    assert len(launches) == 1


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("index", [1, 2, 3])
def test_hook_put_on_once_the_bias_is_left_out(device, monkeypatch, index, autocast):
    stock, run = sandwich()
    model, seen, convolve = fused_copy(stock), [], sequential.convolve_for

    def convolve_then_hook(*arguments):
        output, bias = convolve(*arguments)
        if bias is not None:  # as another thread might
            model[index].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
        return output, bias

    monkeypatch.setattr(sequential, "convolve_for", convolve_then_hook)
    stock[index].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        assert_same_output(model, stock, run, limit=2e-2 if autocast else 1e-4)
    expected, actual = seen
    torch.testing.assert_close(actual, expected, rtol=3e-2, atol=3e-2)


@pytest.mark.skipif(torch.__version__ < (2, 8), reason="PyTorch does not show its checkpoints")
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("hooked_in", ["forward", "backward"])
@pytest.mark.parametrize("index", [0, 1, 2, "mode"])
def test_hook_that_a_checkpoint_meets_in_one_pass_only(index, hooked_in, nested):
    stock, run = sandwich()
    model = fused_copy(stock)

    def watched(is_on):
        if not is_on:
            return contextlib.nullcontext()
        if index == "mode":
            return type("Watcher", (TorchFunctionMode,), {"__torch_function__": watch})()
        return model[index].register_forward_hook(lambda *_: None)

    def watch(_, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))

    def checkpointed(function):
        return lambda input: checkpoint(function, input, use_reentrant=False)

    def two_calls(model):
        function = checkpointed(checkpointed(model) if nested else model)
        with watched(hooked_in == "forward"):
            first = run(function)
        output = first + run(function)
        stack.enter_context(watched(hooked_in == "backward"))
        return output

    expected = output_and_gradients(stock, lambda m: run(m) + run(m))
    with contextlib.ExitStack() as stack:
        actual = output_and_gradients(model, two_calls)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)
    del actual
    assert not recomputation._logs, "the record outlived its checkpoint"


@pytest.mark.filterwarnings("ignore:fused_groupnorm is using")
def test_stock_code_runs_once_the_device_has_failed(monkeypatch):
    def no_nvrtc():
        raise KernelError("NVRTC is missing")

    monkeypatch.delenv("FUSED_GROUPNORM_STRICT")
    monkeypatch.setattr(devices, "open_device", OPEN_DEVICE)
    monkeypatch.setattr(compiler, "nvrtc_version", no_nvrtc)
    stock, run = sandwich()
    model = fused_copy(stock)
    assert len(assert_same_training(model, stock, run)) == 1
    assert not assert_same_training(model, stock, run)
