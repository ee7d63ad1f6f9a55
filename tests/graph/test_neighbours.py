"""The passes between two convolutions go into the norm, or into a convolution."""

import pytest
import torch
import torch.nn.functional as F

from fused_groupnorm.graph.ops import conv_ops, copies
from fused_groupnorm.norm.execution import dispatch

from fusing import DEVICE, with_kernels  # noqa: F401
from graphs import autocast, compare, fresh_dynamo, sample, split_and_upsampled, targets  # noqa: F401

both_modes = pytest.mark.parametrize("trains", [False, True], ids=["inference", "training"])


def activated(m, x):
    return F.silu(m.norm(m.first(x)))


def volume():
    return sample(3, 4, 6)


@both_modes
def test_residual_sum_takes_the_biases_of_both_sides(trains):
    def function(m, x):
        total = m.first(x) + m.shortcut(x)
        return total * m.second(F.silu(m.norm(total)))

    result = compare(function, trains=trains)
    assert (result.terms, result.biased) == ([{"add", "residual"}], 1)
    assert result.norms[0].has_kernel


def test_sum_that_nothing_else_reads_is_not_written(monkeypatch):
    totals, forward = [], dispatch.Call.forward
    monkeypatch.setattr(dispatch.Call, "forward", lambda *a: totals.append(a[4]) or forward(*a))
    result = compare(lambda m, x: m.second(F.silu(m.norm(x + m.first(x)))), trains=False)
    assert (result.terms, totals) == ([{"add", "residual"}], [None])


def test_norm_moves_ahead_of_another_reader_of_the_sum():
    def function(m, x):
        total = x + m.first(x)
        skip = m.third(total)
        return skip * F.silu(m.norm(total))

    assert compare(function).terms == [{"add", "residual"}]


def overwrites_a_summand(m, x):
    total = x + m.first(x.clone())
    x.mul_(2)
    return m.norm(total)


def overwrites_the_sum(m, x):
    total = x + m.first(x)
    h = m.norm(total)
    total[:, :2] = 0
    return h + total


@pytest.mark.parametrize(
    "function",
    [
        overwrites_a_summand,
        overwrites_the_sum,
        lambda m, x: m.norm(torch.add(x, m.first(x), alpha=2)),
        lambda m, x: m.norm(x[:, :, :1] + m.first(x)),
        lambda m, x: m.norm(x + x),
    ],
)
def test_sums_that_stay(function):
    assert "residual" not in compare(function, trains=False).terms[0]


def test_residual_stream_stays_float32_under_autocast():
    def function(m, x):
        with autocast():
            total = x + m.first(x)
            return total * m.second(F.silu(m.norm(total)))

    assert compare(function, limit=2e-2).terms == [{"add", "residual"}]


@both_modes
@pytest.mark.parametrize(
    ("function", "terms"),
    [
        (lambda m, x: F.relu(m.norm(m.first(x)) + x), {"add", "shift"}),
        (lambda m, x: F.relu(m.norm(x) * m.first(x) + m.second(x)), {"factor", "shift"}),
        (lambda m, x: F.relu(m.norm(x) * (1 + m.first(x))), {"scale"}),
    ],
)
def test_full_size_modulation(function, terms, trains):
    result = compare(function, trains=trains)
    assert (result.activations, result.terms) == (["relu"], [terms])
    assert result.norms[0].has_kernel


@both_modes
def test_zero_padding_goes_to_the_convolution(trains):
    def function(m, x):
        return F.conv2d(F.pad(activated(m, x), (1, 1, 2, 2)), m.second.weight, padding=(0, 1))

    result = compare(function, trains=trains)
    assert {"pad", "our_copy"}.isdisjoint(result.ops)
    assert not result.norms[0].form.pad


