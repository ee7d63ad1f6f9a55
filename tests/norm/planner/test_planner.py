"""Properties of every plan, over seeded random problems and several devices."""

import math
import random

import pytest

from fused_groupnorm.jit.divisor import Divisor, divisor
from fused_groupnorm.norm.launching.arguments import pack_geometry
from fused_groupnorm.norm.launching.launcher import kernel_launches
from fused_groupnorm.norm.planner import ranking
from fused_groupnorm.norm.planner.cost import cycles, load_of, rates_of
from fused_groupnorm.norm.planner.plan import (
    Strategy,
    chunk_steps,
    fields_of,
    most_edges,
    row_vectors,
)
from fused_groupnorm.norm.planner.problem import (
    ABSENT,
    BFLOAT16,
    DOUBLE,
    FLOAT,
    HALF,
    Border,
    Gradient,
    Padding,
    Problem,
    SmallGradients,
    Stage,
    Streams,
)
from fused_groupnorm.norm.planner.ranking import candidates
from fused_groupnorm.norm.planner.resources import MOST_THREAD_EDGES

from hardware import GPUS, TINY

DEVICES = {**GPUS, "tiny": TINY, "no cooperation": GPUS["T4"]._replace(cooperative=False)}


def random_problem(rng):
    def size(most):
        return rng.choice(
            [1, round(most ** rng.random()), 2 ** rng.randint(0, int(math.log2(most)))]
        )

    while True:
        groups, scalar = rng.choice([32, size(100_000)]), rng.choice([HALF, FLOAT, DOUBLE])
        backward = rng.random() < 0.5
        wanted = list(Gradient) if backward else [Gradient.NONE]
        problem = Problem(
            samples=size(200_000),
            channels=groups * size(20_000),
            spatial=(spatial := size(2**30)),
            groups=groups,
            channels_last=rng.random() < 0.5 or spatial == 1,
            input=scalar,
            result=rng.choice([scalar, scalar, FLOAT]),
            affine=scalar,
            alignment=rng.choice([16, 16, scalar.size]),
            backward=backward,
            gradients=SmallGradients._make(rng.choice(wanted) for _ in SmallGradients._fields),
            stage=rng.choice([Stage.WHOLE] * 8 + [Stage.REDUCE, Stage.APPLY]),
        )
        if problem.elements * scalar.size < 2**36:
            return problem


