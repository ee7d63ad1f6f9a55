"""`add_group_norm`, and an add, scale or shift of the input's size."""

import pytest
import torch
from torch.testing import assert_close

from fused_groupnorm import add_group_norm, explain, group_norm
from fused_groupnorm.norm.planner.problem import ABSENT

from checks import (
    FULL,
    check_neighbours,
    in_layout,
    operands,
    scripted_if_possible,
    trainable,
    unfused_general,
)

SHAPE = (2, 32, 19, 23)  # its contiguous rows have edges
SMALL = (2, 32, 1, 1)


def with_residual(device, layout="contiguous", dtype=torch.float32, shape=SHAPE):
    return operands(device, layout, dtype, shape, residual=FULL, add=(*shape[:2], 1, 1))


def test_residual_on_every_path(any_path, layout):
    tensors = with_residual(any_path, layout, torch.bfloat16)
    ours = check_neighbours(4, "silu", **tensors)
    for name in ("output", "sum", "input", "residual"):
        assert ours[name].stride() == tensors["input"].stride()


def test_full_size_terms_on_every_path(any_path, layout):
    tensors = operands(any_path, layout, shape=SHAPE, add=FULL, scale=FULL, shift=FULL)
    check_neighbours(4, "silu", **tensors)


def test_each_dtype_takes_one_kernel_each_way(device, launches, layout, dtype):
    tensors = with_residual(device, layout, dtype) | operands(
        device, layout, dtype, SHAPE, scale=FULL, shift=FULL
    )
    check_neighbours(4, "silu", **tensors)
    forward, backward = (plan.problem.streams for plan in launches)
    assert forward.rounds_sum
    assert ABSENT not in (forward.full_scale, backward.full_shift, backward.sum_gradient)


@pytest.mark.parametrize(
    "terms",
    [
        {"shift": FULL},
        {"scale": FULL},
        {"add": FULL, "scale": SMALL},
        {"scale": SMALL, "shift": FULL},
    ],
    ids=lambda terms: "-".join(terms),
)
def test_mixes_of_terms_take_one_kernel(device, launches, layout, terms):
    tensors = operands(device, layout, torch.bfloat16, SHAPE, **terms)
    check_neighbours(4, "relu", **tensors)
    assert [plan.problem.read_size for plan in launches] == [4, 6]
    assert "in the kernel: " in (text := str(explain(num_groups=4, **tensors)))
    assert "full-size" in text
    assert "extra passes" not in text


@pytest.mark.parametrize("wider", ["input", "residual"])
def test_sum_has_the_wider_dtype(device, launches, layout, wider):
    tensors = with_residual(device, layout)
    narrower = "input" if wider == "residual" else "residual"
    tensors[narrower] = tensors[narrower].bfloat16()
    check_neighbours(4, "silu", out_dtype=torch.bfloat16, **tensors)
    assert len(launches) == 2


@pytest.mark.parametrize("name", ["add", "shift"])
def test_float32_stream_beside_half_input(device, launches, layout, name):
    tensors = operands(device, layout, shape=SHAPE, **{name: FULL})
    tensors["input"] = tensors["input"].bfloat16()
    check_neighbours(4, "relu", out_dtype=torch.float32, **tensors)
    assert launches[0].problem.read_size == 6


def test_two_half_types_sum_in_float32(device):
    tensors = with_residual(device)
    tensors |= {"input": tensors["input"].half(), "residual": tensors["residual"].bfloat16()}
    check_neighbours(4, "silu", **tensors)
    assert "PyTorch's ops apply residual" in str(explain(num_groups=4, **tensors))


def test_output_is_the_norm_of_the_rounded_sum(device):
    tensors = with_residual(device, dtype=torch.bfloat16)
    tensors["add"] += 100  # so that the rounding is much of the spread
    output, total = add_group_norm(num_groups=4, out_dtype=torch.float32, **tensors)
    assert torch.equal(
        total, (tensors["input"].float() + tensors["residual"] + tensors["add"]).bfloat16()
    )
    weight, bias = tensors["weight"].double(), tensors["bias"].double()
    assert_close(output, unfused_general(total.double(), 4, weight, bias).float())


def test_backward_saves_only_the_sum(device):
    tensors = with_residual(device)
    tensors, saved = dict(zip(tensors, trainable(*tensors.values()), strict=True)), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        _, total = add_group_norm(num_groups=4, **tensors)
    assert [t.data_ptr() for t in saved if t.shape == SHAPE] == [total.data_ptr()]


@pytest.mark.parametrize("used", [0, 1], ids=["output", "sum"])
def test_one_result_alone_has_a_gradient(device, used):
    input, weight, bias, residual, add = tensors = trainable(*with_residual(device).values())
    ours = add_group_norm(input, residual, 4, weight, bias, add=add)
    total = input + residual + add
    stock = unfused_general(total, 4, weight, bias), total
    incoming = torch.randn_like(total)
    gradients = (
        torch.autograd.grad(y[used], tensors, incoming, allow_unused=True) for y in (ours, stock)
    )
    assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("wanted", ["input", "residual", "add", "weight", "shift"])
