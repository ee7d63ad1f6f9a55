"""`channel_rms_norm`, the norm over each position's channels."""

import pytest
import torch
from torch.testing import assert_close

from fused_groupnorm import channel_rms_norm
from fused_groupnorm.norm.planner.plan import Kernel

from checks import (
    FULL,
    check_rms,
    in_layout,
    operands,
    scripted_if_possible,
    trainable,
    unfused_rms,
)

both_forms = pytest.mark.parametrize("clamp", [False, True])
SHAPE = (2, 24, 3, 10, 8)


def test_each_dtype(device, launches, layout, dtype):
    tensors = operands(device, layout, dtype, SHAPE, add=(2, 24, 1, 1, 1))
    ours = check_rms("silu", clamp=True, eps=1e-12, **tensors)
    assert [plan.kernel for plan in launches] == [Kernel.POSITIONS] * 2
    assert ours["output"].stride() == ours["input"].stride() == tensors["input"].stride()


@both_forms
def test_on_the_pytorch_path(layout, clamp):
    tensors = operands("cpu", layout, torch.bfloat16, SHAPE, add=(24, 1, 1, 1))
    output = check_rms("silu", clamp=clamp, pad=(1, 1), **tensors)["output"]
    assert output.stride() == in_layout(output, layout).stride()


@pytest.mark.parametrize(
    "shape",
    [
        (70, 8),
        (3, 7, 101),
        (2, 6, 5, 3),
        (1, 96, 70, 90),
        (2, 2052, 2, 4),
        (1, 1031, 3, 1),
        (2, 4, 2, 3, 2, 4),
    ],
    ids=str,
)
def test_any_rank_and_channel_count(device, launches, layout, shape):
    check_rms("silu", **operands(device, layout, shape=shape))
    assert len(launches) == 2


def test_one_channel_and_no_parameters(device):
    check_rms(None, eps=0.5, input=torch.randn(3, 1, 50, device=device))
    assert_close(channel_rms_norm(torch.full((1, 1), -3.0, device=device)).item(), -1.0)


@pytest.mark.parametrize(
    "others", [{"residual": FULL, "add": (24, 1, 1, 1)}, {"add": FULL}], ids=["residual", "add"]
)
@pytest.mark.parametrize("narrow", [False, True])
def test_full_size_operand(device, launches, layout, others, narrow):
    tensors = operands(device, layout, shape=SHAPE, **others)
    name = next(iter(others))
    tensors[name] = tensors[name].bfloat16() if narrow else tensors[name]
    check_rms(
        "leaky_relu",
        out_dtype=torch.bfloat16,
        pad=(1, 1, 1, 1, 2, 0),
        pad_mode="replicate",
        **tensors,
    )
    assert [plan.problem.streams.residual.size for plan in launches[:1]] == [2 if narrow else 4]


def test_add_that_varies_in_space_and_broadcasts(device):
    check_rms("silu", **operands(device, shape=SHAPE, add=(10, 1)))


@pytest.mark.parametrize("wanted", ["input", "bias", "add"])
def test_one_gradient_alone(device, wanted):
    tensors = operands(device, shape=SHAPE, add=(24, 1, 1, 1))
    assert wanted in check_rms("silu", frozen=tensors.keys() - {wanted}, **tensors)


@both_forms
def test_positions_that_eps_decides(device, layout, clamp):
    tensors = operands(device, layout, shape=SHAPE)
    tensors["input"] *= torch.logspace(-3, 1, 8, device=device)
    tensors["input"][:, :, 0] = 0
    check_rms("silu", eps=0.1, clamp=clamp, **tensors)


@both_forms
@pytest.mark.parametrize("on_kernels", [True, False])
def test_all_zero_position_is_finite(request, clamp, on_kernels):
    device = request.getfixturevalue("device") if on_kernels else "cpu"
    tensors = operands(device, dtype=torch.bfloat16, shape=SHAPE)
    tensors["input"][..., 3] = 0
    ours = check_rms("silu", eps=1e-12, clamp=clamp, **tensors)
    assert all(tensor.isfinite().all() for tensor in ours.values())
    assert channel_rms_norm(tensors["input"], eps=1e-30, clamp=clamp).isfinite().all()


