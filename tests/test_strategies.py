"""Every strategy, and every way of cutting a problem, gives the right result."""

import random

import pytest
import torch

from fused_groupnorm import group_norm_silu
from fused_groupnorm.cuda.geometry import Plan

from checks import check, make, results
from ways import WAYS


def some_ways(accept):
    chosen = {name: way for name, way in WAYS.items() if accept(name)}
    return pytest.mark.parametrize("way", chosen.values(), ids=list(chosen))


def test_each_dtype(any_path, dtype, layout):
    input, weight, bias = make((2, 32, 20, 24), any_path, dtype, layout)
    check(input, 4, weight, bias)


def test_random_plans(device, force, way, layout):
    rng = random.Random(0)
    force(way)
    for _ in range(25):
        groups, per_group = rng.choice([2, 4, 6]), rng.choice([2, 4, 10, 12])
        samples, height = rng.randint(1, 3 if way.in_registers else 5), rng.randint(11, 40)
        height = height // 2 if way.in_registers else height
        shape = (samples, groups * per_group, height, rng.randint(24, 30))
        input, weight, bias = make(shape, device, layout=layout)
        check(3 + 2 * input, groups, weight, bias)


@some_ways(lambda name: "ring" in name)
def test_tile_larger_than_the_ring(device, force, way, layout):
    force(way, lambda plan: plan.steps > 2 * plan.kept_steps)
    input, weight, bias = make((2, 8, 171, 173), device, layout=layout)
    check(input, 2, weight, bias)


@pytest.mark.parametrize("reuse", [False, True])
def test_teams_take_several_domains_in_turn(device, force, monkeypatch, layout, reuse):
    monkeypatch.setattr(Plan, "reuses_boards", reuse)
    force(WAYS["ring-grid"], lambda plan: plan.team_size > 1 and plan.domains >= 5 * plan.teams)
    input, weight, bias = make((7, 24, 30, 30), device, layout=layout)
    check(input + torch.arange(7, device=device).view(7, 1, 1, 1), 3, weight, bias)


@some_ways(lambda name: "block" not in name)
def test_group_wider_than_a_block(device, force, launches, way, layout):
    force(way)
    per_group = 1100 if layout == "channels_last" else 275
    input, weight, bias = make((2, 2 * per_group, 2, 2), device, layout=layout)
    check(input, 2, weight, bias)
    assert all(plan.team_size > plan.cut.row_parts for plan in launches)


def test_last_slab_is_partly_empty(device, force, way, layout):
    force(way, lambda plan: plan.problem.groups % plan.cut.slab_groups)
    input, weight, bias = make((2, 28, 16, 18), device, layout=layout)
    check(input, 7, weight, bias)


def test_same_bits_every_time(any_path, layout):
    input, weight, bias = make((3, 32, 20, 24), any_path, layout=layout)
    arguments = input, 4, weight, bias, torch.randn_like(input)
    first = results(group_norm_silu, *arguments)
    for _ in range(4):
        assert all(map(torch.equal, first, results(group_norm_silu, *arguments)))
    assert torch.equal(first[0], group_norm_silu(*arguments[:4]))  # without gradients too
