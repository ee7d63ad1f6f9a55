"""One trace serves every size, and gives what stock gives at each."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fused_groupnorm import fuse
from fused_groupnorm.fusing.traced import tracing
from fused_groupnorm.graph.ops import conv_ops, norm_ops
from fused_groupnorm.norm.launching import launcher

from fusing import DEVICE, prepared, randn
from graphs import (  # noqa: F401
    Parts,
    any_kernel,
    assert_same_step,
    fresh_dynamo,
    fused_calls,
    observed,
)
from idioms import Blocks, Swish

stand_in = pytest.mark.usefixtures("any_kernel")


def traces_for(function, *shapes, trains=False):
    """Compares with stock at each shape in turn. Returns how many traces each has caused."""
    stock = function if isinstance(function, nn.Module) else Parts(function, len(shapes[0]) - 2)
    model = copy.deepcopy(stock)
    report, counts = fuse(model, graph=True), []
    for shape in shapes:
        before, input = len(report.traces), randn(*shape)
        with fused_calls() as norms:
            actual = observed(model, model, [input], trains)
        assert_same_step(actual, observed(stock, stock, [input], trains), 1e-4)
        assert norms
        counts.append(len(report.traces) - before)
    assert "Stock code" not in str(report)
    return counts


def block(m, x):
    return m.second(F.silu(m.norm(m.first(x)))) + x


@stand_in
@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("first", [1, 8])  # the second equals the channels, height and width
def test_no_size_or_batch_traces(first, trains):
    shapes = (first, 8, 8, 8), (3, 8, 5, 12), (1, 8, 40, 30), (17, 8, 2, 2)
    assert traces_for(block, *shapes, trains=trains) == [1, 0, 0, 0]


@stand_in
@pytest.mark.parametrize("shapes", [[(1, 8, 9), (2, 8, 4)], [(1, 8, 3, 4, 4), (2, 8, 7, 3, 5)]])
def test_no_length_or_number_of_frames_traces(shapes):
    assert traces_for(block, *shapes) == [1, 0]


def as_tokens(m, x):
    """For one sample, PyTorch no longer takes this for channels-last."""
    tokens = F.silu(m.norm(x)).flatten(2).transpose(1, 2).contiguous()
    return m.first(tokens.transpose(1, 2).reshape(x.shape) + x)


def with_frames_in_the_batch(m, x):
    h = F.silu(m.norm(x)).transpose(1, 2)
    return h.reshape(-1, *h.shape[2:]) * 2


ONE_SAMPLE_DIFFERS = {
    "branch": lambda m, x: block(m, x) * (2 if len(x) == 1 else 3),
    "squeeze": lambda m, x: (h := block(m, x).squeeze()) * h.dim(),
    "slice": lambda m, x: (h := block(m, x)[:2]) * len(h),
    "chunk": lambda m, x: block(m, x).chunk(2)[-1],
    "broadcast": lambda m, x: block(m, x) * m.scale + m.shift,
    "mask": lambda m, x: F.dropout(as_tokens(m, x), 0.5),
    "layout": as_tokens,
    "branch on layout": lambda m, x: (h := as_tokens(m, x)) * (2 if h.is_contiguous() else 3),
    "noise": lambda m, x: torch.empty_like(as_tokens(m, x)).normal_(),
    "view or copy": lambda m, x: ((h := as_tokens(m, x)).flatten(1).mul_(2).sum(), h + 0),
    "shared results": lambda m, x: ((h := as_tokens(m, x)).contiguous(), h.flatten(1)),
    "part of the result": lambda m, x: as_tokens(m, x)[:, :4],
    "term for all samples": lambda m, x: F.silu(m.norm(x + x[:1] * 2) * x.mean(0, True)),
    "weight for each sample": lambda m, x: (
        F.silu(F.normalize(m.first(x), dim=1) * x.mean((2, 3), True)) + block(m, x)
    ),
}


@stand_in
@pytest.mark.parametrize("batches", [(1, 2), (2, 1)])
@pytest.mark.parametrize("name", ONE_SAMPLE_DIFFERS)
def test_one_sample_is_as_in_stock(name, batches):
    counts = traces_for(ONE_SAMPLE_DIFFERS[name], *[(batch, 8, 6, 4) for batch in batches])
    assert name != "layout" or counts == [1, 0]


@stand_in
@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("batches", [(1, 2), (2, 1)])
def test_one_video_is_a_view_where_two_are_a_copy(batches, trains):
    traces_for(with_frames_in_the_batch, *[(batch, 8, 3, 4, 5) for batch in batches], trains=trains)


@stand_in
def test_models_own_branch_traces_once_for_each_side():
    def function(m, x):
        return block(m, F.pad(x, (0, 1)) if x.shape[-1] % 2 else x)

    assert traces_for(function, *[(2, 8, 4, width) for width in (4, 5, 8, 9)]) == [1, 1, 0, 0]


@stand_in
def test_padding_to_even_sizes_at_each_level_traces_once():
    def function(m, x):
        for _ in range(3):
            x = F.avg_pool2d(F.pad(F.silu(m.norm(x)), (0, x.shape[3] % 2, 0, x.shape[2] % 2)), 2)
        return x

    assert traces_for(function, (2, 8, 32, 32), (2, 8, 48, 64)) == [1, 0]


@stand_in
def test_einops_takes_any_size():
    rearrange = pytest.importorskip("einops").rearrange

    def function(m, x):
        tokens = rearrange(block(m, x), "b c h w -> b (h w) c")
        return rearrange(tokens, "b (h w) c -> b c h w", h=x.shape[2])

    assert traces_for(function, (2, 8, 4, 6), (3, 8, 5, 7)) == [1, 0]


@stand_in
def test_code_that_needs_fixed_sizes_gets_them():
    def function(m, x):
        return block(m, x) * math.gcd(x.shape[2], x.shape[3])

    assert traces_for(function, (2, 8, 4, 6)) == [2]  # the first is for any size


@stand_in
def test_a_view_and_a_plain_tensor_share_a_graph():
    model = Parts(block)
    report = fuse(model, graph=True)
    with torch.no_grad():
        for input in randn(4, 8, 6, 4)[:2], randn(2, 8, 5, 5), randn(2, 8 * 9).view(2, 8, 3, 3):
            model(input)
    assert len(report.traces) == 1


@stand_in
def test_small_first_call_does_not_cost_large_ones_their_rewrites(monkeypatch):
    monkeypatch.setattr(conv_ops, "FEWEST_TO_FOLD", 1000)
    folded, fold = [], conv_ops.upsampling_weight

    def function(m, x):
        return m.second(F.silu(m.other_norm(m.third(F.interpolate(block(m, x), scale_factor=2.0)))))

    model = Parts(function)
    report = fuse(model, graph=True)
    with torch.no_grad():
        model(randn(1, 8, 4, 4))
        monkeypatch.setattr(conv_ops, "upsampling_weight", lambda w: folded.append(1) or fold(w))
        for size, count in (4, 0), (16, 1):
            model(randn(1, 8, size, size))
            assert len(folded) == count
    assert len(report.traces) == 1
    assert traces_for(function, (1, 8, 4, 4), (2, 8, 16, 16))[1] == 0


@stand_in
def test_tensors_too_large_for_32_bit_indices_get_their_own_graph(monkeypatch):
    monkeypatch.setattr(tracing, "MOST_ELEMENTS", 1000)
    assert traces_for(block, *[(1, 8, n, n) for n in (4, 11, 12, 20)]) == [1, 0, 1, 0]


def test_kernels_of_a_new_size_are_compiled_together(device, launches, monkeypatch):
    monkeypatch.setattr(norm_ops, "FEWEST_TO_SUM", 2000)
    foreseen, first_launches = [], launcher.first_launches
    monkeypatch.setattr(
        launcher,
        "first_launches",
        lambda p, limits: foreseen.append(p) or first_launches(p, limits),
    )
    model = prepared(Blocks(Swish))
    report = fuse(model, graph=True)
    with torch.no_grad():
        for shape in (2, 8, 4, 4), (2, 8, 10, 14):
            launches.clear()
            model(randn(*shape))
            model(randn(*shape))
            assert {plan.problem for plan in launches} == set(foreseen)
            assert len(foreseen) == len(set(foreseen))
            foreseen.clear()
    assert len(report.traces) == 1


@stand_in
def test_frames_that_divide_a_batch_do_not_take_minutes():
    def function(m, x, frames):
        for _ in range(6):
            count, total = frames.shape[1], len(x)
            video = x.reshape(total // count, count, *x.shape[1:]).transpose(1, 2)
            x = F.silu(m.norm(video)).transpose(1, 2).reshape(total, *x.shape[1:])
        return x

    model, stock = Parts(function), Parts(function)
    report = fuse(model, graph=True)
    with torch.no_grad():
        for count in 3, 5:  # in one video
            x, frames = randn(count, 8, 4, 4), torch.zeros(1, count, device=DEVICE)
            torch.testing.assert_close(model(x, frames), stock(x, frames))
        assert len(report.traces) == 1
        for videos in 2, 3:
            x, frames = randn(videos * 3, 8, 4, 4), torch.zeros(videos, 3, device=DEVICE)
            torch.testing.assert_close(model(x, frames), stock(x, frames))
    assert "size mismatch at index 0" in report.traces[-1].cause  # it was made a constant
    assert report.fused