@both_modes
@pytest.mark.parametrize(
    ("amounts", "mode", "in_norm"),
    [
        ((1, 1, 1, 1, 2, 0), "replicate", (1, 1, 1, 1, 2, 0)),
        ((1, 2, 2, 1, 0, 1), "reflect", (1, 2, 2, 1, 0, 1)),
        ((1, 1, 1, 1, 2, 0), "constant", (0, 0, 0, 0, 2, 0)),
    ],
)
def test_norm_writes_the_padded_tensor(amounts, mode, in_norm, trains):
    def function(m, x):
        return F.conv3d(F.pad(activated(m, x), amounts, mode), m.second.weight)

    result = compare(function, volume(), trains=trains)
    assert [(n.form.pad, n.form.pad_mode, n.has_kernel) for n in result.norms] == [
        (in_norm, mode, True)
    ]
    assert {"pad", "our_copy"}.isdisjoint(result.ops)


@pytest.mark.parametrize(
    "pad",
    [
        lambda h: F.pad(h, (1, 1, 1, 1), value=0.5),
        lambda h: F.pad(h, (1, 1, 1, 1), "circular"),
        lambda h: F.pad(h, (-1, -1, 1, 1)),
        lambda h: F.pad(h, (2, -1, 1, 1), "replicate"),
        lambda h: F.pad(h, (0, 0, 0, 0, 0, 0, 1, 1)),
    ],
)
def test_odd_padding(pad):
    assert compare(lambda m, x: m.second(pad(activated(m, x)))).activations == ["silu"]


@both_modes
@pytest.mark.parametrize(
    ("join", "amounts"),
    [
        (lambda h: torch.cat([h[:, :, :1]] * 2 + [h], 2), (2, 0)),
        (
            lambda h: torch.concatenate(
                [h[:, :, :1, :, :].repeat((1, 1, 3, 1, 1)), h, h[:, :, -1:]], dim=-3
            ),
            (3, 1),
        ),
    ],
)
def test_repeated_frames_are_padding(join, amounts, trains):
    result = compare(lambda m, x: m.second(join(activated(m, x))), volume(), trains=trains)
    assert result.norms[0].form[:2] == ((0, 0, 0, 0, *amounts), "replicate")


def test_other_frames_are_not_padding():
    def function(m, x):
        h = activated(m, x)
        return m.second(torch.cat([h[:, :, -1:], h, h[:, :, :1]], 2))

    assert not compare(function, volume()).norms[0].form.pad


@both_modes
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("cached", [1, 2, 3])
def test_norm_writes_behind_cached_frames(cached, dynamic, trains):
    def function(m, x, cache):
        h = activated(m, x)
        kept = h[:, :, -2:].clone()
        joined = F.pad(torch.cat([cache, h], 2), (1, 1, 1, 1, 2 - cache.shape[2], 0))
        return F.conv3d(joined, m.second.weight), kept

    result = compare(function, volume(), sample(cached, 4, 6), trains=trains, dynamic=dynamic)
    assert [(n.form.pad, n.has_kernel) for n in result.norms] == [((0, 0, 0, 0, 2, 0), True)]
    assert {"cat", "pad"}.isdisjoint(result.ops)
    assert {copies.joined, copies.padded}.isdisjoint(targets(result))


def test_cache_that_changes_after_the_norm_is_read_late():
    def function(m, x, cache):
        h = activated(m, x)
        kept = h[:, :, -2:].clone()
        cache.mul_(2)
        return m.second(torch.cat([cache, h], 2)), kept

    assert not compare(function, volume(), volume(), trains=False).norms[0].form.pad


@both_modes
def test_sequence_with_channels_innermost_takes_all_of_it(trains):
    def function(m, x, cache):
        total = x.mT.contiguous().mT + x.mT.sin().contiguous().mT
        return m.second(torch.cat([cache, F.silu(m.norm(total))], 2)) * total.sum()

    (norm,) = compare(function, sample(6), sample(2), trains=trains).norms
    assert (norm.terms, norm.form.pad) == ({"residual"}, (0, 0, 2, 0))


