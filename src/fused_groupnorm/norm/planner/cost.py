"""Estimates a plan's time from its bytes, instructions and waits. Only the ranking is used."""

import math
from typing import NamedTuple

from ...jit.limits import WARP_SIZE, DeviceLimits
from .plan import (
    Kernel,
    Plan,
    Strategy,
    bundle_channels,
    bundles_are_groups,
    lag_in_tickets,
    most_groups,
    run_elements,
    thread_edges,
)
from .problem import LINE_BYTES, SECTOR_BYTES, Problem
from .rates import LAGGED, REGISTERS, RING, Rates

_RATES = {Kernel.RING: RING, Kernel.REGISTERS: REGISTERS, Kernel.LAGGED: LAGGED}


class Load(NamedTuple):
    """The work that a plan gives the busiest SM."""

    bus_cycles: float  # for what all SMs move to or from memory, at its peak bandwidth
    mean_l2_bytes: float  # an average over all SMs
    runs_per_byte: float
    split_sectors_per_byte: float
    split_lines_per_byte: float
    torn_lines_per_byte: float  # cache lines whose parts a grid handles at different times
    padded_runs_per_byte: float
    forward_elements: float
    backward_elements: float
    steps: float  # one for each two vectors that are moved
    padded_steps: float  # those that divide to find their place in a padded output
    edges: float
    tasks: float
    merges: float
    exposed_merges: float  # of moments, in the first wave or in each of a grid's rounds
    channel_sums: float
    block_warps: float
    resident_warps: float
    resident_blocks: float
    blocks: float
    waves: float
    in_cluster: float
    in_grid: float
    slot_reads: float
    extra_launches: float
    row_bytes: float  # bytes of channel sums, per SM
    rows: float  # grows with the logarithm of the number of rows of channel sums


def rates_of(plan: Plan) -> Rates:
    return _RATES[plan.kernel]


def load_of(plan: Plan, device: DeviceLimits) -> Load:
    problem, partition, strategy = plan.problem, plan.partition, plan.strategy
    is_split, in_grid = strategy is Strategy.SPLIT, strategy is Strategy.GRID
    in_cluster, is_lagged = strategy is Strategy.CLUSTER, strategy is Strategy.LAGGED

    # A cluster cannot span two GPCs, which leaves a few places for blocks unused in each.
    stranded = in_cluster * (plan.team_size - 1) / (32 * plan.blocks_per_sm)
    blocks = math.ceil(
        plan.teams * plan.team_blocks * plan.replicas / (device.sm_count * (1 - stranded))
    )
    resident = min(blocks, plan.blocks_per_sm)
    tasks = blocks * plan.rounds
    warps = plan.threads // WARP_SIZE
    block_elements = problem.elements / (plan.tasks * plan.team_size)
    steps = tasks * warps * plan.steps
    # An idle lane costs about half as much as a busy one, so average the counts with and without.
    elements = (steps * partition.width + tasks * block_elements / WARP_SIZE) / 2

    evicted = 1 if is_split or is_lagged else 1 - plan.kept_steps / plan.steps
    sizes = problem.element_bytes
    reread = (sizes.first_sweep if is_lagged else sizes.read_again) * evicted
    # The tasks in flight compete for only half of L2, because data that an SM reads from the far
    # half is cached in both halves.
    in_flight = problem.elements * sizes.first_sweep * (1 if is_split else resident / tasks)
    l2_room = max(device.l2_bytes - in_flight * (1 - evicted), 0) / 2
    hits = min(l2_room / (in_flight * evicted), 1) if evicted else 0
    if is_lagged:
        hits = lagged_l2_hits(plan, device)
    unwritten = 1 - 1 / plan.replicas
    moved = problem.read_size + problem.write_size
    mean_elements = problem.elements / device.sm_count

    bundles = (
        partition.width // bundle_channels(problem, partition.width) if problem.channels_last else 1
    )
    merges: float
    slot_reads = plan.team_size * max(partition.set_groups / plan.threads, 1 / WARP_SIZE)
    if plan.register_steps:
        groups = most_groups(partition.set_groups)
        merges = (
            3 * bundles + groups
            if bundles_are_groups(problem, partition)
            else (bundles + 2) * groups
        )
        slot_reads = plan.team_size * groups * max(resident / 1024, 1 / plan.threads)
    elif problem.channels_last:
        merges = bundles * (max(math.log2(WARP_SIZE / partition.columns), 0) + 2)
    else:
        merges = min(math.log2(partition.column_threads), 5) + 2
    merges_moments = plan.kernel is Kernel.RING and not problem.backward
    wanted = problem.gradients
    sweeps_with_sums = bool(wanted.affine or wanted.modulation) + bool(wanted.add)
    rows = max(map(plan.rows_of, problem.gradients))

    run = run_elements(problem, partition)
    is_unbroken = run == problem.channels if problem.channels_last else run >= problem.spatial
    run_bytes = run * problem.input.size
    runs_per_byte = 0 if is_unbroken else 1 / run_bytes
    pitch = math.gcd(run, problem.channels if problem.channels_last else problem.spatial)
    pitch *= problem.input.size
    is_last = problem.channels_last
    has_torn_lines = is_last and plan.rounds > 1

    return Load(
        bus_cycles=mean_elements * (moved + reread * (1 - hits)) / device.sm_bytes_per_cycle,
        mean_l2_bytes=mean_elements * (reread * hits + problem.read_size * (plan.replicas - 1)),
        runs_per_byte=runs_per_byte,
        split_sectors_per_byte=runs_per_byte * _split_share(pitch, SECTOR_BYTES),
        split_lines_per_byte=runs_per_byte * _split_share(pitch, 2 * SECTOR_BYTES) * is_last,
        torn_lines_per_byte=runs_per_byte * _split_share(pitch, LINE_BYTES) * has_torn_lines,
        padded_runs_per_byte=runs_per_byte * (problem.is_padded and not is_last),
        forward_elements=elements * (not problem.backward) * (1 - unwritten),
        backward_elements=elements * problem.backward,
        steps=steps * moved / (2 * problem.input.size),
        padded_steps=steps * (1 - unwritten) * is_last * problem.padding.changes_frames,
        edges=tasks * warps * thread_edges(problem, partition),
        tasks=tasks * warps * (1 + is_split),
        merges=tasks * warps * merges,
        exposed_merges=plan.rounds * resident * warps * merges * merges_moments,
        channel_sums=tasks * warps * sweeps_with_sums * (partition.width if is_last else 1),
        block_warps=warps,
        resident_warps=resident * warps,
        resident_blocks=resident,
        blocks=blocks,
        waves=tasks / resident,
        in_cluster=in_cluster,
        in_grid=in_grid,
        slot_reads=slot_reads * (in_grid or is_split or is_lagged),
        extra_launches=in_grid or is_split or is_lagged,
        row_bytes=(plan.scratch_bytes - plan.exchange_bytes) / device.sm_count,
        rows=math.log2(2 + rows) / 4 if rows > 1 else 0,
    )


