"""Estimates how long a plan takes, from bytes, instructions and waits. Only the order matters."""

import math
from typing import NamedTuple

from .geometry import Plan, Strategy, bundle_channels, run_elements
from .problem import SECTOR_BYTES, WARP, DeviceLimits


class Rates(NamedTuple):
    """Times are in microseconds. Fitted together by tools/fit_cost.py, to a sweep on an H100."""

    memory: float = 20900.0  # bytes per microsecond and SM, when all SMs share the bus
    sm_port: float = 62800.0  # the most that one SM can move by itself
    l2_hit: float = 0.668  # the cost of a byte that is read again from L2, against one from memory
    short_run: float = 11.7  # bytes wasted per contiguous run that a block reads
    split_sector: float = 16.8  # more, if runs do not end on sectors
    memory_latency: float = 0.0591
    forward_element: float = 0.00155  # for one warp to handle one element per thread
    backward_element: float = 0.00292
    step: float = 0.00409  # a warp's addressing, per vector
    tile: float = 0.00498  # a warp's set-up, per domain
    merge: float = 0.000487  # a warp's merge of one value across one distance
    half_rate_warps: float = 8.06  # resident warps at which an SM issues at half its peak
    ring_wait: float = 1.3
    block_wait: float = 1.5  # per domain, with nothing to issue
    cluster_wait: float = 0.393
    cluster_member: float = 0.038
    grid_wait: float = 1.64
    board_entry: float = 0.12  # per partial that one thread reads from scratch memory
    second_kernel: float = 1.68
    channel_sums: float = 1.51  # the kernel that adds them up
    overlap: float = 3.23  # how well moving and working overlap: 1 is not at all
    exposure: float = 0.0956  # the share of a lone block's work that no transfer hides


class Load(NamedTuple):
    """What a plan asks of the busiest SM, unless a name says otherwise."""

    mean_bytes: float  # per SM, through memory
    mean_l2_bytes: float
    port_bytes: float
    runs_per_byte: float
    split_runs_per_byte: float
    refills: float  # times in a row that a ring's worth of data is waited for
    forward_elements: float
    backward_elements: float
    steps: float
    tiles: float
    merges: float
    resident_warps: float
    resident_blocks: float
    waves: float
    in_ring: float
    in_cluster: float
    cluster_members: float
    in_grid: float
    board_entries: float
    is_split: float
    sums_channels: float


def load_of(plan: Plan, device: DeviceLimits) -> Load:
    problem, cut, strategy = plan.problem, plan.cut, plan.strategy
    is_split, in_grid = strategy is Strategy.SPLIT, strategy is Strategy.GRID
    in_cluster = strategy is Strategy.CLUSTER

    # Clusters cannot span the GPU's partitions, which strands a few SMs in each.
    sms = device.sm_count * (1 - plan.team_size / 128) if in_cluster else device.sm_count
    blocks = math.ceil(plan.blocks / sms)
    resident = min(blocks, plan.blocks_per_sm)
    tiles = blocks * plan.rounds
    warps = plan.threads // WARP
    steps = tiles * warps * plan.steps

    evicted = 1 if is_split else 1 - plan.kept_steps / plan.steps
    reread = problem.read_size * evicted
    # The domains in flight compete for half of L2: data read from its far half is cached in both.
    in_flight = problem.elements * problem.read_size * (1 if is_split else resident / tiles)
    l2_room = max(device.l2_bytes - in_flight * (1 - evicted), 0) / 2
    hits = min(l2_room / (in_flight * evicted), 1) if evicted else 0
    moved = problem.read_size + problem.write_size
    mean_elements = problem.elements / device.sm_count

    pairs = sum(map(bool, problem.gradients))
    sum_rows = max(map(plan.rows_of, problem.gradients))
    if problem.channels_last:
        values = cut.width // bundle_channels(problem, cut.width) + cut.width * pairs / 2
        distances = max(math.log2(WARP / cut.columns), 0) + 2
    else:
        values = 1 + pairs
        distances = min(math.log2(cut.lanes), 5) + 2
    run = run_elements(problem, cut)
    is_whole_row = problem.channels_last and run == problem.channels
    run_bytes = run * problem.input.size
    runs_per_byte = 0 if is_whole_row else 1 / run_bytes

    return Load(
        mean_bytes=mean_elements * (moved + reread * (1 - hits)),
        mean_l2_bytes=mean_elements * reread * hits,
        port_bytes=steps * WARP * cut.width * (moved + reread),
        runs_per_byte=runs_per_byte,
        split_runs_per_byte=runs_per_byte * (run_bytes % SECTOR_BYTES != 0),
        refills=tiles / resident * (2 * plan.steps / plan.kept_steps - 1 + is_split),
        forward_elements=steps * cut.width * (not problem.backward),
        backward_elements=steps * cut.width * problem.backward,
        steps=steps,
        tiles=tiles * warps * (1 + is_split),
        merges=tiles * warps * values * distances,
        resident_warps=resident * warps,
        resident_blocks=resident,
        waves=tiles / resident,
        in_ring=not plan.register_steps,
        in_cluster=in_cluster,
        cluster_members=plan.team_size * in_cluster,
        in_grid=in_grid,
        board_entries=plan.team_size
        * max(cut.slab_groups / plan.threads, 1 / WARP)
        * (in_grid or is_split),
        is_split=is_split,
        sums_channels=math.log2(2 + sum_rows) / 4 if sum_rows > 1 else 0,
    )


def microseconds(load: Load, rates: Rates) -> float:
    """Arithmetic operators only, so that the fit can run it on arrays."""
    waste = 1 + rates.short_run * load.runs_per_byte + rates.split_sector * load.split_runs_per_byte
    bus = (load.mean_bytes + rates.l2_hit * load.mean_l2_bytes) / rates.memory
    moving = _larger(bus, load.port_bytes / rates.sm_port, 6) * waste

    issuing = (
        rates.forward_element * load.forward_elements
        + rates.backward_element * load.backward_elements
        + rates.step * load.steps
        + rates.tile * load.tiles
        + rates.merge * load.merges
    ) * (1 + rates.half_rate_warps / load.resident_warps)
    wait = (
        rates.block_wait
        + rates.ring_wait * load.in_ring
        + rates.cluster_wait * load.in_cluster
        + rates.cluster_member * load.cluster_members
        + rates.grid_wait * load.in_grid
        + rates.board_entry * load.board_entries
    )
    working = issuing + rates.memory_latency * load.refills

    # The first wave's wait is never hidden. Later ones hide behind the SM's other blocks.
    hidden = (load.waves - 1) * wait
    alone = rates.exposure * (issuing + hidden) / load.resident_blocks
    return (
        _larger(moving, working + hidden, rates.overlap)
        + alone
        + wait
        + rates.second_kernel * load.is_split
        + rates.channel_sums * load.sums_channels
    )


def _larger(a: float, b: float, sharpness: float) -> float:
    """A soft maximum: two limits that are close slow each other."""
    larger: float = (a**sharpness + b**sharpness) ** (1 / sharpness)
    return larger
