"""What the tests of the graph pass share."""

import contextlib
import copy
import operator
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fused_groupnorm.graph import backend
from fused_groupnorm.graph.analysis import calls
from fused_groupnorm.graph.ops import norm_ops
from fused_groupnorm.norm.execution import dispatch
from fused_groupnorm.norm.spec.operands import Operands, given

import cpu_as_gpu
from fusing import DEVICE, without_tf32
from hardware import HAS_GPU


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


@pytest.fixture
def any_kernel(monkeypatch):
    """The kernels on a GPU. Elsewhere PyTorch's ops stand in, as the simulator compiles slowly."""
    if not HAS_GPU:
        cpu_as_gpu.install(monkeypatch.setattr)


@contextlib.contextmanager
def fused_calls():
    """Gives a list that describes each of our norms that runs."""
    found, forward, keeping = [], dispatch.Call.forward, norm_ops._keeping_frames

    def note(operands, activation, form, output, has_kernel):
        found.append(
            SimpleNamespace(
                activation=activation,
                terms=set(given(operands)) - {"input", "weight", "bias"},
                dtypes=(operands.input.dtype, output.dtype),
                form=form,
                is_channels_last=not output.is_contiguous(),
                has_kernel=has_kernel,
            )
        )

    def record(call, operands, *rest):
        output = forward(call, operands, *rest)
        note(Operands(*operands), call.activation.name, call.form, output, call.kernels is not None)
        return output

    def record_keeping(operands, options, form, *rest):  # which goes straight to the kernel
        if results := keeping(operands, options, form, *rest):
            note(operands, options[2][0], form, results[0], True)
        return results

    with (
        mock.patch.object(dispatch.Call, "forward", record),
        mock.patch.object(norm_ops, "_keeping_frames", record_keeping),
    ):
        yield found


class Parts(nn.Module):
    """Layers for a function of `(parts, x)` to use, on tensors of 8 channels."""

    def __init__(self, function, rank=2):
        super().__init__()
        torch.manual_seed(0)
        self.function, conv = function, getattr(nn, f"Conv{rank}d")
        self.first, self.second, self.third = (conv(8, 8, 3, padding=1) for _ in range(3))
        self.shortcut = conv(8, 8, 1)
        self.norm, self.other_norm = nn.GroupNorm(2, 8), nn.GroupNorm(2, 8)
        self.weight, self.bias = self.norm.weight, self.norm.bias
        self.scale, self.shift = (nn.Parameter(torch.randn(2, 8, *[1] * rank)) for _ in range(2))
        for norm in (self.norm, self.other_norm):
            nn.init.normal_(norm.weight, 1, 0.2)
            nn.init.normal_(norm.bias, 0, 0.2)
        self.to(DEVICE)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def sample(*spatial, dtype=torch.float32):
    return torch.randn(2, 8, *(spatial or (6, 4))).to(DEVICE, dtype)


