"""Upsampling goes into the convolution after it, and a pixel shuffle is one copy."""

import pytest
import torch
import torch.nn.functional as F

from fused_groupnorm.graph.ops import conv_ops, copies

from fusing import DEVICE
from graphs import any_kernel, compare, fresh_dynamo, sample, split_and_upsampled, targets  # noqa: F401

pytestmark = pytest.mark.usefixtures("any_kernel")
both_modes = pytest.mark.parametrize("trains", [False, True], ids=["inference", "training"])


def activated(m, x):
    return F.silu(m.norm(m.first(x)))


@pytest.fixture
def folds_small_images(monkeypatch):
    monkeypatch.setattr(conv_ops, "FEWEST_TO_FOLD", 0)


@both_modes
@pytest.mark.usefixtures("folds_small_images")
@pytest.mark.parametrize(
    ("upsample", "dtype", "is_folded"),
    [
        (lambda h: F.interpolate(h, scale_factor=2.0), None, True),
        (lambda h: F.interpolate(h, size=(12, 8), mode="nearest-exact"), None, True),
        (lambda h: F.interpolate(h.float(), None, (2, 2)).type_as(h), torch.bfloat16, True),
        (lambda h: F.interpolate(h, scale_factor=2.1), None, False),
        (lambda h: F.interpolate(h, scale_factor=(2, 1)), None, False),
        (lambda h: F.interpolate(h, size=(12, 9)), None, False),
        (lambda h: F.interpolate(h, scale_factor=2, mode="bilinear"), None, False),
    ],
)
def test_upsampling_is_folded(upsample, dtype, is_folded, trains):
    def function(m, x):
        return m.other_norm(m.second(upsample(activated(m, x))))

    result = compare(function, trains=trains, dtype=dtype, limit=3e-2 if dtype else 1e-4)
    assert ("conv_transpose2d" in result.ops, result.biased) == (is_folded, 0)


def test_small_image_is_not_worth_folding_the_weight():
    result = compare(lambda m, x: m.second(F.interpolate(activated(m, x), scale_factor=2.0)))
    assert "conv_transpose2d" not in result.ops


@pytest.mark.usefixtures("folds_small_images")
def test_folded_weight_follows_a_change_through_data():
    conv = torch.nn.Conv2d(8, 8, 3, padding=1).to(DEVICE, torch.float64)

    def function(x):
        return conv(F.interpolate(F.group_norm(x, 2), scale_factor=2.0))

    compiled, x = torch.compile(function, backend="fused_groupnorm"), sample(dtype=torch.float64)
    with torch.no_grad():
        compiled(x)
        conv.weight.data.mul_(-3)
        torch.testing.assert_close(compiled(x), function(x))


def doubled(h):
    return F.interpolate(h, scale_factor=(1, 2, 2))


CAUSAL = 1, 1, 1, 1, 2, 0
FRAMES = {  # what comes before the convolution, its padding, and whether it folds
    "replicate": (lambda h: F.pad(split_and_upsampled(h), CAUSAL, "replicate"), 0, True),
    "zeros": (lambda h: F.pad(split_and_upsampled(h), CAUSAL), 0, True),
    "own padding": (lambda h: F.interpolate(h, size=(6, 8, 12)), 1, True),
    "time alone": (lambda h: F.pad(doubled(h), (0, 0, 0, 0, 1, 1), "reflect"), (0, 1, 1), True),
    "twice": (lambda h: torch.cat([doubled(h)] * 2, -3), 1, True),
    "no padding": (doubled, 0, False),
    "both paddings": (lambda h: F.pad(doubled(h), CAUSAL, "replicate"), 1, False),
    "reflect": (lambda h: F.pad(doubled(h), CAUSAL, "reflect"), 0, False),
    "one side": (lambda h: F.pad(doubled(h), (2, 0, 1, 1, 2, 0), "replicate"), 0, False),
    "side by side": (lambda h: torch.cat([doubled(h), doubled(-h)], 3), 1, False),
    "other frames": (lambda h: torch.cat([doubled(h), h.repeat(1, 1, 1, 2, 2)], 2), 1, False),
    "used twice": (lambda h: (up := doubled(h)) * up.mean(), 1, False),
}


@pytest.mark.usefixtures("folds_small_images")
@pytest.mark.parametrize("name", FRAMES)
def test_upsampling_of_frames_is_folded(name):
    before, padding, is_folded = FRAMES[name]

    def function(m, x):
        h = F.conv3d(before(activated(m, x)), m.second.weight, m.second.bias, padding=padding)
        return m.other_norm(h), h

    for trains in (True, False)[: 1 + is_folded]:
        result = compare(function, sample(3, 4, 6), trains=trains)
        assert ("conv_transpose3d" in result.ops) == is_folded


def spread(h):
    """Of 8 channels, 2 remain."""
    n, _, height, width = h.shape
    return h.reshape(n, -1, 2, 2, height, width).permute(0, 1, 4, 2, 5, 3)


SHUFFLES = {  # and whether it is one copy
    "flatten": (lambda h: spread(h).flatten(4, 5).flatten(2, 3)[:, :, 1:], True),
    "view": (lambda h: spread(h).contiguous().view(2, 2, 12, 8), True),
    "channels innermost": (
        lambda h: h.view(2, 2, 1, 4, 6, 4).permute(0, 3, 4, 1, 5, 2).reshape(2, 4, 12, 4),
        True,
    ),
    "repeated": (lambda h: spread(h.repeat_interleave(4, dim=1)).reshape(2, 8, 12, 8), True),
    "channels merged": (lambda h: spread(h).reshape(2, 4, 6, 8), False),
    "changed": (lambda h: spread(h).reshape(2, 2, 12, 8).tril_(), False),
}


@both_modes
@pytest.mark.parametrize("name", SHUFFLES)
def test_pixel_shuffle_is_one_copy(name, trains):
    shuffle, is_one_copy = SHUFFLES[name]

    def function(m, x):
        h = shuffle(m.second(activated(m, x)))
        h = F.conv2d(F.group_norm(h, 2), m.third.weight[:, : h.shape[1]], padding=1)
        return m.shortcut(m.other_norm(m.third(F.group_norm(h, 4))))

    result = compare(function, trains=trains)
    assert (copies.shuffled in targets(result)) == is_one_copy
    if is_one_copy:
        (copy,) = (node for node in result.nodes if node.target is copies.shuffled)
        assert (copy.args[1] is not None) == (not trains and name != "repeated")
