"""A norm writes the frames that a video VAE keeps, on any GPU."""

import pytest
import torch
import torch.nn.functional as F

from fused_groupnorm.graph.ops import copies, norm_ops

from checks import in_layout
from graphs import Parts, compare, fresh_dynamo, sample, targets  # noqa: F401

pytestmark = pytest.mark.usefixtures("device")


def clip(frames):
    return in_layout(sample(frames, 3, 4), "channels_last")


def activated(m, x, kind):
    h = m.first(x)
    return F.silu(m.norm(h) if kind == "group" else F.normalize(h, dim=1) * 8**0.5)


def last_frames(h):
    return h[:, :, -2:].clone(memory_format=torch.channels_last_3d)


@pytest.fixture
def clones(monkeypatch):
    """The copies that the norm's op makes when its kernel does not write the frames."""
    made, cloned = [], norm_ops.cloned
    monkeypatch.setattr(norm_ops, "cloned", lambda *given: made.append(1) or cloned(*given))
    return made


@pytest.mark.parametrize(("kind", "frames"), [("rms", 1), ("rms", 2), ("rms", 4), ("group", 3)])
@pytest.mark.parametrize("has_cache", [False, True])
def test_no_copy_makes_them(kind, frames, has_cache, clones):
    def causal(m, x, cache):
        h = activated(m, x, kind)
        return last_frames(h), m.second(torch.cat([cache, h], 2) if has_cache else h)

    result = compare(causal, clip(frames), clip(2), trains=False)
    assert copies.cloned not in targets(result)
    assert not clones


@pytest.mark.parametrize(("frames", "zeros"), [(1, 2), (3, 2), (2, -1)])
def test_frames_that_are_kept_after_padding(frames, zeros):
    def padded(m, x):
        h = F.pad(activated(m, x, "group"), (0, 0, 0, 0, zeros, 0))
        return last_frames(h), m.second(h)

    result = compare(padded, clip(frames), trains=False)
    assert (copies.cloned in targets(result)) == (zeros < 0)


def test_a_write_through_a_view_does_not_reach_the_convolution():
    def changed(m, x):
        h = activated(m, x, "group")
        kept = last_frames(h)
        torch._foreach_mul_([kept[0]], -1)
        return kept, m.second(h)

    compare(changed, clip(2), trains=False)


def test_the_caller_may_change_them_before_backward():
    def frozen(m, x):
        h = activated(m, x, "group")
        return last_frames(h), m.second(h)

    model = Parts(frozen, 3).requires_grad_(False)
    model.second.requires_grad_(True)
    kept, output = torch.compile(model, backend="fused_groupnorm")(clip(1))
    kept.zero_()
    output.sum().backward()
    assert model.second.weight.grad.any()
