"""The CPU's direct path. The shared contract is tested through the `any_path` fixture."""

import pytest
import torch

from fused_groupnorm import group_norm, group_norm_silu
from fused_groupnorm.norm import reference
from fused_groupnorm.norm.execution import cpu

from checks import ACTIVATIONS, assert_accurate, check, check_general, make, trainable, unfused


@pytest.fixture
def centred(monkeypatch):
    """The calls that were left to the reference."""
    calls, forward = [], reference.forward
    monkeypatch.setattr(reference, "forward", lambda *a: calls.append(a) or forward(*a))
    return calls


def check_inference(input, num_groups, weight, bias):
    before, output = input.clone(), group_norm_silu(input, num_groups, weight, bias)
    exact = unfused(input.double(), num_groups, weight.double(), bias.double())
    assert_accurate("output", output, exact, None)
    assert output.stride() == input.stride()
    assert torch.equal(input, before)


@pytest.mark.parametrize("shape", [(3, 16, 6, 5), (2, 8, 3, 40, 50)], ids=str)
def test_ordinary_input_is_not_centred(centred, layout, dtype, shape):
    input, weight, bias = make(shape, "cpu", dtype, layout, torch.rand)
    check(input, 4, weight, bias, beat_pytorch=True)
    check_inference(input, 4, weight, bias)
    assert not centred


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_terms_and_activations(centred, layout, activation):
    input, weight, _ = make((2, 16, 6, 5), "cpu", torch.bfloat16, layout)
    terms = {name: torch.randn(2, 16, 1, 1) / 2 for name in ("add", "scale", "shift")}
    trained = check_general(4, activation, input=input, weight=weight, **terms)["output"]
    inferred = group_norm(input, 4, weight, activation=activation, **terms)
    torch.testing.assert_close(inferred, trained)
    assert not centred


@pytest.mark.parametrize("side", [24, 200])
def test_flat_images_do_not_drift(centred, layout, side):
    """PyTorch's channels-last kernel is over the limit on these."""
    input, weight, bias = make((1, 64, side, side), "cpu", layout=layout)
    check_inference(0.7 * input.sign(), 8, weight, bias)
    check(0.7 * input.sign(), 8, weight, bias)
    assert not centred


@pytest.mark.parametrize("elements", [50, 250, 1000])
@pytest.mark.parametrize("mean", [0, 200])
def test_pieces(centred, monkeypatch, layout, elements, mean):
    monkeypatch.setattr(cpu, "_PIECE_ELEMENTS", elements)
    input, weight, bias = make((5, 12, 6, 5), "cpu", torch.float16, layout)
    input[-1, -4:] += mean
    check_inference(input, 3, weight, bias)
    assert len(centred) == (mean > 0)


def test_only_the_parameters_need_gradients(layout):
    """Through 2.13, this crashes PyTorch's channels-last backward."""
    input, *parameters = make((2, 8, 5, 4), "cpu", layout=layout)
    parameters = trainable(*parameters)
    ours, theirs = (
        torch.autograd.grad(function(input, 2, *parameters).sum(), parameters)
        for function in (group_norm_silu, unfused)
    )
    torch.testing.assert_close(ours, theirs)


def test_higher_derivatives(layout):
    tensors = trainable(*make((2, 4, 3, 2), "cpu", torch.float64, layout))

    def function(input, weight, bias):
        return group_norm_silu(input, 2, weight, bias)

    assert torch.autograd.gradcheck(function, tensors, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, tensors)
