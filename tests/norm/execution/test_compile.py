"""torch.compile, and the other ways in which PyTorch sees the registered op."""

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._subclasses import FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

from fused_groupnorm import GroupNormSiLU, group_norm_silu
from fused_groupnorm.norm.execution.ops import backward_op, forward_op, infer_op
from fused_groupnorm.norm.spec.operands import Operands

from checks import FULL, check, make, operands, results, trainable, unfused

SHAPE = (3, 8, 5, 4)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def assert_same_as_eager(compiled, input, weight, bias):
    arguments = input, 2, weight, bias, torch.randn_like(input)
    ours, eager = results(compiled, *arguments), results(group_norm_silu, *arguments)
    torch.testing.assert_close(ours, eager, rtol=0, atol=0, check_stride=True)


@pytest.mark.parametrize("dynamic", [False, True])
def test_graphs_hold_our_ops(device, layout, dynamic):
    graphs = []

    def record(graph, _):
        graphs.append({node.target for node in graph.graph.nodes})
        return torch._functorch.aot_autograd.make_boxed_func(graph)

    backend = aot_autograd(fw_compiler=record)
    compiled = torch.compile(group_norm_silu, backend=backend, fullgraph=True, dynamic=dynamic)
    for shape in [SHAPE, (5, 8, 7, 6), (6, 8, 9, 3)]:
        assert_same_as_eager(compiled, *make(shape, device, layout=layout))
    assert len(graphs) == (2 if dynamic else 6)
    assert all(forward_op in graph for graph in graphs[::2])
    assert all(backward_op in graph for graph in graphs[1::2])


@pytest.mark.parametrize("dynamic", [False, True])
def test_inductor(device, launches, layout, dynamic):
    compiled = torch.compile(group_norm_silu, fullgraph=True, dynamic=dynamic)
    assert_same_as_eager(compiled, *make(SHAPE, device, layout=layout))
    assert len(launches) == 4


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_compiled_model_trains(device, launches, layout, mode):
    model = torch.nn.Sequential(torch.nn.Conv2d(8, 64, 1), GroupNormSiLU(8, 64)).to(device)
    if layout == "channels_last":
        model.to(memory_format=torch.channels_last)
    compiled = torch.compile(model, fullgraph=True, mode=mode)
    for _ in range(4):  # reduce-overhead warms up, records, then replays
        input, _, _ = make((2, 8, 96, 96), device, layout=layout)
        outcomes = []
        for candidate in (compiled, model):
            model.zero_grad()
            with torch.autocast("cuda", torch.bfloat16):
                output = candidate(input)
            output.square().mean().backward()
            outcomes.append((output.detach().clone(), model[1].weight.grad.clone()))
        torch.testing.assert_close(*outcomes, rtol=0.05, atol=0.05)
    assert len(launches) < 16 if mode == "reduce-overhead" else len(launches) == 16


def test_inductor_without_gradients_and_then_with(device, launches, layout):
    compiled = torch.compile(group_norm_silu, fullgraph=True)
    input, weight, bias = make(SHAPE, device, layout=layout)
    outputs = (function(input, 2, weight, bias) for function in (compiled, group_norm_silu))
    torch.testing.assert_close(*outputs, rtol=0, atol=0, check_stride=True)
    assert_same_as_eager(compiled, input, weight, bias)
    assert len(launches) == 6


def test_fallback_compiles_whole():
    compiled = torch.compile(group_norm_silu, backend="aot_eager", fullgraph=True)
    input, weight, bias = make(SHAPE, "cpu", layout="channels_last")
    output, *_ = check(input, 2, weight, bias, function=compiled)
    assert output.stride() == input.stride()


def test_transform_inside_compile(device):
    def slope(function):
        return torch.func.grad(lambda x: function(x, 2).square().sum())

    input = torch.randn(SHAPE, device=device)
    compiled = torch.compile(slope(group_norm_silu), backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(input), slope(unfused)(input))


@pytest.mark.parametrize("kind", ["bare", "terms", "residual", "full-size", "rms"])
def test_opcheck(device, layout, kind):
    small = dict.fromkeys(("add", "scale", "shift"), (3, 8, 1, 1))
    others = {
        "terms": small,
        "residual": small | {"residual": FULL},
        "full-size": dict.fromkeys(small, FULL),
        "rms": {"add": (8, 1, 1)},
    }
    tensors = operands(device, layout, shape=SHAPE, **others.get(kind, {}))
    given = Operands(**tensors) if kind in others else Operands(tensors["input"])
    options = (
        1 if kind == "rms" else 2,
        1e-5,
        "leaky_relu",
        0.2,
        "rms" if kind == "rms" else "group",
    )
    result = torch.float32, *(([1, 2], "reflect") if kind == "residual" else ([], "constant"))
    forward = torch.library.opcheck(forward_op, (*options, *result, *trainable(*given)))
    infer = torch.library.opcheck(infer_op, (*options, *result, *given))

    _, total, statistics = forward_op(*options, *result, *given)
    needs = [tensor is not None and name != "bias" for name, tensor in given._asdict().items()]
    summed = (total.cos(), torch.bfloat16) if kind == "residual" else (None, None)
    saved = given._replace(input=total, residual=None) if kind == "residual" else given
    arguments = *options, given.input.sin(), *summed, statistics, needs, *saved
    backward = torch.library.opcheck(backward_op, arguments)
    assert {*infer.values(), *forward.values(), *backward.values()} == {"SUCCESS"}


def test_fake_and_meta_tensors(device, launches, layout):
    input, weight, bias = make(SHAPE, device, torch.bfloat16, layout)
    with FakeTensorMode() as mode:
        fakes = [mode.from_tensor(t) for t in (input, weight, bias)]
        fake = results(group_norm_silu, fakes[0], 2, *fakes[1:], fakes[0])
    metas = [t.to("meta") for t in (input, weight, bias)]
    meta = results(group_norm_silu, metas[0], 2, *metas[1:], metas[0])
    assert not launches
    for output in (fake[0], fake[1], meta[0]):
        assert (output.shape, output.stride(), output.dtype) == (SHAPE, input.stride(), input.dtype)


def test_dispatch_modes_see_the_ops(device):
    seen = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **(kwargs or {}))

    with Watch():
        check(torch.randn(SHAPE, device=device), 2)
    assert seen.count(forward_op) == seen.count(backward_op) == 1


def test_wrapper_subclass(device):
    first, second = (torch.randn(SHAPE, device=device) for _ in range(2))
    output = group_norm_silu(TwoTensor(first, second), 2)
    torch.testing.assert_close((output.a, output.b), (unfused(first, 2), unfused(second, 2)))