def test_one_gradient_alone(device, wanted):
    tensors = operands(device, shape=SHAPE, residual=FULL, add=SMALL, shift=FULL)
    assert wanted in check_neighbours(4, "silu", frozen=tensors.keys() - {wanted}, **tensors)


def test_summands_accumulate_their_gradients_apart(device):
    input, residual = trainable(*torch.randn(2, *SHAPE, device=device))
    for _ in range(2):
        add_group_norm(input, residual, 4)[1].sum().add(group_norm(input, 4).sum()).backward()
    assert_close(residual.grad, torch.full_like(residual, 2))
    assert input.grad.data_ptr() != residual.grad.data_ptr()


def test_streams_of_any_strides_and_alignment(device, launches, layout):
    tensors = operands(device, layout, shape=SHAPE, residual=FULL, scale=FULL, shift=FULL)
    other = "contiguous" if layout == "channels_last" else "channels_last"
    tensors["residual"] = in_layout(tensors["residual"], other)
    tensors["scale"] = tensors["scale"][:1].expand(SHAPE)
    shift = tensors["shift"]
    tensors["shift"] = (
        shift.new_empty(shift.numel() + 1).as_strided(SHAPE, shift.stride(), 1).copy_(shift)
    )
    check_neighbours(4, "silu", **tensors)
    assert [plan.partition.width for plan in launches] == [1, 1]
    assert "copy: the residual" in str(explain(num_groups=4, **tensors))


def test_gradcheck_and_gradgradcheck(device):
    def function(input, weight, bias, residual, add, scale, shift):
        terms = {"add": add, "scale": scale, "shift": shift, "pad": (1, 0, 1, 2)}
        return add_group_norm(
            input, residual, 2, weight, bias, activation="silu", pad_mode="reflect", **terms
        )

    terms = {"residual": FULL, "add": (4, 1, 1), "scale": FULL, "shift": FULL}
    tensors = trainable(
        *operands(device, dtype=torch.float64, shape=(2, 4, 3, 2), **terms).values()
    )
    assert torch.autograd.gradcheck(function, tensors, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, tensors, fast_mode=True)


@pytest.mark.parametrize(
    ("backend", "dynamic"),
    # Inductor takes a minute to compile for the CPU.
    [("aot_eager", True), pytest.param("inductor", False, marks=pytest.mark.gpu)],
)
def test_compiles_whole(device, launches, backend, dynamic):
    torch.compiler.reset()
    compiled = torch.compile(add_group_norm, backend=backend, fullgraph=True, dynamic=dynamic)
    tensors = operands(device, "channels_last", shape=SHAPE, residual=FULL, add=SMALL, shift=FULL)
    check_neighbours(4, "silu", function=compiled, pad=(1, 2), pad_mode="replicate", **tensors)
    assert [plan.problem.is_padded for plan in launches] == [True, False]


class Block(torch.nn.Module):
    def forward(self, input, residual, shift):
        return add_group_norm(
            input, residual, 4, activation="relu", shift=shift, pad=[1, 2], pad_mode="reflect"
        )


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_exports(device):
    inputs = tuple(torch.randn(3, *SHAPE, device=device))
    expected, exported = Block()(*inputs), torch.export.export(Block(), inputs)
    assert "fused_groupnorm" not in exported.graph_module.code
    for form in (
        exported.module(),
        torch.fx.symbolic_trace(Block()),
        *scripted_if_possible(Block()),
    ):
        assert_close(form(*inputs), expected)


def test_vmap_and_an_empty_batch(device):
    input, residual = torch.randn(2, 3, 2, 8, 5, device=device)
    mapped = torch.vmap(lambda x, r: add_group_norm(x, r, 2))(input, residual)
    assert_close(tuple(t[1] for t in mapped), add_group_norm(input[1], residual[1], 2))
    output, total = add_group_norm(input[0, :0], residual[0, :0], 2, pad=(1, 1))
    assert (output.shape, total.shape) == ((0, 8, 7), (0, 8, 5))


@pytest.mark.parametrize(
    ("residual", "error", "message"),
    [
        (torch.ones(32, 1, 1), RuntimeError, r"residual.*\[32, 1, 1\].*goes in add"),
        (torch.ones(SHAPE).long(), RuntimeError, "residual.*int64"),
        (torch.ones(SHAPE, device="meta"), RuntimeError, "residual is on meta"),
        (4, TypeError, "residual.*int"),
        (None, TypeError, "residual.*None"),
    ],
    ids=["shape", "dtype", "device", "number", "none"],
)
def test_bad_residual(residual, error, message):
    with pytest.raises(error, match=message):
        add_group_norm(torch.ones(SHAPE), residual, 4)