def lagged_l2_hits(plan: Plan, device: DeviceLimits) -> float:
    """The share of the lagged kernel's second reads that hit L2.

    All of them hit while the lag spans up to a quarter of L2, and none once it spans half.
    """
    problem, span = plan.problem, float(lag_in_tickets(plan, device) * plan.block_bytes)
    if problem.channels_last and plan.group_sets > 1:  # a part of a line takes a whole one's place
        set_bytes = plan.partition.set_groups * problem.group_channels * problem.input.size
        pitch = math.gcd(set_bytes, problem.channels * problem.input.size)
        span *= 1 + LINE_BYTES * _split_share(pitch, LINE_BYTES) / set_bytes
    return min(max(2 - 4 * span / device.l2_bytes, 0), 1)


def _split_share(pitch: int, unit: int) -> float:
    """The share of runs that start inside a unit, if runs start at multiples of ``pitch`` bytes."""
    return 1 - math.gcd(pitch, unit) / unit


def cycles(load: Load, rates: Rates) -> float:
    """Returns the estimated time. It uses only operators, so tools/fit_cost.py can pass tensors."""
    waste = (
        1
        + rates.short_run * load.runs_per_byte
        + rates.split_sector * load.split_sectors_per_byte
        + rates.split_line * load.split_lines_per_byte
        + rates.torn_line * load.torn_lines_per_byte
        + rates.padded_run * load.padded_runs_per_byte
    )
    moving = (rates.bus * load.bus_cycles + rates.l2_byte * load.mean_l2_bytes) * waste

    issuing = (
        rates.forward_element * load.forward_elements
        + rates.backward_element * load.backward_elements
        + rates.step * load.steps
        + rates.padded_step * load.padded_steps
        + rates.edge * load.edges
        + rates.task * load.tasks
        + rates.merge * load.merges
        + rates.channel_sum * load.channel_sums
    ) * (1 + rates.half_rate_warps / load.resident_warps)
    wait = (
        rates.block_wait
        + rates.warp_wait * load.block_warps
        + rates.cluster_wait * load.in_cluster
        + rates.grid_wait * load.in_grid * load.resident_blocks
        + rates.slot_read * load.slot_reads
    )
    working = issuing + rates.block_start * load.blocks

    # The first wave's wait is never hidden. Later ones hide behind the SM's other blocks.
    hidden = (load.waves - 1) * wait * rates.later_wait
    later_share = (1 - 1 / load.waves) * (1 - load.in_grid)  # a grid loads its next task early
    alone = rates.exposure * (issuing + hidden) * later_share / load.resident_blocks
    return (
        _larger(moving, working + hidden, rates.overlap)
        + alone
        + wait
        + rates.last_wave * issuing / load.waves
        + rates.exposed_merge * load.exposed_merges
        + rates.round_gap * (load.waves - 1) * load.in_grid
        + rates.extra_launch * load.extra_launches
        + rates.row_sum * load.rows
        + rates.row_byte * load.row_bytes
    )


def least_cycles(problem: Problem, device: DeviceLimits, rates: Rates) -> float:
    """A lower bound on the estimate of any plan with these rates."""
    elements = problem.elements / device.sm_count
    moved = elements * (problem.read_size + problem.write_size)
    moving = rates.bus * moved / device.sm_bytes_per_cycle
    element = rates.backward_element if problem.backward else rates.forward_element
    return _larger(moving, element * elements / WARP_SIZE, rates.overlap) + rates.block_wait


def _larger(a: float, b: float, sharpness: float) -> float:
    """A soft maximum, because two limits that are nearly equal slow each other down."""
    total = a + b  # dividing by this keeps the powers from overflowing
    larger: float = total * ((a / total) ** sharpness + (b / total) ** sharpness) ** (1 / sharpness)
    return larger