def test_float16_squares_do_not_overflow(device, layout):
    tensors = operands(device, layout, torch.float16, SHAPE)
    tensors["input"] = (tensors["input"] * 3e4).clamp(-6e4, 6e4)
    check_rms("silu", frozen=["input"], **tensors)


@both_forms
def test_nan_spoils_only_its_position(device, layout, clamp):
    input = operands(device, layout, shape=SHAPE)["input"]
    input[1, 5, 2, 3, 4] = torch.nan
    assert torch.equal(
        channel_rms_norm(input, clamp=clamp).isnan(), input.isnan().any(1, True).expand(SHAPE)
    )


def test_any_strides_and_alignment(device, layout):
    tensors = operands(device, layout, shape=SHAPE)
    input = tensors["input"]
    shifted = input.new_empty(input.numel() + 1).as_strided(SHAPE, input.stride(), 1).copy_(input)
    for view in (shifted, input[:, :, 1:, ::2]):
        check_rms("silu", **tensors | {"input": view})


def test_same_bits_every_time(device, layout):
    tensors = trainable(*operands(device, layout, shape=(2, 24, 50, 60)).values())

    def results():
        output = channel_rms_norm(*tensors, activation="silu")
        return output, *torch.autograd.grad(output, tensors, tensors[0].detach().cos())

    first = results()
    for _ in range(3):
        assert all(map(torch.equal, first, results()))


@both_forms
def test_gradcheck_and_gradgradcheck(device, clamp):
    def function(input, weight, bias, add):
        return channel_rms_norm(input, weight, bias, 2.0, activation="silu", add=add, clamp=clamp)

    tensors = trainable(
        *operands(device, dtype=torch.float64, shape=(2, 4, 3, 2), add=(4, 1, 1)).values()
    )
    assert torch.autograd.gradcheck(function, tensors, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, tensors, fast_mode=True)


@pytest.mark.parametrize(("backend", "dynamic"), [("aot_eager", True), ("inductor", False)])
def test_compiles_whole(device, launches, backend, dynamic):
    torch.compiler.reset()
    compiled = torch.compile(channel_rms_norm, backend=backend, fullgraph=True, dynamic=dynamic)
    check_rms(
        "silu",
        function=compiled,
        clamp=True,
        pad=(1, 1),
        **operands(device, "channels_last", shape=SHAPE),
    )
    assert len(launches) == 2


class Norm(torch.nn.Module):
    def forward(self, input, weight):
        return channel_rms_norm(input, weight, activation="silu", clamp=True, pad=[0, 0])


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_exports(device):
    input, weight, _ = operands(device, shape=SHAPE).values()
    exported = torch.export.export(Norm(), (input, weight))
    assert "fused_groupnorm" not in exported.graph_module.code
    for form in (exported.module(), torch.fx.symbolic_trace(Norm()), *scripted_if_possible(Norm())):
        assert_close(form(input, weight), unfused_rms(input, weight, activation="silu", clamp=True))


def test_empty_input(device):
    for shape in [(0, 4, 3), (2, 4, 0)]:
        input, weight = trainable(torch.empty(shape, device=device), torch.ones(4, device=device))
        channel_rms_norm(input, weight).sum().backward()
        assert torch.equal(weight.grad, torch.zeros_like(weight))


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"input": torch.ones(4)}, RuntimeError, "at least 2 dimensions"),
        ({"input": torch.ones(2, 4).long()}, NotImplementedError, "int64"),
        ({"weight": torch.ones(4, 1, 1)}, RuntimeError, r"weight of shape \[4, 1, 1\]"),
        ({"clamp": 1e-12}, TypeError, "clamp must be True or False"),
        ({"activation": "swish"}, ValueError, "swish"),
        ({"eps": None}, TypeError, "eps"),
    ],
)
def test_bad_argument(keywords, error, message):
    with pytest.raises(error, match=message):
        channel_rms_norm(**{"input": torch.ones(2, 4, 3, 3)} | keywords)
