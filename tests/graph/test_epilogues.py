"""Norms in chunks, PReLU, a residual after an RMS norm, and a scale and shift at low resolution."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fused_groupnorm import fuse
from fused_groupnorm.strided.variant import Formula

from fusing import prepared, randn, with_kernels  # noqa: F401
from graphs import Parts, any_kernel, autocast, compare, fresh_dynamo, sample  # noqa: F401


def rms(m, h):
    moved = h.movedim(1, -1)
    return (
        moved * (moved.float().pow(2).mean(-1, keepdim=True) + 1e-5).rsqrt() * m.weight
    ).movedim(-1, 1)


JOINED = {
    "split": lambda m, h: F.silu(torch.cat([m.norm(part) for part in h.split(1)])),
    "one chunk": lambda m, h: F.silu(torch.cat([m.norm(part) for part in h.split(8)])),
    "sizes": lambda m, h: F.silu(torch.cat([m.norm(part) for part in h.split([1, 1])])),
    "activation inside": lambda m, h: torch.cat([F.silu(m.norm(part)) for part in h.chunk(2)]),
    "rows": lambda m, h: F.silu(torch.cat([rms(m, part) for part in h.chunk(3, 2)], 2)),
}
NOT_JOINED = {
    "rows": lambda m, h: torch.cat([m.norm(part) for part in h.chunk(2, 2)], 2),
    "reversed": lambda m, h: torch.cat([m.norm(part) for part in h.split(1)[::-1]]),
    "two norms": lambda m, h: torch.cat(
        [n(x) for n, x in zip((m.norm, m.other_norm), h.split(1), strict=True)]
    ),
    "other dimension": lambda m, h: torch.cat([m.norm(part) for part in h.split(1)], 2),
    "some": lambda m, h: torch.cat([m.norm(part) for part in h.repeat(2, 1, 1, 1).split(1)[:2]]),
    "changed": lambda m, h: torch.cat([(m.norm(part), h.add_(1))[0] for part in h.split(1)]),
}


@pytest.mark.usefixtures("any_kernel")
@pytest.mark.parametrize("name", JOINED)
def test_chunks_become_one_norm(name):
    result = compare(lambda m, x: m.second(JOINED[name](m, m.first(x))))
    assert (result.activations, result.terms) == (["silu"], [{"add"}])
    assert "cat" not in result.ops


@pytest.mark.usefixtures("any_kernel")
@pytest.mark.parametrize("name", NOT_JOINED)
def test_chunks_that_are_not_one_norm(name):
    assert len(compare(lambda m, x: NOT_JOINED[name](m, m.first(x)), trains=False).norms) == 2


@pytest.mark.usefixtures("any_kernel")
@pytest.mark.parametrize("count", [1, 2])
def test_chunks_that_are_made_without_gradients(count):
    def function(m, x):
        h = m.first(x)
        with torch.no_grad():
            parts = h.chunk(count)
        return m.second(torch.cat([m.norm(part) for part in parts]))

    assert len(compare(function).norms) == count


@pytest.mark.usefixtures("with_kernels")
@pytest.mark.parametrize("slopes", [1, 8])
def test_prelu(slopes):
    result = compare(lambda m, x: m.second(F.prelu(F.instance_norm(m.first(x)), m.bias[:slopes])))
    assert result.terms == [{"add", "slope"}]
    assert "prelu" not in result.ops


@pytest.mark.usefixtures("any_kernel")
def test_prelu_under_autocast():
    def function(m, x):
        with autocast():
            return m.second(F.prelu(m.norm(m.first(x)), m.other_norm.bias))

    assert compare(function, limit=3e-2).terms == [{"add", "slope"}]


@pytest.mark.usefixtures("any_kernel")
def test_residual_after_an_rms_norm():
    result = compare(lambda m, x: m.third(rms(m, m.second(h := m.first(x))) + h))
    assert result.terms == [{"add", "shift"}]


@pytest.mark.usefixtures("any_kernel")
@pytest.mark.parametrize(
    ("activation", "trains", "is_taken"),
    [(F.relu_, True, False), (F.relu_, False, True), (F.silu, True, True)],
)
def test_a_residual_that_backward_would_have_to_keep(activation, trains, is_taken):
    result = compare(
        lambda m, x: m.third(activation(m.norm(m.first(x)) + m.second(x))), trains=trains
    )
    assert ("shift" in result.terms[0]) == is_taken


@pytest.mark.usefixtures("any_kernel")
@pytest.mark.parametrize(
    ("after", "reason"),
    [
        (lambda m, h: F.elu(h, 0.5), "the kernel has no elu with these options"),
        (lambda m, h: F.prelu(h * m.scale, m.bias), "the kernel has no prelu with these options"),
        (lambda m, h: F.glu(h, 1), "the kernel has no glu"),
        (lambda m, h: F.relu(torch.cat([h, m.shift.expand(2, 8, 6, 4)])), "cat comes between"),
        (lambda m, h: F.relu(F.dropout(h)), "dropout comes between"),
    ],
)
def test_the_report_names_an_activation_that_is_left(after, reason):
    model = Parts(lambda m, x: after(m, m.norm(x)))
    report = fuse(model, graph=True)
    model(sample())
    assert f"without the activation, because {reason}" in report.norm_only["norm"]


class SpatialNorm(nn.Module):
    def __init__(self, rank, upsample, pad=None):
        super().__init__()
        conv, self.upsample, self.pad = getattr(nn, f"Conv{rank}d"), upsample, pad
        self.first, self.second, self.last = (conv(8, 8, 3, padding=1) for _ in range(3))
        self.scale, self.shift, self.norm = conv(3, 8, 1), conv(3, 8, 1), nn.GroupNorm(2, 8)

    def forward(self, x, small):
        h = self.first(x)
        h = h + self.second(h) if self.pad else h
        large = self.upsample(small, h.shape[2:])
        y = F.silu(self.norm(h) * self.scale(large) + self.shift(large))
        return self.last(F.pad(y, *self.pad) if self.pad else y) + h.mean()


def first_frame_apart(small, size):
    first = F.interpolate(small[:, :, :1], (1, *size[1:]))
    return torch.cat([first, F.interpolate(small[:, :, 1:], (size[0] - 1, *size[1:]))], 2)


def exact(small, size):
    return F.interpolate(small, size, mode="nearest-exact")


@pytest.mark.usefixtures("with_kernels")
@pytest.mark.parametrize(
    ("size", "small", "upsample", "pad", "is_one_pass"),
    [
        ((8, 12), (2, 6), F.interpolate, None, True),
        ((8, 12), (3, 5), exact, None, False),
        ((8, 12), (4, 6), exact, ((1, 2, 0, 1), "reflect"), True),
        ((5, 4, 6), (3, 2, 3), first_frame_apart, ((0, 0, 0, 0, 2, 0), "replicate"), True),
        ((5, 4, 6), (3, 2, 3), first_frame_apart, ((0, 1, 0, 0, 2, 0),), True),
    ],
)
def test_terms_stay_coarse(as_if_large, size, small, upsample, pad, is_one_pass):
    model = prepared(SpatialNorm(len(size), upsample, pad))
    result = compare(model, 3 + randn(2, 8, *size), randn(2, 3, *small), trains=False)
    assert [node.kwargs["term_upsampling"] for node in result.nodes if "eps" in node.kwargs]
    assert "interpolate" not in result.ops
    assert any(variant.formula is Formula.MODULATED_NORM for variant in as_if_large) == is_one_pass


@pytest.mark.usefixtures("any_kernel")
@pytest.mark.parametrize(("mode", "trains"), [("bilinear", False), ("nearest", True)])
def test_terms_that_get_their_full_size(mode, trains):
    model = prepared(SpatialNorm(2, lambda small, size: F.interpolate(small, size, mode=mode)))
    result = compare(model, randn(2, 8, 8, 12), randn(2, 3, 2, 6), trains=trains)
    assert not any("term_upsampling" in node.kwargs for node in result.nodes)
