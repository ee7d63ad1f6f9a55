"""Lists the plans worth considering for a problem. At least one of them always exists."""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import TypeGuard

from ...jit.limits import WARP_SIZE, DeviceLimits
from .plan import (
    Partition,
    Plan,
    Strategy,
    bundle_channels,
    fields_of,
    most_edges,
    row_vectors,
    run_elements,
    thread_channels,
)
from .problem import MAX_BLOCKS, MAX_STEPS, NO_STREAMS, SECTOR_BYTES, Problem, Stage, ceil_div
from .resources import in_registers, in_ring, register_step_choices, ring_sm_threads

# The block sizes to try. Each one costs planning time, so these are only the ones that win by 7% or
# more on some problem.
_RING_BLOCKS = (64, 128, 256, 384, 512)
_REGISTER_BLOCKS = (128, 256, 384, 512, 768, 1024)
_LAGGED_BLOCKS = (128, 256, 384, 512)
_CLUSTER_ROW_PARTS = (1, 2, 4, 8, 16)
_MOST_COLUMNS = 256
_SMALL_SET_BYTES = 16 * 1024
# In a cluster, a block of the ring kernel sends one message for each group and member. A plan with
# more than this never wins, and can take 20 times as long as estimated.
_MOST_CLUSTER_MESSAGES = 256


def plans(problem: Problem, device: DeviceLimits) -> Iterator[Plan]:
    yield from register_plans(problem, device)
    yield from ring_plans(problem, device)
    yield from lagged_plans(problem, device)


def register_plans(problem: Problem, device: DeviceLimits) -> Iterator[Plan]:
    for form in _forms(problem) if problem.stage is Stage.WHOLE else ():
        for width in _register_widths(form):
            for partition in _block_partitions(
                form, width, _REGISTER_BLOCKS, device.threads_per_sm
            ):
                yield from _distinct(_register_teams(form, device, partition))


def ring_plans(problem: Problem, device: DeviceLimits) -> Iterator[Plan]:
    for form in _forms(problem):
        for width in _ring_widths(form):
            for partition in _block_partitions(
                form, width, _RING_BLOCKS, ring_sm_threads(form, device, width)
            ):
                yield from _distinct(_ring_teams(form, device, partition))


def lagged_plans(problem: Problem, device: DeviceLimits) -> Iterator[Plan]:
    problem = _forms(problem)[0]  # the lagged kernel cannot count interleaved groups' elements
    for partition in _lagged_partitions(problem, device) if problem.stage is Stage.WHOLE else ():
        steps = ceil_div(row_vectors(problem, partition.width), partition.column_threads)
        for row_parts in sorted(
            {ceil_div(steps, n) for n in register_step_choices(problem, partition.width)}
        ):
            plan = in_registers(
                problem, device, Strategy.LAGGED, partition._replace(row_parts=row_parts)
            )
            if _can_launch(plan) and 2 * plan.blocks <= MAX_BLOCKS:  # the lag at most doubles them
                yield plan


def _forms(problem: Problem) -> list[Problem]:
    """Returns the problem, and its equivalents with packed rows, that are worth searching.

    Packing rows costs nothing with a single group, so only the most packed form is kept. Several
    groups may do better unpacked, where group sets can be narrower than a row.
    """
    forms = [problem, *(problem.row_packings() if _can_merge_whole_rows(problem) else ())]
    return forms[-1:] if problem.groups == 1 else forms


