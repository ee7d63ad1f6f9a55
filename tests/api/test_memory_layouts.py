"""Any strides, offset and alignment go in; a predictable layout comes out."""

import pytest
import torch

from fused_groupnorm import group_norm_silu

from checks import check, in_layout, make


def has_layout(tensor, layout):
    return (tensor if layout == "contiguous" else tensor.movedim(1, -1)).is_contiguous()


def at_offset(tensor, offset):
    """The same values and strides, as a slice of a flat buffer."""
    buffer = tensor.new_full((tensor.numel() + offset + 8,), torch.nan)
    return buffer.as_strided(tensor.shape, tensor.stride(), offset).copy_(tensor)


@pytest.mark.parametrize("gradient_layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("shape", [(2, 16, 16, 20), (2, 16, 4, 8, 10)], ids=str)
def test_results_follow_the_inputs_layout(any_path, shape, layout, gradient_layout):
    input, weight, bias = make(shape, any_path, layout=layout)
    grad_output = in_layout(torch.randn_like(input), gradient_layout)
    output, grad_input, *_ = check(input, 4, weight, bias, grad_output)
    assert has_layout(output, layout)
    assert has_layout(grad_input, layout)


@pytest.mark.parametrize("source", [(), (16, 1, 1), (2, 1, 6, 1)], ids=str)
def test_expanded_gradient(device, layout, source):
    input, weight, bias = make((2, 16, 6, 8), device, layout=layout)
    check(input, 4, weight, bias, torch.randn(source, device=device).expand_as(input))


@pytest.mark.parametrize(
    "view",
    [lambda x: x[:, :16], lambda x: x[::2, 16:], lambda x: x[:, ::2, 1:, ::3]],
    ids=["channels", "samples", "everything"],
)
def test_slices_keep_their_layout(device, layout, view):
    input, weight, bias = make((4, 32, 6, 9), device, layout=layout)
    output, grad_input, *_ = check(view(input), 4, weight[::2], bias[16:])
    assert has_layout(output, layout)
    assert has_layout(grad_input, layout)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.transpose(2, 3),
        lambda x: in_layout(x, "channels_last").transpose(2, 3),
        lambda x: in_layout(x.flatten(2), "channels_last"),
        lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
        lambda x: x[:, :1].expand_as(x),
        lambda x: torch._neg_view(x),
    ],
    ids=["transposed", "transposed last", "rank 3 last", "channels first", "expanded", "negated"],
)
def test_other_views_give_contiguous_results(device, view):
    input, weight, bias = make((2, 16, 6, 8), device)
    group_norm_silu(input, 4, weight, bias)  # a cached plan for it must not be taken for the view
    output, grad_input, *_ = check(view(input), 4, weight, bias)
    assert output.is_contiguous()
    assert grad_input.is_contiguous()


@pytest.mark.parametrize(
    ("shape", "strides", "expected"),
    [
        ((1, 16, 4, 4), (16, 1, 64, 16), "channels_last"),
        ((2, 16, 1, 6), (96, 1, 7, 16), "channels_last"),
        ((1, 16, 1, 6), (1, 6, 1, 1), "contiguous"),
        ((2, 1, 4, 6), (24, 1, 6, 1), "contiguous"),
        ((3, 16, 1, 1), (16, 1, 16, 999), "contiguous"),
    ],
    ids=str,
)
def test_strides_of_size_one_dimensions_are_ignored(device, shape, strides, expected):
    input = torch.randn(256, device=device).as_strided(shape, strides)
    assert has_layout(check(input, 1)[0], expected)


@pytest.mark.parametrize("offset", [1, 2, 4])
@pytest.mark.parametrize("which", ["input", "parameters", "gradient"])
def test_slices_of_a_flat_buffer(device, layout, which, offset):
    input, weight, bias = make((2, 32, 10, 13), device, torch.bfloat16, layout)
    grad_output = torch.randn_like(input)
    check(input, 4, weight, bias, grad_output)  # caches the plan for aligned tensors
    if which == "input":
        input = at_offset(input, offset)
    elif which == "gradient":
        grad_output = at_offset(grad_output, offset)
    else:
        weight, bias = at_offset(weight, offset), at_offset(bias, offset + 1)
    check(input, 4, weight, bias, grad_output)
