"""Gradients, and the parts of PyTorch that take them."""

import itertools

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from fused_groupnorm import GroupNormSiLU, group_norm, group_norm_silu

from checks import check, make, poisoned_memory, results, trainable, unfused

SHAPE = (3, 8, 5, 4)


@pytest.mark.parametrize("needs", list(itertools.product([True, False], repeat=3))[:-1], ids=str)
@pytest.mark.parametrize("samples", [1, 3])
def test_only_needed_gradients_are_computed(device, launches, layout, samples, needs):
    tensors = make((samples, *SHAPE[1:]), device, layout=layout)
    grad_output = torch.randn_like(tensors[0])
    _, *expected = results(unfused, tensors[0], 2, *tensors[1:], grad_output)
    input, weight, bias = map(torch.Tensor.requires_grad_, tensors, needs)
    with poisoned_memory():
        group_norm_silu(input, 2, weight, bias).backward(grad_output)
    for tensor, gradient in zip(tensors, expected, strict=True):
        assert_close(tensor.grad, gradient if tensor.requires_grad else None)
    assert any(launches[-1].problem.gradients) == any(needs[1:])


@pytest.mark.parametrize("pad", [None, (1, 1)])
def test_remembered_call_sees_a_change_of_requires_grad(device, launches, pad):
    tensors = make(SHAPE, device)
    for needs, grad_mode in 2 * [*itertools.product(range(-1, 3), (False, True))]:
        input, *affine = (t.requires_grad_(n == needs) for n, t in enumerate(tensors))
        with torch.set_grad_enabled(grad_mode):
            output = group_norm(input, 2, *affine, pad=pad)
        assert output.requires_grad == (grad_mode and needs >= 0)
    assert len(launches) == 16


def test_saves_the_input_parameters_and_statistics_only(device, dtype):
    tensors = trainable(*make(SHAPE, device, dtype))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        group_norm_silu(tensors[0], 2, *tensors[1:])
    statistics, *given = saved
    assert [t.data_ptr() for t in given] == [t.data_ptr() for t in tensors]
    assert statistics.shape == (3, 2, 3)
    assert statistics.dtype == torch.promote_types(dtype, torch.float32)


def test_output_may_be_changed_in_place(device, layout):
    input, weight, bias = make(SHAPE, device, layout=layout)
    check(input, 2, weight, bias, function=lambda *a, **k: group_norm_silu(*a, **k).neg_().neg_())


def test_input_changed_in_place_is_noticed(device):
    input = torch.randn(SHAPE, device=device, requires_grad=True).clone()
    output = group_norm_silu(input, 2)
    input.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


def test_saved_tensors_may_come_back_in_another_layout(device):
    def offloaded(*arguments, **keywords):
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda t: t):
            return group_norm_silu(*arguments, **keywords)

    input, weight, bias = make(SHAPE, device, layout="channels_last")
    check(input, 2, weight, bias, function=offloaded)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing(device, launches, reentrant):
    input, weight, bias = trainable(*make(SHAPE, device))
    grad_output = torch.randn_like(input)
    _, *expected = results(group_norm_silu, input, 2, weight, bias, grad_output)
    launches.clear()
    checkpoint(group_norm_silu, input, 2, weight, bias, use_reentrant=reentrant).backward(
        grad_output
    )
    assert all(map(torch.equal, (input.grad, weight.grad, bias.grad), expected))
    assert [plan.problem.backward for plan in launches] == [False, False, True]


def test_inference_mode(device, launches):
    module = GroupNormSiLU(2, 8, device=device)
    with torch.inference_mode():
        input = torch.randn(SHAPE, device=device)
        assert_close(module(input), unfused(input, 2))
    assert len(launches) == 1


def test_gradcheck_and_gradgradcheck(device, layout):
    def function(input, weight, bias):
        return group_norm_silu(input, 2, weight, bias)

    tensors = trainable(*make((2, 4, 3, 2), device, torch.float64, layout))
    assert torch.autograd.gradcheck(
        function, tensors, check_forward_ad=True, check_batched_grad=True
    )
    assert torch.autograd.gradgradcheck(function, tensors, check_fwd_over_rev=True)


def gradient_penalty(function, *tensors):
    tensors = trainable(*tensors)
    (slope,) = torch.autograd.grad(function(*tensors).sum(), tensors[0], create_graph=True)
    return torch.autograd.grad(slope.square().sum(), tensors)


def dual(function, input, weight, bias):
    with forward_ad.dual_level():
        output = function(forward_ad.make_dual(input, input.cos()), weight, bias)
        return forward_ad.unpack_dual(output).tangent


def vmap_over_backward(function, input, weight, bias):
    (leaf,) = trainable(input)
    output = function(leaf, weight, bias)
    vectors = torch.stack([input, input.cos()])
    return torch.vmap(lambda v: torch.autograd.grad(output, leaf, v, retain_graph=True))(vectors)


def loss(function):
    return lambda *tensors: function(*tensors).square().sum()


TRANSFORMS = {
    "gradient penalty": gradient_penalty,
    "dual tensors": dual,
    "vmap over backward": vmap_over_backward,
    "vmap": lambda f, x, w, b: torch.vmap(f, (0, None, None))(torch.stack([x, x.cos()]), w, b),
    "ensemble": lambda f, x, w, b: torch.vmap(f, (None, 0, None))(x, torch.stack([w, b]), b),
    "jvp": lambda f, *tensors: torch.func.jvp(f, tensors, tuple(t.cos() for t in tensors)),
    "grad": lambda f, *tensors: torch.func.grad(loss(f), (0, 1, 2))(*tensors),
    "per-sample grad": lambda f, x, w, b: torch.vmap(torch.func.grad(loss(f), 1), (0, None, None))(
        x.unsqueeze(1), w, b
    ),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(device, layout, name):
    input, weight, bias = make(SHAPE, device, torch.float64, layout)
    transform = TRANSFORMS[name]
    ours = transform(lambda x, w, b: group_norm_silu(x, 2, w, b), input, weight, bias)
    theirs = transform(lambda x, w, b: unfused(x, 2, w, b), input.contiguous(), weight, bias)
    assert_close(ours, theirs)


def test_gradient_that_stands_for_zeros(device, layout):
    """The derivative of sgn is a tensor without memory."""
    input, weight, bias = trainable(*make(SHAPE, device, layout=layout))
    group_norm_silu(input, 2, weight, bias).sgn().sum().backward()
    assert not any(tensor.grad.any() for tensor in (input, weight, bias))
