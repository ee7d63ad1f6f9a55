"""Every strategy, and every kind of partition, gives the right result."""

import random

import pytest
import torch

from fused_groupnorm import group_norm_silu
from fused_groupnorm.norm.launching import launcher
from fused_groupnorm.norm.launching.launcher import kernel_launches
from fused_groupnorm.norm.planner import ranking, size_classes
from fused_groupnorm.norm.planner.plan import Plan, bundles_are_groups

from checks import check, check_general, make, results
from hardware import HAS_GPU, TINY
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
    for _ in range(25 if HAS_GPU else 12):  # the simulator builds each plan's kernel anew
        groups, per_group = rng.choice([2, 4, 6]), rng.choice([2, 4, 10, 12])
        samples, height = rng.randint(1, 3 if way.in_registers else 5), rng.randint(11, 40)
        height = height // 2 if way.in_registers else height
        shape = (samples, groups * per_group, height, rng.randint(24, 30))
        input, weight, bias = make(shape, device, layout=layout)
        check(3 + 2 * input, groups, weight, bias)


def test_plan_of_a_larger_size_of_the_class(device, force, launches, monkeypatch, way, layout):
    force(way, lambda plan: plan.steps > 1)
    forced = launcher.candidates

    def candidates(problem, limits):
        plan = forced(size_classes.representative(problem), limits)[0]
        assert plan.problem.elements > problem.elements
        return [ranking.with_hints(size_classes.refitted(plan, problem), TINY)]

    monkeypatch.setattr(launcher, "candidates", candidates)
    input, weight, bias = make((2, 8, 29, 37), device, layout=layout)
    check(input, 2, weight, bias)
    assert len(launches) == 2


@some_ways(lambda name: "ring" in name)
def test_fragment_larger_than_the_ring(device, force, way, layout):
    force(way, lambda plan: plan.steps > 2 * plan.kept_steps)
    input, weight, bias = make((2, 8, 171, 173), device, layout=layout)
    check(input, 2, weight, bias)


@pytest.mark.parametrize("reuse", [False, True])
def test_teams_take_several_tasks_in_turn(device, force, monkeypatch, layout, reuse):
    monkeypatch.setattr(Plan, "reuses_slots", reuse)
    force(WAYS["ring-grid"], lambda plan: plan.team_size > 1 and plan.tasks >= 5 * plan.teams)
    input, weight, bias = make((7, 24, 30, 30), device, layout=layout)
    check(input + torch.arange(7, device=device).view(7, 1, 1, 1), 3, weight, bias)


@some_ways(lambda name: "block" not in name)
def test_group_wider_than_a_block(device, force, launches, way, layout):
    force(way)
    per_group = 1100 if layout == "channels_last" else 275
    input, weight, bias = make((2, 2 * per_group, 2, 2), device, layout=layout)
    check(input, 2, weight, bias)
    assert all(plan.team_size > plan.partition.row_parts for plan in launches)


def test_last_group_set_is_partly_empty(device, force, way, layout):
    force(way, lambda plan: plan.problem.groups % plan.partition.set_groups)
    input, weight, bias = make((2, 28, 16, 18), device, layout=layout)
    check(input, 7, weight, bias)


@pytest.mark.parametrize("spatial", [(61, 67), (64, 80)], ids=str)
def test_lagged_team_of_many_blocks(device, force, launches, layout, spatial):
    """Each fragment has its own mean, so a wrong count for any of them would move the group's."""
    force(WAYS["registers-lagged"], lambda plan: plan.team_size > 8)
    input, weight, bias = make((2, 16, *spatial), device, layout=layout)
    check(input + torch.arange(spatial[0], device=device)[:, None], 2, weight, bias)
    assert all(plan.team_blocks <= plan.lag for plan in launches)


@some_ways(lambda name: "registers" in name)
def test_a_group_for_each_channel_of_a_vector(device, force, way):
    force(
        way,
        lambda plan: (
            bundles_are_groups(plan.problem, plan.partition) and plan.partition.columns > 1
        ),
    )
    input, weight, bias = make((2, 16, 20, 24), device, layout="channels_last")
    check(input + torch.arange(16, device=device).view(16, 1, 1), 16, weight, bias)


