"""Tools and tensors that work on a stock model work on the fused one."""

import copy
import operator

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads

from fused_groupnorm import fuse

from checks import HAS_TORCHSCRIPT
from fusing import (
    DEVICE,
    assert_same_output,
    assert_same_training,
    fused_copy,
    norm_calls,
    prepared,
    randn,
    sandwich,
    with_kernels,  # noqa: F401
)
from slices import without_kernels

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def test_without_kernels_the_bits_are_stocks():
    stock, run = sandwich()
    model = fused_copy(stock)
    with without_kernels(), norm_calls() as calls:
        assert torch.equal(run(model), run(stock))
    assert not calls


@pytest.mark.parametrize("index", [0, 3, pytest.param(1, marks=pytest.mark.gpu)])
def test_float8_parameters_under_autocast(index):
    stock, run = sandwich()
    stock[index].to(torch.float8_e4m3fn)
    with torch.autocast(DEVICE, torch.bfloat16):
        calls = assert_same_output(fused_copy(stock), stock, run, limit=2e-2)
    assert len(calls) == (index != 1)


def test_per_sample_gradients():
    stock, run = sandwich()
    model = fused_copy(stock)
    for each in (stock, model):
        run(call_for_per_sample_grads(each)).square().sum().backward()
    actual, expected = ([p.grad_sample for p in each.parameters()] for each in (model, stock))
    torch.testing.assert_close(actual, expected)


def test_transforms_run_stock_code():
    stock, run = sandwich()
    with norm_calls() as calls:
        actual, expected = (
            run(torch.func.grad(lambda x, m=each: m(x).square().sum()))
            for each in (fused_copy(stock), stock)
        )
    torch.testing.assert_close(actual, expected)
    assert not calls


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("when", ["before", "after"])
def test_eager_int8_conversion(when):
    tools = pytest.importorskip("torch.ao.quantization")
    if not hasattr(torch, "quantize_per_tensor"):
        pytest.skip("this PyTorch has no quantised tensors")
    first, norm, _, last = sandwich()[0].cpu()
    stock = nn.Sequential(tools.QuantStub(), first, norm, nn.ReLU(), last, tools.DeQuantStub())
    model = fused_copy(stock) if when == "before" else copy.deepcopy(stock)
    input = torch.randn(2, 3, 8, 6)
    for each in (stock, model):
        each.qconfig = tools.get_default_qconfig(torch.backends.quantized.engine)
        tools.prepare(each.eval(), inplace=True)
        with without_kernels():
            each(input)
        tools.convert(each, inplace=True)
    if when == "after":
        fuse(model)
    assert torch.equal(model(input), stock(input))


def test_fx_sees_the_children():
    stock, run = sandwich()
    traced, expected = map(torch.fx.symbolic_trace, (fused_copy(stock), stock))
    nodes = ([(n.op, n.target) for n in each.graph.nodes] for each in (traced, expected))
    assert operator.eq(*nodes)
    assert assert_same_training(traced, stock, run) == [{}]


class Masked(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, input, mask):
        return self.inner(input[mask])


@pytest.mark.parametrize("tool", ["export", "strict export", "compile"])
def test_batch_that_depends_on_data(tool):
    stock = prepared(Masked(nn.Sequential(nn.GroupNorm(2, 8), nn.SiLU())))
    model, input = fused_copy(stock), randn(4, 8, 5, 4)
    example, other = torch.tensor([[1, 0, 1, 1], [0, 1, 1, 0]], device=DEVICE).bool()
    if tool == "compile":
        torch.compiler.reset()
        traced = torch.compile(model, backend="aot_eager", fullgraph=True)
    else:
        traced = torch.export.export(model, (input, example), strict=tool != "export").module()
        assert "fused_groupnorm." not in traced.code
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        torch.testing.assert_close(traced(input, other), stock(input, other))


@pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this PyTorch has no torch.jit.script")
def test_torchscript():
    stock, run = sandwich()
    model = fused_copy(stock)
    for compiled in (torch.jit.script(model), run(lambda input: torch.jit.trace(model, input))):
        assert not assert_same_output(compiled, stock, run)
    assert set(*assert_same_output(model, stock, run)) == {"activation", "add"}


def test_classes_are_found_in_tables_of_stock_ones():
    model = fused_copy(sandwich()[0])
    assert {nn.GroupNorm: "norm"}[type(model[1])] == "norm"
    assert type(model[1]) is not nn.GroupNorm
    assert type(model[1]) not in (nn.Sequential, nn.LayerNorm, None)


class Negating(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        output = super().__torch_function__(func, types, args, kwargs)
        return -output if func is F.group_norm else output


def test_tensor_subclass_sees_stock_calls():
    stock, run = sandwich()
    subclassed = lambda model: run(lambda input: model(input.as_subclass(Negating)))  # noqa: E731
    assert not assert_same_output(fused_copy(stock), stock, subclassed)


def test_monai_tensors_get_the_kernel(launches):
    meta_tensor = pytest.importorskip("monai.data").MetaTensor
    stock, run = sandwich()
    model = fused_copy(stock)
    assert_same_training(model, stock, lambda m: run(lambda x: m(meta_tensor(x, meta={"a": 1}))))
    assert len(launches) == 2
    assert run(lambda x: model(meta_tensor(x, meta={"a": 1}))).meta["a"] == 1


def test_parametrization_runs_once_per_call():
    stock, run = sandwich()
    model = fused_copy(stock)
    for each in (stock, model):
        nn.utils.parametrize.register_parametrization(each[1], "weight", nn.Dropout(0.5))
        each.train()
    assert assert_same_training(model, stock, run) == [{}]
