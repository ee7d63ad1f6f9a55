"""A rewrite in the wrong place loses a fusion or fails a check. It never gives a wrong result."""

import copy
import dataclasses
import inspect
import os
import random

import pytest
import torch
import torch.nn.functional as F

from fused_groupnorm.graph import backend, phases
from fused_groupnorm.graph.absorb import epilogues, padding
from fused_groupnorm.graph.analysis.norm_call import NormCall, NoRoomError
from fused_groupnorm.graph.checks import CheckError
from fused_groupnorm.graph.clean import seen_tensors
from fused_groupnorm.graph.lay_out import conversion
from fused_groupnorm.graph.ops import chained_ops, conv_ops, norm_ops
from fused_groupnorm.graph.protect import gradients

from graphs import Parts, any_kernel, assert_same_step, compare, observed, sample  # noqa: F401

pytestmark = pytest.mark.usefixtures("any_kernel")
STOCK_PHASES = phases.PHASES
REWRITES = [rewrite for phase in STOCK_PHASES for rewrite in phase.rewrites]
PLACES = int(os.environ.get("PLACES", 1))  # random ones for each rewrite, beside first and last


def moved(rewrite, place):
    """The phases, with this rewrite before the one at that place, or else last."""
    result = [
        p._replace(rewrites=[r for r in p.rewrites if r is not rewrite]) for p in STOCK_PHASES
    ]
    others = [(p.rewrites, index) for p in result for index in range(len(p.rewrites))]
    rewrites, index = others[place] if place < len(others) else (result[-1].rewrites, place)
    rewrites.insert(index, rewrite)
    return result


def padded_then_shifted(m, x):
    return F.pad(m.norm(x), (1, 1, 1, 1)) + m.shift


def blocks(m, x):
    wide = (m.first(x) + m.shift).half().float()
    h = m.second(F.silu(m.norm(wide) * (1 + m.scale) + m.shift, inplace=True)) + m.shortcut(x) / 1
    g = F.pad(m.other_norm(h), (1, 1, 1, 1), mode="replicate")
    g = F.conv2d(F.relu(g + m.shift), m.third.weight, m.third.bias) + h
    g = m.third(F.interpolate(F.silu(m.norm(g.contiguous())), scale_factor=2.0))
    g = F.conv2d(
        F.pad(g * (g.square().mean(1, True) + 1).rsqrt(), (1,) * 4), m.first.weight, m.bias
    )
    return F.dropout(g, 0.5), m.shortcut(g).flip(3), wide, padded_then_shifted(m, h)


def video(m, x):
    h = F.silu(F.normalize(m.first(x), dim=1) * 8**0.5 * m.weight.view(8, 1, 1, 1))
    h = F.conv3d(F.pad(torch.cat([x, h], 2), (1, 1, 1, 1, 1, 0)), m.second.weight, m.second.bias)
    h = F.conv3d(F.pad(F.silu(m.norm(h + x)), (1, 1, 1, 1, 2, 0)), m.third.weight, m.third.bias)
    return m.first(F.interpolate(m.other_norm(h), scale_factor=(1.0, 2.0, 2.0))) + m.shift


def traced(function, input, trains):
    """A function that rewrites the model's graph anew, and checks a step with it."""
    model, graphs = Parts(function, input.dim() - 2), []
    expected, forward = observed(model, model, [input], trains), [None]

    def keep(module, _):
        graphs.append(module)
        forward[0] = module.forward
        return lambda *arguments: forward[0](*arguments)

    torch.compiler.reset()
    compiled = torch.compile(model, backend=keep, fullgraph=True)
    observed(compiled, model, [input], trains)

    def check():
        module = torch.fx.GraphModule(graphs[0], copy.deepcopy(graphs[0].graph))
        forward[0] = backend.fused_groupnorm(module, ())
        assert_same_step(observed(compiled, model, [input], trains), expected, 1e-3)

    return check


@pytest.mark.parametrize("trains", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize(("function", "size"), [(blocks, (6, 4)), (video, (1, 4, 4))])
def test_each_rewrite_in_other_places(monkeypatch, function, size, trains):
    monkeypatch.setattr(norm_ops, "FEWEST_TO_SUM", 0)
    monkeypatch.setattr(conv_ops, "FEWEST_TO_FOLD", 0)
    check, rng, refusals = traced(function, sample(*size), trains), random.Random(0), 0
    check()
    for rewrite in REWRITES:
        for place in (0, len(REWRITES), *rng.sample(range(len(REWRITES)), PLACES)):
            print(rewrite.__name__, place)
            monkeypatch.setattr(phases, "PHASES", moved(rewrite, place))
            try:
                check()
            except CheckError:
                refusals += 1
    assert 0 < refusals < len(REWRITES) * (2 + PLACES) / 2


def test_shift_after_padding_stays_outside_the_norm(monkeypatch):
    place = REWRITES.index(padding.pad_in_norms)
    monkeypatch.setattr(phases, "PHASES", moved(epilogues.absorb_epilogues, place))
    (norm,) = compare(padded_then_shifted).norms
    assert (norm.form.pad, norm.terms) == ((1, 1, 1, 1), set())


@pytest.mark.parametrize(
    ("rewrite", "place", "message"),
    [
        (seen_tensors.mark_seen_tensors, len(REWRITES), "'clean', a rewrite may look past"),
        (conversion.choose_layouts, 0, "'lay out', nothing restores the strides"),
        (gradients.copy_what_may_change, 0, "'protect', .* saves its"),
        (gradients.separate_gradients, 0, "'protect', .* may share its gradient"),
    ],
)
def test_check_names_the_phase_and_the_fault(monkeypatch, rewrite, place, message):
    check = traced(blocks, sample(), True)
    monkeypatch.setattr(phases, "PHASES", moved(rewrite, place))
    with pytest.raises(CheckError, match=message):
        check()


@pytest.mark.parametrize(
    ("has", "takes", "refuses"),
    [
        ("scale", "shift activation pad add", "scale factor"),
        ("shift", "activation pad", "scale factor shift"),
        ("activation", "pad front", "factor shift activation"),
        ("pad", "add residual returns_sum", "scale shift activation pad front"),
        ("add", "scale", "add residual"),
    ],
)
def test_formula_has_room_only_further_out(has, takes, refuses):
    call = NormCall("x", 1e-5, torch.float32, **{has: "given"})
    assert all(map(call.has_room_for, takes.split()))
    for term in refuses.split():
        with pytest.raises(NoRoomError, match=term):
            call.extended(**{term: "new"})


def test_op_takes_the_fields_of_the_call():
    defaults = {f.name: f.default for f in dataclasses.fields(NormCall)}
    assert defaults == {
        name: dataclasses.MISSING if given.default is given.empty else given.default
        for op in (norm_ops.norm, chained_ops.norm)
        for name, given in inspect.signature(op).parameters.items()
        if given.kind is not given.VAR_KEYWORD
    }
