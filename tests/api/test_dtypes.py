"""Optional parameters, mixed precision and autocast."""

import contextlib

import pytest
import torch
from torch._subclasses import FakeTensorMode

from fused_groupnorm import context, group_norm_silu

from checks import check, make
from hardware import HAS_GPU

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


@contextlib.contextmanager
def autocast_on_fakes(device):
    """`torch.autocast` turns itself off where the device is missing."""
    torch.set_autocast_enabled(device, True)
    try:
        with FakeTensorMode():
            yield
    finally:
        torch.set_autocast_enabled(device, False)


@pytest.mark.parametrize("name", ["cuda", "mps", "xpu"])
@pytest.mark.parametrize(
    ("given", "affine", "out_dtype", "expected"),
    [(HALF, BFLOAT, None, FLOAT), (DOUBLE, DOUBLE, None, DOUBLE), (FLOAT, HALF, HALF, HALF)],
)
def test_result_dtype_under_autocast(name, given, affine, out_dtype, expected):
    if name == "xpu" and HAS_GPU:
        pytest.skip("where there is a GPU, fake tensors try to initialise their device")
    with autocast_on_fakes(name):
        input = torch.empty(SHAPE, dtype=given, device=f"{name}:0")
        weight = torch.empty(32, dtype=affine, device=f"{name}:0")
        assert group_norm_silu(input, 4, weight, out_dtype=out_dtype).dtype == expected
        assert group_norm_silu(input, 4, weight).dtype == torch.group_norm(input, 4, weight).dtype


def test_cpu_autocast_leaves_the_dtype_alone():
    input, weight, _ = make(SHAPE, "cpu", BFLOAT)
    with torch.autocast("cpu"):
        assert group_norm_silu(input, 4, weight.float()).dtype == BFLOAT
        assert torch.group_norm(input, 4, weight.float()).dtype == BFLOAT


def test_float8_parameters_under_autocast(device, launches, monkeypatch):
    monkeypatch.setattr(context, "_AUTOCAST_WIDENS", {device.type})
    input, *parameters = make(SHAPE, device, BFLOAT)
    narrow = [parameter.to(torch.float8_e4m3fn) for parameter in parameters]
    with torch.autocast(device.type):
        output = group_norm_silu(input, 4, *narrow)
        assert torch.equal(output, group_norm_silu(input, 4, *(t.float() for t in narrow)))
    assert (output.dtype, len(launches)) == (FLOAT, 2)