@both_modes
@pytest.mark.parametrize(
    "copy",
    [
        lambda h: F.pad(h, (1, 1, 2, 0, 0, 2), "replicate"),
        lambda h: F.pad(h, (1, 2, 3, 1, 2, 1), "reflect"),
        lambda h: F.pad(h, (1, 0, 0, 1), value=2.0),
        lambda h: F.interpolate(h, scale_factor=(1, 2, 4)),
        lambda h: F.interpolate(h, size=(6, 4, 12)),
        lambda h: F.interpolate(h, scale_factor=1.5),
        lambda h: torch.cat([h[:, :, 1:].clone(), h], 2),
        lambda h: torch.stack([h, h.sin()], 3).flatten(2, 3),
        split_and_upsampled,
    ],
)
def test_volumes_stay_channels_last(copy, trains):
    def function(m, x):
        return m.third(m.other_norm(m.second(copy(m.third(activated(m, x))))))

    result = compare(function, volume(), trains=trains)
    assert [norm.is_channels_last for norm in result.norms] == [True, True]
    assert "our_copy" in result.ops


def test_bias_passes_the_unfolding_of_frames():
    def function(m, x):
        h = m.first(x).view(1, 2, 8, 6, 4).permute(0, 2, 1, 3, 4)
        return F.silu(m.norm(h))

    result = compare(function)
    assert (result.terms, result.biased) == ([{"add"}], 0)


def test_bias_passes_a_pointwise_shortcut():
    def function(m, x):
        h = m.first(x) + m.shift
        return m.other_norm(m.shortcut(h) + m.second(F.silu(m.norm(h))))

    result = compare(function, trains=False)
    assert (result.terms, result.biased) == ([{"add"}, {"add", "residual"}], 0)
    assert conv_ops.convolved_term in targets(result)


@both_modes
def test_pointwise_convolution_adds_its_bias_as_it_writes(trains):
    def function(m, x):
        return m.second(m.shortcut(activated(m, x)))

    result = compare(function, trains=trains, dtype=torch.bfloat16, limit=3e-2)
    assert conv_ops.pointwise_convolution in targets(result)


def test_latent_is_upsampled_once_for_all_norms():
    def function(m, x, z):
        for norm in (m.norm, m.other_norm):
            x = norm(x) * m.shortcut(F.interpolate(z[:, :, 1:], size=x[:, :, :].shape[-3:]))
        return x

    result = compare(function, volume(), sample(4, 2, 3))
    assert result.terms == [{"factor"}] * 2
    assert targets(result).count(F.interpolate) + targets(result).count(copies.upsampled) == 1


@both_modes
def test_idle_contiguous_does_not_hide_a_residual_sum(trains):
    def function(m, x):
        total = (x + m.first(x)).contiguous()
        return total + m.second(F.silu(m.norm(total)))

    assert compare(function, trains=trains).terms == [{"add", "residual"}]


@both_modes
@pytest.mark.parametrize(
    ("frames", "amounts", "options", "is_skipped"),
    [
        (1, (1, 1, 1, 1, 2, 0), {}, True),
        (1, (0, 0, 0, 0, 2, 0), {"stride": 2}, True),
        (2, (1, 1, 1, 1, 2, 0), {}, False),
        (1, (1, 1, 1, 1, 3, 0), {}, False),
        (1, (1, 1, 1, 1, 2, 1), {}, False),
        (1, (0, 0, 0, 0, 2, 0), {"padding": 1}, False),
        (1, (0, 0, 0, 0, 2, 0), {"padding": "same"}, False),
    ],
)
def test_one_frame_meets_only_the_last_tap(frames, amounts, options, is_skipped, trains):
    def function(m, x):
        return F.conv3d(F.pad(activated(m, x), amounts), m.second.weight, m.second.bias, **options)

    result = compare(function, sample(frames, 4, 6), trains=trains)
    assert (conv_ops.frame_convolution in targets(result)) == is_skipped


@both_modes
def test_embedding_is_activated_once_for_all_blocks(trains):
    def function(m, x):
        embedding = m.shift * 2
        h = m.norm(m.first(x) + F.silu(embedding))
        return m.other_norm(m.second(h) + F.silu(embedding))

    assert compare(function, trains=trains).ops.count("silu") == 1
