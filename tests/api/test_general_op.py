"""`group_norm`: the activations, and add, scale and shift."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from fused_groupnorm import GroupNorm, explain, group_norm
from fused_groupnorm.norm.spec.activations import DEFINITIONS

from checks import (
    ACTIVATIONS,
    check_general,
    in_layout,
    make,
    operands,
    results,
    scripted_if_possible,
    trainable,
    unfused_general,
)

SHAPE = (3, 32, 9, 11)
TERMS = ("add", "scale", "shift")

every_activation = pytest.mark.parametrize("activation", ACTIVATIONS)


def with_all_terms(device, layout="contiguous", dtype=torch.float32, shape=SHAPE):
    return operands(device, layout, dtype, shape, **dict.fromkeys(TERMS, (*shape[:2], 1, 1)))


@every_activation
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_activation(device, launches, activation, dtype):
    tensors = operands(device, dtype=dtype)
    tensors["weight"] *= 4
    check_general(4, activation, **tensors)
    assert len(launches) == 2


@every_activation
def test_activation_tails_and_nan(device, activation):
    tensors = operands(device)
    sizes = torch.tensor([20, 100, 1e4, 1e18], device=device).repeat(8)
    tensors["bias"] = sizes * tensors["bias"].sign()
    input, weight, bias = trainable(*tensors.values())
    output = group_norm(input, 4, weight, bias, activation=activation)
    exact = unfused_general(
        input.double(), 4, weight.double(), bias.double(), activation=activation
    )
    assert_close(output, exact.float())
    gradients = (torch.autograd.grad(y.sum(), (input, weight, bias)) for y in (output, exact))
    assert_close(*gradients, rtol=1e-4, atol=1e-4)
    assert group_norm(torch.nan * input, 4, weight, bias, activation=activation).isnan().all()


@every_activation
def test_activation_on_the_pytorch_path(activation, layout):
    check_general(4, activation, **with_all_terms("cpu", layout))


def test_negative_slope_on_every_path(any_path):
    input, weight, bias = make((2, 8, 16, 16), any_path)
    for slope in (0.2, -1.5):  # the second call must not be taken for the first
        ours = functools.partial(group_norm, activation="leaky_relu", negative_slope=slope)

        def stock(*arguments, slope=slope):
            return F.leaky_relu(F.group_norm(*arguments), slope)

        arguments = input, 2, weight, bias, torch.randn_like(input)
        assert_close(results(ours, *arguments), results(stock, *arguments), rtol=1e-4, atol=1e-4)


def test_terms_on_every_path(any_path, layout):
    check_general(4, "silu", **with_all_terms(any_path, layout, shape=(2, 32, 19, 23)))


@pytest.mark.parametrize("samples", [1, 3])
@pytest.mark.parametrize(
    "shapes",
    [
        {"add": (32, 1, 1)},
        {"add": (1, 32, 1, 1), "scale": (32, 1, 1), "shift": (32, 1, 1)},
        {"scale": (-1, 32, 1, 1)},
        {"shift": (-1, 32, 1, 1)},
        {"add": (-1, 32, 1, 1), "scale": (-1, 32, 1, 1), "shift": (32, 1, 1)},
        {"scale": (-1, 1, 1, 1), "shift": ()},
    ],
    ids=str,
)
def test_terms_by_sample_and_channel_need_one_kernel(device, launches, layout, samples, shapes):
    shapes = {name: [samples if n < 0 else n for n in shape] for name, shape in shapes.items()}
    check_general(4, "silu", **operands(device, layout, shape=(samples, *SHAPE[1:]), **shapes))
    assert [plan.problem.activation for plan in launches] == ["SiLU"] * 2
    assert (launches[0].problem.add.size > 0) == ("add" in shapes)


def test_halves_of_a_chunk_are_read_in_place(device, layout, monkeypatch):
    tensors = operands(device, layout, torch.bfloat16)
    embedding = torch.randn(3, 97, 1, 1).to(device, torch.bfloat16)[:, 1:]  # and off alignment
    tensors |= dict(zip(TERMS, embedding.chunk(3, 1), strict=True))
    check_general(4, "silu", **tensors)
    monkeypatch.setattr(torch.Tensor, "expand", None)  # which each copy of a term goes through
    group_norm(num_groups=4, activation="silu", **tensors)


def test_terms_of_other_dtypes_and_strides(device, layout):
    tensors = with_all_terms(device, layout, torch.bfloat16)
    tensors["add"] = torch.randn(32, 3, 1, 1, device=device, dtype=torch.float64).transpose(0, 1)
    tensors["scale"] = tensors["scale"].half()
    tensors["shift"] = torch.randn(32, 1, 1, device=device).expand(3, 32, 1, 1)
    # The arithmetic is float32, so that is all the accuracy that the gradient of add can have.
    check_general(4, "silu", frozen=["add"], **tensors)
    tensors["add"] = tensors["add"].float()
    check_general(4, "silu", **tensors)


@pytest.mark.parametrize("wanted", ["input", "weight", *TERMS])
def test_one_gradient_alone(device, layout, wanted):
    tensors = with_all_terms(device, layout)
    assert list(check_general(4, "silu", frozen=tensors.keys() - {wanted}, **tensors))[1:] == [
        wanted
    ]


@pytest.mark.parametrize(
    "shapes",
    [
        {"add": (32, 9, 11), "scale": (3, 32, 1, 1)},
        {"add": (32, 1, 1), "scale": SHAPE, "shift": (32, 1, 1)},
        {"add": (11,), "shift": (3, 1, 9, 1)},
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_terms_that_have_no_kernel(device, launches, layout, dtype, shapes):
    tensors = operands(device, layout, dtype, **shapes)
    output = check_general(4, "silu", **tensors)["output"]
    assert output.stride() == in_layout(output, layout).stride()
    assert len(launches) == 2
    assert "extra passes" in str(explain(num_groups=4, **tensors))


def test_terms_may_enlarge_the_input(device):
    shapes = {"add": (3, 32, 1, 1), "scale": (9, 1)}
    check_general(4, "silu", **operands(device, shape=(1, 32, 1, 11), **shapes))


def test_rank_two_and_three(device):
    for shape in [(5, 32), (5, 32, 77)]:
        term = (5, 32, 1)[: len(shape)]
        check_general(4, "silu", **operands(device, shape=shape, add=term[1:], scale=term))


def test_empty_batch_gives_the_terms_zero_gradients(device):
    input, add = trainable(torch.empty(0, 8, 4, device=device), torch.ones(8, 1, device=device))
    group_norm(input, 2, add=add).sum().backward()
    assert torch.equal(add.grad, torch.zeros_like(add))


@every_activation
def test_gradcheck_and_gradgradcheck(device, activation):
    def function(input, weight, bias, add, scale, shift):
        terms = {"add": add, "scale": scale, "shift": shift}
        return group_norm(input, 2, weight, bias, activation=activation, **terms)

    tensors = trainable(*with_all_terms(device, dtype=torch.float64, shape=(2, 4, 3, 2)).values())
    assert torch.autograd.gradcheck(function, tensors, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, tensors, fast_mode=True)
    output = function(*tensors).square().sum()
    differentiable = torch.autograd.grad(output, tensors, create_graph=True)
    assert_close(differentiable, torch.autograd.grad(output, tensors))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("add", [(32, 1, 1), SHAPE], ids=str)
def test_compiles_whole(device, launches, add, dynamic):
    torch.compiler.reset()
    compiled = torch.compile(group_norm, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    tensors = operands(device, "channels_last", add=add, scale=(3, 32, 1, 1))
    check_general(4, "silu", function=compiled, **tensors)
    assert len(launches) == 2


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("activation", DEFINITIONS)
def test_every_definition_scripts_and_has_an_oracle(activation):
    module, input = GroupNorm(4, 32, activation=activation), torch.randn(SHAPE)
    for form in (module, *scripted_if_possible(module)):
        assert_close(form(input), unfused_general(input, 4, activation=activation))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("activation", [None, "mish"])
def test_module_and_its_exports(activation):
    module = GroupNorm(4, 32, activation=activation)
    torch.nn.init.normal_(module.weight)
    input, _, _, *terms = with_all_terms("cpu").values()
    keywords = dict(zip(TERMS, terms, strict=True))
    expected = unfused_general(input, 4, module.weight, activation=activation, **keywords)
    assert f"activation={activation!r}" in repr(module)
    assert list(module.state_dict()) == ["weight", "bias"]
    for form in (module, *scripted_if_possible(module)):
        assert_close(form(input, **keywords), expected)
    assert_close(torch.fx.symbolic_trace(module)(input, *terms), expected)
    assert_close(torch.export.export(module, (input, *terms)).module()(input, *terms), expected)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"activation": "swish"}, ValueError, "activation.*'silu'.*'swish'"),
        ({"activation": torch.nn.SiLU()}, TypeError, r"activation.*SiLU\(\)"),
        ({"activation": ["silu"]}, TypeError, "activation"),
        ({"activation": "leaky_relu", "negative_slope": "0.2"}, TypeError, "negative_slope.*'0.2'"),
        ({"activation": "relu", "negative_slope": 0.2}, ValueError, "negative_slope.*'relu'"),
        ({"add": torch.ones(32)}, RuntimeError, r"add of shape \[32\].*\[32, 1, 1\]"),
        ({"scale": torch.ones(2, 32, 1, 1)}, RuntimeError, r"scale of shape \[2, 32, 1, 1\]"),
        ({"scale": torch.ones(1, 1, 1, 1, 1)}, RuntimeError, "scale.*adding dimensions"),
        ({"shift": 0.5}, TypeError, "shift.*float"),
        ({"shift": torch.ones(32, 1, 1).long()}, RuntimeError, "shift.*int64"),
        ({"add": torch.ones(32, 1, 1, device="meta")}, RuntimeError, "add is on meta"),
        ({"add": torch.ones(32, 1, 1).to_sparse()}, NotImplementedError, "add.*sparse"),
    ],
)
def test_bad_argument(keywords, error, message):
    input = torch.randn(SHAPE)
    for name in TERMS:  # what they leave in the caches must not let a bad call through
        group_norm(input, 4, **{name: torch.ones(32, 1, 1)})
    with pytest.raises(error, match=message):
        group_norm(input, 4, **keywords)


def test_module_rejects_an_unknown_activation():
    with pytest.raises(ValueError, match="swish"):
        GroupNorm(4, 32, activation="swish")