def assert_valid(plan, device):
    problem, partition = plan.problem, plan.partition
    assert plan.threads % 32 == 0
    assert (
        partition.columns * partition.column_threads
        <= plan.threads
        <= plan.sm_threads
        <= device.threads_per_sm
    )
    assert 0 < plan.blocks < 2**31
    assert plan.shared_bytes <= device.shared_per_block
    assert plan.table_offset % 16 == plan.totals_offset % 16 == plan.inbox_offset % 16 == 0
    assert (
        plan.kept_steps == plan.steps
        or plan.kept_steps % chunk_steps(problem, partition.width) == 0
    )
    assert plan.chunks_ahead * chunk_steps(problem, partition.width) < plan.kept_steps
    if plan.register_steps:
        assert plan.kept_steps == plan.steps <= plan.register_steps
        assert plan.teams == plan.tasks
        assert (
            most_edges(problem, partition.width)
            <= MOST_THREAD_EDGES * partition.column_threads * partition.row_parts
        )
    assert partition.width == 1 or problem.alignment % (partition.width * problem.input.size) == 0
    pack_geometry(plan, {})  # raises if a field overflows

    column_parts = plan.team_size // partition.row_parts
    block_channels = partition.columns * (partition.width if problem.channels_last else 1)
    assert plan.group_sets * partition.set_groups >= problem.groups
    assert column_parts * block_channels >= partition.set_groups * problem.group_channels
    assert column_parts == 1 or partition.set_groups == 1
    assert (
        plan.steps * partition.column_threads * partition.row_parts
        >= row_vectors(problem, partition.width)
        > 0
    )
    assert not problem.groups_interleave or (plan.group_sets == column_parts == 1)
    assert not (problem.groups_interleave and plan.strategy is Strategy.LAGGED)
    if plan.replicas > 1:
        assert plan.strategy is Strategy.BLOCK
        assert plan.register_steps
        assert not problem.backward
    if problem.channels_last:
        assert partition.set_groups * problem.group_channels % partition.width == 0
    else:
        assert partition.column_threads % 32 == 0 or partition.column_threads.bit_count() == 1

    if plan.strategy is Strategy.GRID:
        by_memory = device.shared_per_sm // (plan.shared_bytes + device.shared_reserved)
        per_sm = min(by_memory, device.threads_per_sm // plan.threads, device.blocks_per_sm)
        assert device.cooperative
        assert plan.blocks <= per_sm * device.sm_count
        assert plan.teams <= plan.tasks
    else:
        assert plan.teams == plan.tasks
    if plan.strategy is Strategy.LAGGED:
        assert plan.lag >= plan.team_blocks  # so that a block waits for lower tickets only
        edges = most_edges(problem, partition.width)
        assert not edges or (
            partition.columns == 1 and edges <= partition.column_threads == plan.threads
        )
    assert plan.strategy is not Strategy.BLOCK or plan.team_size == 1
    assert plan.strategy is not Strategy.CLUSTER or 1 < plan.team_size <= device.cluster_size


@pytest.mark.parametrize("name", DEVICES)
def test_every_problem_gets_valid_plans(name):
    rng = random.Random(name)
    for _ in range(80):
        problem = random_problem(rng)
        plans = list(candidates(problem, DEVICES[name]))
        # The driver may refuse a cluster or a cooperative launch; it cannot refuse these.
        assert any(plan.strategy in (Strategy.BLOCK, Strategy.SPLIT) for plan in plans), problem
        for plan in plans:
            assert_valid(plan, DEVICES[name])
        assert len(set(map(fields_of, plans))) == len(plans), f"a plan is listed twice: {problem}"
        if name in GPUS and not any(problem.gradients) and problem.stage is Stage.WHOLE:
            assert plans[0].scratch_bytes < problem.elements * problem.input.size / 100 + 1e6


@pytest.mark.parametrize("name", GPUS)
def test_neighbours_get_valid_plans(name):
    rng = random.Random(name)
    for _ in range(40):
        problem = random_problem(rng)._replace(stage=Stage.WHOLE)
        kinds = [rng.choice([ABSENT, problem.input]) for _ in range(3)]
        problem = problem._replace(streams=Streams(*kinds))
        if not problem.backward:
            padding = Padding(Border.ZEROS, (1, 1, problem.spatial), ((0, 0), (0, 0), (1, 1)))
            problem = problem._replace(padding=padding)
        assert_valid(next(candidates(problem, DEVICES[name])), DEVICES[name])


@pytest.mark.parametrize("channels_last", [False, True])
def test_a_stream_of_sizes_shares_searches_and_loses_little(channels_last):
    rng, device = random.Random(0), GPUS["H100"]
    sizes = [8 * rng.randint(64, 90) * rng.randint(64, 90) for _ in range(100)]
    problems = [Problem(2, 320, size, 32, channels_last, HALF, HALF, HALF) for size in sizes]
    ranking._best.cache_clear()
    plans = [next(candidates(problem, device)) for problem in problems]
    assert ranking._best.cache_info().misses <= 17
    assert [plan.problem for plan in plans] == problems

    ranking._best.cache_clear()
    assert [next(candidates(problem, device)) for problem in problems[::-1]] == plans[::-1]
    for plan in plans[:20]:
        best = next(ranking._searched(plan.problem, device))
        ours, least = (cycles(load_of(p, device), rates_of(p)) for p in (plan, best))
        assert ours < 1.06 * least


@pytest.mark.parametrize("name", GPUS)
@pytest.mark.parametrize("channels_last", [False, True])
def test_few_large_groups_fill_the_gpu(name, channels_last):
    problem = Problem(1, 16, 200**3, 8, channels_last, HALF, HALF, HALF)
    assert next(candidates(problem, GPUS[name])).blocks >= 0.9 * GPUS[name].sm_count


@pytest.mark.parametrize("name", ["T4", "H100"])
@pytest.mark.parametrize("channels_last", [False, True])
def test_many_image_sizes_need_few_kernels(name, channels_last):
    variants = set()
    for side in range(1, 201):
        problem = Problem(2, 320, side * (side + 3), 32, channels_last, *[BFLOAT16] * 3)
        variants |= {k.variant for k in kernel_launches(next(candidates(problem, GPUS[name])))}
    assert len(variants) <= 25


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    "shape", [(1, 1, 2**40), (2**37, 2, 4), (1, 2**31 - 2**16, 512), (2**20, 2**10, 2**10)], ids=str
)
def test_largest_sizes_get_a_plan(shape, channels_last):
    for groups in (1, shape[1]):
        problem = Problem(*shape, groups, channels_last, HALF, HALF, HALF)
        assert_valid(next(candidates(problem, GPUS["H100"])), GPUS["H100"])


@pytest.mark.parametrize("width", [1, 2, 4, 8])
def test_most_edges(width):
    for spatial in range(width, 4 * width):
        heads = [-row * spatial % width for row in range(width)]
        problem = Problem(1, width, spatial, 1, False, HALF, HALF, HALF)
        assert most_edges(problem, width) == max(h + (spatial - h) % width for h in heads)


def test_divisors_divide():
    rng = random.Random(0)
    for _ in range(20_000):
        packed = Divisor.c_type.from_buffer_copy(divisor(round((2**31 - 1) ** rng.random())))
        value, multiplier, shift = packed.value, packed.multiplier, packed.shift
        multiple = rng.randrange(2**31) // value * value
        for number in (multiple, max(multiple - 1, 0), 2**31 - 1):
            total = (number * multiplier >> 32) + number
            assert multiplier < 2**32 > total
            assert total >> shift == number // value
