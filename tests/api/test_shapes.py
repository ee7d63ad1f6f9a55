"""Any rank, size and group count."""

import pytest
import torch

from fused_groupnorm import group_norm_silu

from checks import check, make, results


@pytest.mark.parametrize("per_group", [1, 2, 3, 10, 30])
@pytest.mark.parametrize("side", [3, 7, 11])
def test_awkward_sizes(device, layout, per_group, side):
    input, weight, bias = make((2, 32 * per_group, side, side), device, torch.bfloat16, layout)
    check(input, 32, weight, bias)


@pytest.mark.parametrize("length", [*range(64, 73), 31999])
def test_rows_that_start_anywhere_in_a_vector(device, length):
    input, weight, bias = make((2, 9, length), device, torch.bfloat16)
    check(input, 9, weight, bias)


@pytest.mark.parametrize(
    ("shape", "groups"),
    [
        ((5, 12), 3),
        ((1, 4099), 1),
        ((3, 6, 1, 1), 2),
        ((3, 1, 5, 7), 1),
        ((2, 6, 50), 6),
        ((2, 6, 2, 3, 4, 5), 2),
        ((2, 1031, 2, 2), 1031),
        ((1, 2 * 1031, 2, 2), 2),
    ],
    ids=str,
)
def test_ranks_and_group_counts(device, layout, shape, groups):
    input, weight, bias = make(shape, device, layout=layout)
    check(input, groups, weight, bias)


def test_one_element_per_group(device):
    input, weight, bias = make((3, 8), device)
    output, *gradients = results(group_norm_silu, input, 8, weight, bias, torch.ones_like(input))
    torch.testing.assert_close(output, torch.nn.functional.silu(bias).expand(3, 8))
    assert gradients[0].abs().max() < 1e-4  # zero, but for rounding times 1 / sqrt(eps)
    assert not gradients[1].any()


@pytest.mark.parametrize(("shape", "groups"), [((66000, 4, 2), 1), ((1, 66000, 4), 66000)], ids=str)
def test_more_samples_or_groups_than_a_grid_dimension_holds(device, shape, groups):
    input, weight, bias = make(shape, device)
    check(input, groups, weight, bias)


def test_empty_batch(device):
    shape = (0, 8, 4, 4)
    input, weight, bias = make(shape, device)
    output, grad_input, *affine = results(group_norm_silu, input, 2, weight, bias, input)
    assert output.shape == grad_input.shape == shape
    assert all(torch.equal(gradient, torch.zeros_like(weight)) for gradient in affine)
