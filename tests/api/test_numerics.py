"""Values that have broken other norm kernels."""

import pytest
import torch
import torch.nn.functional as F

from fused_groupnorm import group_norm_silu

from checks import check, make, results

SHAPE = (2, 32, 20, 24)


@pytest.mark.parametrize(
    ("mean", "deviation", "dtype"),
    [
        (100, 0.01, torch.float32),
        (1e4, 1, torch.float32),
        (100, 1, torch.bfloat16),
        (1e18, 1e15, torch.float32),  # the sum of squares overflows, but not that of deviations
        (2.5e17, 2e17, torch.float32),
    ],
    ids=str,
)
def test_large_mean_costs_no_accuracy(any_path, layout, mean, deviation, dtype):
    input, weight, bias = make(
        SHAPE, any_path, dtype, layout, lambda shape: mean + deviation * torch.randn(shape)
    )
    check(input, 4, weight, bias, beat_pytorch=True)


@pytest.mark.parametrize("where", [(0, 0, 0), (3, 17, 5), (-1, -1, -1)], ids=str)
def test_outlier(any_path, layout, where):
    input, weight, bias = make((1, 8, 32, 48), any_path, layout=layout)
    input[0][where] = 1e6
    check(input, 2, weight, bias)


def test_long_sums_do_not_drift(device, layout):
    shape = (1, 32, 256, 256, 72) if device.type == "cuda" else (1, 8, 64, 64, 32)
    input, weight, bias = make(shape, device, layout=layout, values=torch.rand)
    check(input, shape[1] // 8, weight, bias, beat_pytorch=True)


@pytest.mark.parametrize(
    ("value", "dtype", "eps"),
    [
        (0, torch.float32, 1e-5),
        (1234.567, torch.float32, 1e-5),
        (0, torch.float16, 1e-12),
        (60000, torch.float16, 1e-5),
    ],
    ids=str,
)
def test_constant_gives_the_activation_of_the_bias(any_path, layout, value, dtype, eps):
    input, weight, bias = make(SHAPE, any_path, dtype, layout, lambda s: torch.full(s, value))
    expected = F.silu(bias.double()).view(-1, 1, 1).expand(SHAPE).to(dtype)
    torch.testing.assert_close(group_norm_silu(input, 4, weight, bias, eps), expected)


def test_gradients_of_a_constant(any_path, layout):
    input, weight, bias = make(SHAPE, any_path, layout=layout, values=torch.zeros)
    check(input, 4, weight, bias)


def test_half_whose_square_overflows(any_path, layout):
    input, weight, bias = make(
        SHAPE, any_path, torch.float16, layout, lambda s: 60000 * (2 * torch.rand(s) - 1)
    )
    check(input, 4, weight, bias, 100 * torch.randn_like(input))


@pytest.mark.parametrize("size", [100, 10000])
def test_activation_tails(any_path, layout, size):
    input, weight, bias = make(SHAPE, any_path, layout=layout)
    check(input, 4, weight, size * bias.sign())


def test_negative_tail_keeps_its_relative_accuracy(device):
    input, _, _ = make(SHAPE, device)
    bias = torch.linspace(-60, -10, 32, device=device)
    exact = F.silu(F.group_norm(input.double(), 4) + bias.view(-1, 1, 1))
    torch.testing.assert_close(
        group_norm_silu(input, 4, None, bias).double(), exact, rtol=2e-5, atol=0
    )


@pytest.mark.parametrize("eps", [0.0, -0.01, 1, 0.5])
def test_any_eps(device, eps):
    input, weight, bias = make(SHAPE, device)
    check(input, 4, weight, bias, eps=eps)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_bad_value_spoils_its_own_group_only(any_path, layout, poison):
    input, weight, bias = make(SHAPE, any_path, layout=layout)
    grad_output = torch.randn_like(input)
    clean = results(group_norm_silu, input, 8, weight, bias, grad_output)
    input[1, 9, 3, 4] = poison
    spoilt = results(group_norm_silu, input, 8, weight, bias, grad_output)
    for before, after in zip(clean, spoilt, strict=True):
        before[(1, slice(8, 12)) if before.dim() > 1 else slice(8, 12)] = torch.nan
        torch.testing.assert_close(after, before, rtol=0, atol=0, equal_nan=True)
