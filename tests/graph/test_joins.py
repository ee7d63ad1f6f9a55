"""Sums that write into a ``cat``, and the gradients that a norm's backward adds up for them."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import profile

from fused_groupnorm import fuse
from fused_groupnorm.graph.ops import conv_ops, copies, joins

from fusing import with_kernels, without_tf32  # noqa: F401
from graphs import Parts, any_kernel, autocast, compare, fresh_dynamo, sample, targets  # noqa: F401


def up_block(m, joined):
    h = F.silu(F.group_norm(joined, 4))
    return F.conv2d(h, m.third.weight.repeat(1, 2, 1, 1), padding=1) + joined[:, 4:12]


def skip_connection(m, x):
    skip = m.first(F.silu(m.norm(x)))
    h = m.second(F.silu(m.other_norm(skip))) + m.shortcut(skip)
    return up_block(m, torch.cat([h, skip], 1))


def joined_terms(result):
    return [node.args[0] for node in result.nodes if node.target is joins.joined_sums]


@pytest.mark.usefixtures("with_kernels", "as_if_large")
@pytest.mark.parametrize("trains", [False, True])
def test_sums_are_written_in_place(trains):
    result = compare(skip_connection, trains=trains)
    assert joined_terms(result)[-1] == (3, 1)


@pytest.mark.usefixtures("any_kernel", "as_if_large")
def test_under_autocast():
    def function(m, x):
        with autocast():
            return skip_connection(m, x)

    assert joined_terms(compare(function, limit=3e-2))[-1] == (3, 1)


@pytest.mark.usefixtures("with_kernels", "as_if_large")
def test_backward_sums_no_bias_and_no_branch_apart():
    def function(m, x):
        joined = torch.cat([m.second(x) + m.shortcut(x), m.first(x)], 1)
        h = F.silu(F.group_norm(joined, 4))
        weight = m.third.weight.repeat(1, 2, 1, 1)
        return F.conv2d(h, weight, padding=1) * F.conv2d(joined, weight, padding=1)

    model = Parts(function)
    fuse(model, graph=True)
    output = model(sample())
    gradient = torch.ones_like(output)
    with profile(record_shapes=True) as found:
        output.backward(gradient)
    passes = [e for e in found.events() if e.name in ("aten::sum", "aten::add", "aten::add_")]
    assert [e.name for e in passes if e.input_shapes[0][2:] == [6, 4]] == []
    assert all(conv.bias.grad.abs().sum() > 0 for conv in (model.first, model.second))


@pytest.mark.usefixtures("any_kernel", "as_if_large")
def test_second_derivatives():
    def gradients(model):
        with without_tf32():
            wanted = list(model.parameters())
            first = torch.autograd.grad(
                model(x).square().sum(), wanted, create_graph=True, allow_unused=True
            )
            penalty = sum(g.square().sum() for g in first if g is not None)
            return torch.autograd.grad(penalty, wanted, allow_unused=True)

    stock, x = Parts(skip_connection).double(), sample().double()
    model = copy.deepcopy(stock).float()
    expected, x = gradients(stock), x.float()
    report = fuse(model, graph=True)
    for ours, theirs in zip(gradients(model), expected, strict=True):
        assert (ours is None) == (theirs is None)
        assert ours is None or (ours - theirs).norm() < 1e-3 * theirs.norm()
    assert "the gradients of the biases" in report.fused["other_norm"]


@pytest.mark.usefixtures("any_kernel", "as_if_large")
@pytest.mark.parametrize(
    "parts",
    [
        lambda m, x: [(h := m.first(x) + x), h],
        lambda m, x: [m.first(x) + m.shift, m.scale + m.second(x)],
        lambda m, x: [(h := m.first(x)) + m.second(x), h.mul_(2)],
        lambda m, x: [(h := m.first(x)) + h, x],
        lambda m, x: [m.first(x).half() + x, m.second(x).half()],
    ],
)
def test_other_parts(parts):
    compare(lambda m, x: up_block(m, torch.cat(parts(m, m.third(m.norm(x))), 1)), limit=1e-3)


def written_in_parts(h):
    result = torch.empty(h.shape, device=h.device)
    result[:, :, :2] = h[:, :, 4:]
    result[:, :, 2:] = h[:, :, :4]
    return result


@pytest.mark.usefixtures("any_kernel")
def test_a_part_is_assigned_from_any_layout(as_if_large):
    result = compare(lambda m, x: written_in_parts(m.second(m.norm(m.first(x)))), trains=False)
    assert result.ops.count("our_assignment_") == 2
    assert [variant.formula.name for variant in as_if_large][-2:] == ["COPY"] * 2


@pytest.mark.usefixtures("any_kernel")
def test_two_paddings_become_one():
    def function(m, x):
        h = m.first(x)
        h = torch.cat([h[:, :, 0:1], h], 2)
        return m.second(m.norm(torch.cat([h, h[:, :, -1:]], 2)))

    assert targets(compare(function)).count(copies.padded) == 1


@pytest.mark.usefixtures("any_kernel")
def test_frames_fold_into_the_batch_without_a_copy():
    def function(m, x):
        h = m.first(x).transpose(1, 2).contiguous().view(6, 8, 4, 4)
        h = m.norm(h).view(2, 3, 8, 4, 4).transpose(1, 2).contiguous()
        return m.second(F.silu(h))

    result = compare(function, sample(3, 4, 4))
    assert "contiguous" not in result.ops
    assert [norm.is_channels_last for norm in result.norms] == [True]


MOVES = {
    copies.pixel_shuffled: lambda h: F.pixel_shuffle(h.repeat_interleave(4, 1, output_size=32), 2),
    copies.pixel_unshuffled: lambda h: F.pixel_unshuffle(h, 2).unflatten(1, (8, 4)).mean(2),
    copies.repeated: lambda h: h.repeat_interleave(2, 2).repeat_interleave(3, -1),
    copies.padded: lambda h: torch.cat([h[:, :, :1, ...].repeat(1, 1, 2, 1), h, h[:, :, -1:]], 2),
}


@pytest.mark.usefixtures("any_kernel", "as_if_large")
@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("op", MOVES)
def test_moves_keep_the_layout(op, trains):
    def function(m, x):
        return m.third(m.other_norm(m.second(MOVES[op](m.second(m.norm(m.first(x)))))))

    result = compare(function, trains=trains)
    assert op in targets(result)
    assert all(norm.is_channels_last for norm in result.norms)


@pytest.mark.usefixtures("any_kernel")
def test_repeated_channels_keep_the_layout():
    def function(m, x):
        h = F.conv2d(m.norm(m.first(x)), m.second.weight[:4], padding=1)
        return m.third(m.other_norm(h.repeat(1, 2, 1, 1)))

    assert compare(function, trains=False).ops.count("our_reorder") == 2  # at the graph's ends


@pytest.mark.usefixtures("any_kernel")
def test_a_large_transpose_gets_our_kernel(as_if_large):
    result = compare(lambda m, x: m.norm(x).mT.contiguous().cumsum(0), trains=False)
    assert copies.contiguous in targets(result)
    assert len(as_if_large) == 1


@pytest.mark.usefixtures("any_kernel")
def test_a_large_weight_gets_our_kernel(as_if_large, monkeypatch):
    monkeypatch.setattr(conv_ops, "_HUGE_WEIGHT", 1)
    result = compare(lambda m, x: m.second(m.norm(m.first(x))), trains=False)
    assert targets(result).count(conv_ops.laid_out_weight) == 2
    assert [variant.formula.name for variant in as_if_large].count("COPY") == 4


@pytest.mark.usefixtures("any_kernel")
@pytest.mark.parametrize(
    ("taps", "options", "is_spread"),
    [
        ((1, 1, 2), {"stride": (1, 1, 2), "groups": 8}, True),
        ((3, 3, 3), {"stride": 3, "groups": 8}, True),
        ((1, 3, 2), {"stride": (1, 2, 2), "groups": 8}, False),
        ((2, 2, 2), {"stride": 2, "groups": 8, "padding": 1}, False),
        ((2, 2, 2), {"stride": 2, "groups": 4}, False),
    ],
)
def test_wavelets_become_products(taps, options, is_spread):
    def function(m, x):
        weight = m.first.weight[:, :1, : taps[0], : taps[1], : taps[2]]
        return F.conv_transpose3d(m.norm(m.first(x)), weight, **options)

    result = compare(function, sample(3, 4, 4), trains=False)
    assert (conv_ops.spread in targets(result)) == is_spread