class StridesAsTraced(TorchFunctionMode):
    """Makes Dynamo's examples true where they have other strides than the op gives."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        may_differ = function in (F.group_norm, F.pad) and result.is_cpu
        may_differ = may_differ or (function is F.interpolate and result.dim() == 5)
        if may_differ and not result.is_contiguous():
            with FakeTensorMode() as mode, enable_python_dispatcher():
                args, kwargs = tree_map_only(torch.Tensor, mode.from_tensor, (args, kwargs or {}))
                strides = function(*args, **kwargs).stride()
            return result.new_empty_strided(result.shape, strides).copy_(result)
        return result


def sharing(tensors):
    """For each tensor, the first one that has the same storage."""
    storages = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    return [storages.index(storage) for storage in storages]


def observed(run, model, inputs, trains):
    """All that a caller can see of one step."""
    leaves = [x.detach().requires_grad_(trains and x.is_floating_point()) for x in inputs]
    inputs = [x.clone() for x in leaves]  # which may be changed in place
    torch.manual_seed(1)
    with without_tf32(), torch.set_grad_enabled(trains):
        outputs = [t for t in tree_leaves(run(*inputs)) if isinstance(t, torch.Tensor)]
        generator = torch.Generator().manual_seed(2)
        losses = [
            (t * torch.randn(t.shape, generator=generator).to(t)).sum()
            for t in (*outputs, *inputs)
            if t.requires_grad
        ]
        wanted = [t for t in (*leaves, *model.parameters()) if t.requires_grad]
        gradients = torch.autograd.grad(losses, wanted, allow_unused=True) if losses else ()
    return SimpleNamespace(
        tensors=[*outputs, *inputs, *model.buffers()],
        sharing=sharing([*inputs, *outputs]),
        gradients=gradients,
        are_views=[tensor._is_view() for tensor in outputs],
    )


def assert_same_step(ours, stock, limit):
    assert ours.sharing == stock.sharing
    assert all(map(operator.le, ours.are_views, stock.are_views))  # a view allows less
    mine, theirs = (sharing([g for g in s.gradients if g is not None]) for s in (ours, stock))
    assert all(theirs[first] == theirs[place] for place, first in enumerate(mine)), (mine, theirs)
    for mine, theirs in zip(ours.tensors, stock.tensors, strict=True):
        described = [(t.shape, t.stride(), t.dtype, t.requires_grad) for t in (mine, theirs)]
        assert described[0] == described[1], described
        assert (mine.double() - theirs.double()).norm() <= limit * theirs.double().norm()
    # A bias before a norm can have a gradient that is zero but for rounding.
    floor = max((g.double().norm() for g in stock.gradients if g is not None), default=0) / 20
    for mine, theirs in zip(ours.gradients, stock.gradients, strict=True):
        assert (mine is None) == (theirs is None)
        if mine is not None:
            assert mine.dtype == theirs.dtype
            assert (mine - theirs).double().norm() <= 5 * limit * (theirs.double().norm() + floor)


def compare(function, *inputs, trains=True, limit=1e-4, dtype=None, **options):
    """Checks the backend against eager. Takes a module, or a function for `Parts`.

    Returns the calls of our norm, and the names of the ops that are left in the graphs.
    """
    inputs = inputs or (sample(dtype=dtype or torch.float32),)
    stock = function if isinstance(function, nn.Module) else Parts(function, inputs[0].dim() - 2)
    stock.to(dtype)
    model, graphs = copy.deepcopy(stock), []

    def recording(module, example_inputs):
        graphs.append(module)
        return backend.fused_groupnorm(module, example_inputs)

    torch.compiler.reset()
    with StridesAsTraced():
        expected = observed(stock, stock, inputs, trains)
    with fused_calls() as norms:
        actual = observed(torch.compile(model, backend=recording, **options), model, inputs, trains)
    assert graphs
    try:
        assert_same_step(actual, expected, limit)
    except AssertionError as error:
        raise AssertionError("\n".join([str(error), *(graph.code for graph in graphs)])) from error
    nodes = [node for graph in graphs for node in graph.graph.nodes]
    # Less those that only prepare a parameter for backward.
    hidden = {
        node
        for node in nodes
        if calls.name_of(node) in (calls.SNAPSHOT, calls.PREPARED, "our_hook")
    }
    hidden |= {n for n in nodes if calls.name_of(n) == "getitem" and calls.input_of(n) in hidden}
    return SimpleNamespace(
        norms=norms,
        nodes=nodes,
        ops=[calls.name_of(n) for n in nodes if n.op.startswith("call_") and n not in hidden],
        activations=[norm.activation for norm in norms],
        terms=[norm.terms for norm in norms],
        biased=sum(bool(calls.arguments_of(n, *calls.CONVOLUTIONS).get("bias")) for n in nodes),
    )


def split_and_upsampled(h):
    first, rest = h.split((1, h.size(2) - 1), dim=2)
    first = F.interpolate(first.squeeze(2), scale_factor=(2, 2)).unsqueeze(2)
    return torch.cat((first, F.interpolate(rest.contiguous(), scale_factor=(2, 2, 2))), dim=2)


def autocast():
    return torch.autocast(DEVICE, torch.bfloat16)


def targets(result):
    """Takes what `compare` returns."""
    return [node.target for node in result.nodes]