def _can_merge_whole_rows(problem: Problem) -> bool:
    """Whether a group set may be a whole row.

    Every block then merges every group, which is up to 5 times as slow with many short groups.
    """
    return problem.groups <= max(64, problem.spatial // 64)


def _lagged_partitions(problem: Problem, device: DeviceLimits) -> list[Partition]:
    """The partitions in which a block can count its elements of each group.

    ``block_group_elements`` in kernels/memory/fragment.cuh states the conditions.
    """
    width = _vector_width(problem)
    if not problem.channels_last and row_vectors(problem, width) < WARP_SIZE:
        width = math.gcd(width, problem.spatial)
    vectors, partitions = row_vectors(problem, width), []
    if not most_edges(problem, width):
        partitions = _block_partitions(problem, width, _LAGGED_BLOCKS, device.threads_per_sm)
    if not problem.channels_last and vectors >= WARP_SIZE:
        column_threads = [min(size, vectors // WARP_SIZE * WARP_SIZE) for size in _LAGGED_BLOCKS]
        partitions += [Partition(width, 1, 1, n, 1) for n in column_threads]
    return list(dict.fromkeys(partitions))


def _can_launch(plan: Plan | None) -> TypeGuard[Plan]:
    return plan is not None and plan.blocks <= MAX_BLOCKS and plan.steps <= MAX_STEPS


def _distinct(plans: Iterable[Plan | None]) -> Iterable[Plan]:
    """Returns the plans that can launch, without duplicates, which clamped sizes can produce."""
    return {fields_of(plan): plan for plan in plans if _can_launch(plan)}.values()


def _vector_width(problem: Problem) -> int:
    width = problem.widest
    if not problem.channels_last:
        # Rows that are not whole vectors have scalar edges, which pay off in long rows only.
        while problem.spatial % width and problem.spatial < 4 * width:
            width //= 2
        return width
    width = math.gcd(width, problem.channels)
    if (
        math.lcm(problem.group_channels, width) > _MOST_COLUMNS * width
        and not problem.groups_interleave
    ):
        width = math.gcd(width, problem.group_channels)  # a column part must lie within one group
    return width


def _ring_widths(problem: Problem) -> list[int]:
    """The vector widths to try. If a vector spans many groups, half of it is up to 22% faster."""
    width = _vector_width(problem)
    bundles = thread_channels(problem, width) // bundle_channels(problem, width)
    return [width, width // 2] if bundles >= 4 and width == 8 else [width]


def _register_widths(problem: Problem) -> list[int]:
    width = _vector_width(problem)
    if problem.channels_last:  # half the width halves backward's coefficients and channel sums
        return [width, width // 2] if problem.backward and width == 8 else [width]
    is_short = problem.spatial % width and problem.spatial < 32 * width
    return [width, width // 2] if is_short else [width]


def _group_sets(problem: Problem, width: int) -> Iterator[tuple[int, int]]:
    """Yields the pairs of (groups per group set, columns per block) to try."""
    group_channels, column_channels = problem.group_channels, thread_channels(problem, width)
    # If group sets would share sectors, try whole rows, however wide they are. Writing part of a
    # sector is very slow.
    splits_sectors = problem.channels_last and problem.channels * problem.input.size % SECTOR_BYTES
    if (splits_sectors and _can_merge_whole_rows(problem)) or problem.groups_interleave:
        yield problem.groups, problem.channels // width
    if problem.groups_interleave:
        return
    groups = math.lcm(group_channels, column_channels) // group_channels
    columns = groups * group_channels // column_channels
    if columns > _MOST_COLUMNS:
        yield 1, ceil_div(columns, ceil_div(columns, _MOST_COLUMNS))
    if not problem.channels_last:
        # With fewer columns in a block, each has more threads and is read in longer runs.
        parts = {n for n in (2, 4, 8) if columns % n == 0 and columns <= n * _MOST_COLUMNS}
        if columns > 64:
            parts |= {16, ceil_div(columns, 16)}
        fewer = {ceil_div(columns, n) for n in parts}
        yield from ((1, n) for n in sorted(fewer) if n <= _MOST_COLUMNS)
    while (columns := groups * group_channels // column_channels) <= _MOST_COLUMNS:
        yield groups, columns
        # Contiguous groups gain nothing from sharing a block unless they are too small to fill one.
        is_large = (
            groups * group_channels * problem.spatial * problem.input.size >= _SMALL_SET_BYTES
        )
        if groups == problem.groups or (is_large and not problem.channels_last):
            return
        groups = min(2 * groups, problem.groups)


def _block_partitions(
    problem: Problem, width: int, sizes: tuple[int, ...], most_threads: int
) -> list[Partition]:
    """The partitions for blocks of about these sizes, each with a single row part so far."""
    vectors = row_vectors(problem, width)
    partitions: dict[Partition, None] = {}  # a set that keeps its order
    for set_groups, columns in _group_sets(problem, width):
        for size in sizes:
            if not columns <= size <= most_threads:
                continue
            column_threads = min(size // columns, vectors)
            if not problem.channels_last:
                column_threads = column_threads // WARP_SIZE * WARP_SIZE or 1 << (
                    column_threads.bit_length() - 1
                )
            partitions[Partition(width, set_groups, columns, column_threads, 1)] = None
    whole_sectors = [
        partition
        for partition in partitions
        if run_elements(problem, partition) * problem.input.size >= SECTOR_BYTES
    ]
    return whole_sectors or list(partitions)


def _ring_teams(
    problem: Problem, device: DeviceLimits, partition: Partition
) -> Iterator[Plan | None]:
    """The ring kernel's plans for each strategy and team size. None is one that does not fit."""
    alone = in_ring(problem, device, Strategy.BLOCK, partition, 1)
    if alone is None:
        return
    column_parts, tasks = alone.team_size, alone.tasks
    most_sharing = min(
        ring_sm_threads(problem, device, partition.width) // alone.threads, device.blocks_per_sm
    )

    def with_row_parts(strategy: Strategy, row_parts: int, sharing: int) -> Plan | None:
        row_parts = max(min(row_parts, alone.steps), 1)
        return in_ring(problem, device, strategy, partition._replace(row_parts=row_parts), sharing)

    def on_chip_or_reread(strategy: Strategy, row_parts: int) -> Iterator[Plan | None]:
        plan = with_row_parts(strategy, row_parts, 1)
        yield plan
        if plan is not None and plan.blocks_per_sm == 1 < most_sharing:
            yield with_row_parts(strategy, row_parts, 2)

    row_parts = most_sharing * device.sm_count // (column_parts * tasks)
    splits = (with_row_parts(Strategy.SPLIT, row_parts, n) for n in range(most_sharing, 0, -1))
    yield next(filter(None, splits), None)
    if problem.stage is not Stage.WHOLE:
        return

    if column_parts == 1:
        yield from on_chip_or_reread(Strategy.BLOCK, 1)
    most_members = min(device.cluster_size, _MOST_CLUSTER_MESSAGES // partition.set_groups)
    for row_parts in _CLUSTER_ROW_PARTS:
        if 1 < column_parts * row_parts <= most_members and row_parts <= alone.steps:
            yield from on_chip_or_reread(Strategy.CLUSTER, row_parts)

    block_bytes = alone.steps * alone.threads * partition.width * problem.read_size * column_parts
    for sharing in sorted({min(n, most_sharing) for n in (1, 2, 4)}):
        room = sharing * device.sm_count // column_parts
        if device.cooperative and room:
            fit = device.sm_count * device.shared_per_block * 9 // 10 // block_bytes
            choices = {max(min(teams, tasks, room), 1) for teams in (fit // 2, fit, 2 * fit + 1)}
            for teams in sorted({ceil_div(tasks, ceil_div(tasks, t)) for t in choices}):
                yield with_row_parts(Strategy.GRID, room // teams, sharing)


def _register_teams(
    problem: Problem, device: DeviceLimits, partition: Partition
) -> Iterator[Plan | None]:
    """The register kernel's plans for each strategy and team size; None where one does not fit."""
    block_channels = partition.columns * thread_channels(problem, partition.width)
    column_parts = ceil_div(partition.set_groups * problem.group_channels, block_channels)
    steps = ceil_div(row_vectors(problem, partition.width), partition.column_threads)
    fewest = ceil_div(steps, register_step_choices(problem, partition.width)[-1])

    def with_row_parts(strategy: Strategy, row_parts: int) -> Iterator[Plan | None]:
        if fewest <= row_parts <= steps:
            yield in_registers(problem, device, strategy, partition._replace(row_parts=row_parts))

    if column_parts == 1:
        for alone in filter(None, with_row_parts(Strategy.BLOCK, 1)):
            yield alone
            # Two replicas are up to 10% faster than any other plan without clusters. Four never
            # win. In backward, most of the arithmetic precedes the sums, so both would have to do
            # it.
            is_plain = not problem.backward and problem.streams == NO_STREAMS
            if is_plain and 2 * alone.teams <= device.sm_count:
                yield dataclasses.replace(alone, replicas=2)
    for row_parts in _CLUSTER_ROW_PARTS:
        if 1 < column_parts * row_parts <= device.cluster_size:
            yield from with_row_parts(Strategy.CLUSTER, row_parts)
    unsplit_blocks = problem.samples * ceil_div(problem.groups, partition.set_groups) * column_parts
    for row_parts in sorted({min(n * device.sm_count // unsplit_blocks, steps) for n in (1, 2, 4)}):
        if device.cooperative and column_parts * row_parts > 1:
            yield from with_row_parts(Strategy.GRID, row_parts)
