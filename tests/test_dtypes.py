"""Optional parameters, mixed precision and autocast."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

from fused_groupnorm import group_norm_silu

from checks import check, make

SHAPE = (2, 32, 10, 13)
HALF, BFLOAT, FLOAT, DOUBLE = torch.float16, torch.bfloat16, torch.float32, torch.float64


@pytest.mark.parametrize("given", ["weight", "bias", "neither"])
def test_weight_and_bias_are_each_optional(any_path, layout, given):
    input, weight, bias = make((2, 32, 20, 24), any_path, layout=layout)
    check(input, 4, weight if given == "weight" else None, bias if given == "bias" else None)


@pytest.mark.parametrize(
    "dtypes", [(HALF, FLOAT, FLOAT), (BFLOAT, FLOAT, FLOAT), (BFLOAT, BFLOAT, FLOAT)], ids=str
)
def test_float32_parameters_with_half_input(device, layout, dtypes):
    input, weight, bias = map(torch.Tensor.to, make(SHAPE, device, layout=layout), dtypes)
    check(input, 4, weight, bias)


@pytest.mark.parametrize(("given", "wanted"), [(BFLOAT, FLOAT), (FLOAT, HALF), (DOUBLE, FLOAT)])
def test_out_dtype(device, layout, given, wanted):
    input, weight, bias = make(SHAPE, device, given, layout)
    check(input, 4, weight, bias, out_dtype=wanted)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "dtypes",
    [(HALF, FLOAT, FLOAT), (HALF, BFLOAT, BFLOAT), (FLOAT, HALF, BFLOAT), (BFLOAT,) * 3],
    ids=str,
)
def test_autocast_gives_float32_without_copying_the_input(device, launches, layout, dtypes):
    def under_autocast(*arguments, **keywords):
        with torch.autocast("cuda"):
            return group_norm_silu(*arguments, **keywords)

    input, weight, bias = map(torch.Tensor.to, make(SHAPE, device, layout=layout), dtypes)
    check(input, 4, weight, bias, torch.randn_like(input, dtype=FLOAT), function=under_autocast)
    assert [plan.problem.input.size for plan in launches] == [input.itemsize] * 2
    check(input, 4, weight, bias, out_dtype=HALF, function=under_autocast)


@pytest.mark.parametrize(
    ("given", "affine", "out_dtype", "expected"),
    [(HALF, BFLOAT, None, FLOAT), (DOUBLE, DOUBLE, None, DOUBLE), (FLOAT, HALF, HALF, HALF)],
)
def test_result_dtype_under_autocast(given, affine, out_dtype, expected):
    """On fake CUDA tensors, so that it needs no GPU."""
    with FakeTensorMode():
        input = torch.empty(SHAPE, dtype=given, device="cuda")
        weight = torch.empty(32, dtype=affine, device="cuda")
        torch.set_autocast_enabled("cuda", True)
        try:
            assert group_norm_silu(input, 4, weight, out_dtype=out_dtype).dtype == expected
        finally:
            torch.set_autocast_enabled("cuda", False)