@pytest.mark.parametrize(
    ("channels", "width", "rows"), [(3, 8, 4), (7, 6, 2), (6, 8, 2), (5, 7, 1)]
)
def test_rows_of_one_group_are_packed_into_vectors(device, launches, channels, width, rows):
    input, weight, bias = make((2, channels, 9, width), device, layout="channels_last")
    add, scale, shift = torch.randn(3, 2, channels, 1, 1, device=device)
    tensors = {"weight": weight, "bias": bias, "add": add, "scale": scale, "shift": shift}
    check_general(1, "silu", input=input, **tensors)
    assert [plan.problem.packed_rows for plan in launches] == [rows, rows]


@pytest.mark.parametrize(
    ("channels", "groups", "dtype"),
    [(21, 3, torch.float16), (18, 3, torch.bfloat16), (15, 15, torch.float32)],
    ids=str,
)
@some_ways(lambda name: "lagged" not in name)
def test_rows_of_several_groups_are_packed_too(
    device, force, launches, way, channels, groups, dtype
):
    force(way, lambda plan: plan.problem.groups_interleave)
    input, weight, bias = make((2, channels, 12, 22), device, dtype, "channels_last")
    add, scale, shift = torch.randn(3, 2, channels, 1, 1, device=device).to(dtype)
    add += torch.arange(channels, device=device).view(-1, 1, 1)  # so that no two groups are alike
    tensors = {"weight": weight, "bias": bias, "add": add, "scale": scale, "shift": shift}
    check_general(groups, "silu", input=input, **tensors)
    assert [plan.problem.packed_rows > 1 for plan in launches] == [True, True]


@pytest.mark.parametrize("samples", [1, 3])
def test_packed_rows_of_one_group_in_backward(device, force, launches, way, samples):
    """A single sample in a single block has several rows of sums, too."""
    force(way)
    input, weight, bias = make((samples, 7, 12, 44), device, layout="channels_last")
    add, shift = torch.randn(2, 1, 7, 1, 1, device=device)
    scale = torch.randn(samples, 7, 1, 1, device=device)
    tensors = {"weight": weight, "bias": bias, "add": add, "scale": scale, "shift": shift}
    check_general(1, "silu", input=input, **tensors)
    assert launches[1].problem.packed_rows == 4


@pytest.mark.parametrize(
    ("samples", "columns"), [(2, 256), *((8 * 2**n + 1, 128 >> n) for n in range(8)), (2100, 1)]
)
def test_every_shape_of_block_that_adds_up_rows(device, force, launches, samples, columns):
    """The last has more rows than its threads load in one batch."""
    force(WAYS["ring-block"], lambda plan: plan.threads <= 64)
    input, weight, bias = make((samples, 6, 8), device)
    check(input, 1, weight, bias)
    assert launches[-1].row_layouts()["affine"].columns == columns


def test_whole_rows_wider_than_other_group_sets(device, force):
    force(WAYS["registers-block"], lambda plan: plan.partition.columns == 259)
    input, weight, bias = make((2, 259, 1, 5), device, layout="channels_last")
    check(input + torch.arange(259, device=device).view(-1, 1, 1), 7, weight, bias)


def test_replicas_share_the_writing(device, force, launches, layout):
    """The large mean forces a second attempt, and the odd sizes give contiguous rows edges."""
    force(WAYS["registers-block"], lambda plan: plan.problem.backward or plan.replicas == 2)
    input, weight, bias = make((2, 16, 19, 23), device, layout=layout)
    check(100 + input, 2, weight, bias, beat_pytorch=True)
    assert launches[0].blocks == 2 * launches[0].tasks


@pytest.mark.parametrize(("frozen", "second_sweeps"), [((), 1), (("input",), 0)])
def test_split_backward_skips_a_sweep_that_nobody_wants(
    device, force, launches, frozen, second_sweeps
):
    force(WAYS["ring-split"])
    input, weight, bias = make((2, 8, 16, 16), device)
    check_general(2, "silu", input=input, weight=weight, bias=bias, frozen=frozen)
    teams = [getattr(launch.variant, "team", None) for launch in kernel_launches(launches[-1])]
    assert (teams.count("SplitReduce"), teams.count("SplitApply")) == (1, second_sweeps)


def test_same_bits_every_time(any_path, layout):
    input, weight, bias = make((3, 32, 20, 24), any_path, layout=layout)
    arguments = input, 4, weight, bias, torch.randn_like(input)
    first = results(group_norm_silu, *arguments)
    for _ in range(4):
        assert all(map(torch.equal, first, results(group_norm_silu, *arguments)))
    assert torch.equal(first[0], group_norm_silu(*arguments[:4]))  # without gradients too
