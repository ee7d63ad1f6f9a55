"""Backward through a rewritten graph is stock's, in all that a caller can see."""

import pytest
import torch
import torch.nn.functional as F

import tiny_diffusers as tiny
from fusing import fused_copy, without_tf32
from graphs import Parts, any_kernel, fresh_dynamo, fused_calls, sample, sharing  # noqa: F401

pytestmark = pytest.mark.usefixtures("any_kernel")


def assert_same(program, function, limit=1e-4, rank=2):
    """`program(model)` returns tensors. Takes a module, or a function for `Parts`."""
    stock = function if isinstance(function, torch.nn.Module) else Parts(function, rank)
    model = fused_copy(stock, graph=True)
    with without_tf32():
        torch.manual_seed(1)
        expected = program(stock)
        torch.manual_seed(1)
        with fused_calls() as norms:
            actual = program(model)
    assert norms
    assert sharing(actual) == sharing(expected)
    floor = max(tensor.double().norm() for tensor in expected) / 20
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.shape, ours.stride(), ours.dtype) == (
            theirs.shape,
            theirs.stride(),
            theirs.dtype,
        )
        assert (ours - theirs).double().norm() <= limit * (theirs.double().norm() + floor)
    return norms


def loss_of(output):
    return (output.float() * torch.randn(output.shape).to(output.device)).sum()


def grads(model):
    return [parameter.grad for parameter in model.parameters() if parameter.grad is not None]


SUMS = {
    "two biases": lambda m, x: F.silu(m.norm(m.first(x) + m.second(x))),
    "three biases": lambda m, x: F.silu(m.norm(m.first(x) + m.second(x) + m.shortcut(x))),
    "biases that no norm takes": lambda m, x: m.first(m.norm(x)) + m.second(x),
    "two embeddings": lambda m, x: m.norm(x + m.scale.view(2, 8, 1, 1) + m.shift.view(2, 8, 1, 1)),
    "a dropped copy": lambda m, x: (
        m.norm(x) * ((m.scale.view(2, 8, 1, 1) + 0) / 1 + m.shift.view(2, 8, 1, 1))
    ),
}


@pytest.mark.parametrize("name", SUMS)
def test_gradients_accumulate_apart(name):
    def program(model):
        for _ in range(2):
            loss_of(model(sample())).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        return grads(model)

    assert_same(program, SUMS[name])


def test_micro_batches_of_a_unet():
    stock, run = tiny.unet()

    def program(model):
        for _ in range(4):
            loss_of(run(model)).backward()
        return grads(model)

    assert_same(program, stock, 1e-3)
