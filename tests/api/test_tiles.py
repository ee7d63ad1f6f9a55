"""Moments tile by tile, merged, and each tile normalised with them."""

import contextlib

import pytest
import torch

from fused_groupnorm import merge_moments, normalize_tile, tile_moments

from checks import assert_accurate, in_layout, make, unfused_general
from slices import without_kernels


@pytest.fixture(params=["kernels", "fallback"])
def either_path(request, device, launches):
    with without_kernels() if request.param == "fallback" else contextlib.nullcontext():
        yield device
    assert bool(launches) == (request.param == "kernels")


def assert_exact(tiles, dim, num_groups, **tensors):
    """To the fixed limit, whatever PyTorch's own error."""
    add = tensors.get("add")
    moments = merge_moments(tile_moments(tile, num_groups, add=add) for tile in tiles)
    outputs = [normalize_tile(tile, moments, activation="silu", **tensors) for tile in tiles]
    doubles = {name: tensor.double() for name, tensor in tensors.items()}
    whole = torch.cat(tiles, dim).double()
    exact = unfused_general(whole, num_groups, activation="silu", **doubles)
    assert_accurate("output", torch.cat(outputs, dim), exact, None)
    return outputs


@pytest.mark.parametrize(("mean", "deviation"), [(0, 1), (100, 0.01), (1e4, 1)])
def test_uneven_and_empty_tiles(either_path, layout, mean, deviation):
    whole, weight, bias = make((2, 16, 12, 8), either_path, layout=layout)
    tiles = (mean + deviation * whole).split([0, 7, 1, 0, 4], 2)
    outputs = assert_exact(tiles, 2, 4, weight=weight, bias=bias)
    assert outputs[1].stride() == in_layout(outputs[1], layout).stride()


def test_a_tiny_tile_far_from_the_rest(either_path):
    whole, weight, bias = make((1, 4, 2001, 8), either_path)
    tiny, large = whole.split([1, 2000], 2)
    assert_exact([tiny - 31234.5, large + 10321.1], 2, 2, weight=weight, bias=bias)


@pytest.mark.parametrize("shape", [(2, 16, 1, 1), (2, 1, 1, 8)], ids=["per channel", "spatial"])
def test_terms(shape):
    whole, weight, bias = make((2, 16, 12, 8), "cpu", torch.float16)
    terms = {name: torch.randn(shape) for name in ("add", "scale", "shift")}
    outputs = assert_exact(whole.split(5, 2), 2, 4, weight=weight, bias=bias, **terms)
    assert outputs[0].dtype == torch.float16


def test_many_tiles_of_one_value_per_group():
    assert_exact((1e3 + torch.randn(1, 4, 300)).split(1, 2), 2, 4)


def test_merged_moments_merge_again():
    whole = 50 + torch.randn(2, 4, 9, dtype=torch.float64)
    first, *others = (tile_moments(tile, 2) for tile in whole.split(3, 2))
    moments = merge_moments([merge_moments(others), first])
    assert_accurate("output", normalize_tile(whole, moments), unfused_general(whole, 2), None)


def test_gradients_are_refused():
    tile, weight = torch.randn(2, 4, 3), torch.ones(4, requires_grad=True)
    moments = tile_moments(tile, 2)
    with pytest.raises(RuntimeError, match="no_grad"):
        normalize_tile(tile, moments, weight)
    with pytest.raises(RuntimeError, match="no_grad"):
        tile_moments(tile * weight[:, None], 2)
    with torch.no_grad():
        torch.testing.assert_close(normalize_tile(tile, moments, weight), unfused_general(tile, 2))


def test_moments_that_do_not_fit():
    tile = torch.randn(2, 4, 3)
    moments = tile_moments(tile, 2)
    for attempt, error, message in (
        (lambda: merge_moments([]), ValueError, "at least one tile"),
        (lambda: merge_moments([moments, tile_moments(tile, 4)]), RuntimeError, "of one tensor"),
        (lambda: merge_moments(moments), ValueError, "must come from tile_moments"),
        (lambda: normalize_tile(tile, 2), TypeError, "must come from tile_moments"),
        (lambda: normalize_tile(tile[:1], moments), RuntimeError, "moments of 1 samples"),
        (lambda: normalize_tile(tile, moments.half()), RuntimeError, "in torch.float32"),
        (lambda: normalize_tile(tile, moments.to("meta")), RuntimeError, "on meta"),
        (
            lambda: normalize_tile(tile[:, :2], moments),
            RuntimeError,
            "got 2 samples and 4 channels",
        ),
        (
            lambda: normalize_tile(tile, moments[:, :1]),
            RuntimeError,
            "got 2 samples and 2 channels",
        ),
        (lambda: normalize_tile(tile, moments[:, :0]), ValueError, "must come from tile_moments"),
        (lambda: merge_moments([moments, tile_moments(tile[:, :2], 2)]), RuntimeError, "of one"),
        (lambda: normalize_tile(tile[:, :3], moments), RuntimeError, "divisible by num_groups"),
    ):
        with pytest.raises(error, match=message):
            attempt()
