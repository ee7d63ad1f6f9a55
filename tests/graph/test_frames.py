"""The ways in which causal video models pad and keep frames."""

import pytest
import torch
import torch.nn.functional as F

from fused_groupnorm.graph.ops import conv_ops

from graphs import any_kernel, compare, fresh_dynamo, sample, targets  # noqa: F401

pytestmark = pytest.mark.usefixtures("any_kernel")


def activated(m, x):
    return F.silu(m.norm(m.first(x)))


def causal(m, x):
    return F.conv3d(x, m.second.weight, m.second.bias, padding=(0, 1, 1))


def zeros_for(x, frames):
    return torch.zeros([*x.shape[:2], frames, *x.shape[3:]], device=x.device)


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("kept", [0, 1])
def test_joined_zeros_are_padding(kept, trains):
    def function(m, x, cache):
        h = activated(m, x)
        return causal(m, torch.cat([zeros_for(h, 2 - kept), *[cache] * kept, h], 2))

    result = compare(function, sample(2, 4, 6), sample(1, 4, 6), trains=trains)
    assert result.norms[0].form.pad == (0, 0, 0, 0, 2, 0)
    assert not {"cat", "zeros", "pad"} & set(result.ops)


def test_zeros_that_are_written_to_are_no_padding():
    def function(m, x):
        front = zeros_for(x, 2)
        front[:, 0] = 1
        return causal(m, torch.cat([front, activated(m, x)], 2))

    assert "zeros" in compare(function, sample(2, 4, 6), trains=False).ops


@pytest.mark.parametrize(("frames", "padding"), [(1, 0), (2, 0), (1, 1)])
def test_weight_that_is_cut_for_one_frame(frames, padding):
    def function(m, x):
        return F.conv3d(activated(m, x), m.second.weight[:, :, -1:], padding=(padding, 1, 1))

    result = compare(function, sample(frames, 4, 6), trains=False)
    assert (conv_ops.frame_convolution in targets(result)) == ((frames, padding) == (1, 0))


def test_view_for_a_later_chunk_does_not_keep_the_joined_frames():
    def function(m, x, cache):
        results = []
        for chunk in (x, 2 * x):
            h = activated(m, chunk)
            joined, cache = torch.cat([cache, h], 2), h[:, :, -2:]
            results.append(causal(m, joined))
        return results

    result = compare(function, sample(2, 4, 6), sample(2, 4, 6), trains=False)
    assert all(norm.form.pad for norm in result.norms)
    assert [
        node.kwargs["kept_frames"] for node in result.nodes if "kept_frames" in node.kwargs
    ] == [2]
