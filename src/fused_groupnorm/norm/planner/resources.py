"""Turns a partition into a plan by fitting it into an SM's registers and shared memory."""

from ...jit.limits import WARP_SIZE, DeviceLimits
from .constants import (
    BANK_LINE_BYTES,
    LAGGED_MERGE_PARTS,
    MAILBOX_BYTES,
    MOST_ATTEMPTS,
    STATISTICS_NUMBERS,
)
from .plan import (
    Partition,
    Plan,
    Strategy,
    bundle_channels,
    bundles_are_groups,
    chunk_steps,
    most_groups,
    partial_bytes,
    row_vectors,
    sums_bytes,
    table_rows,
    thread_channels,
    thread_edges,
)
from .problem import ABSENT, DOUBLE, NO_STREAMS, Problem, ceil_div, round_up

_SHARED_GRANULE = 256  # the coarsest unit in which a supported GPU allocates shared memory
MOST_THREAD_EDGES = 2
_MOST_REGISTER_GROUPS = WARP_SIZE // 2  # each of a group's two sums needs a lane of the warp


def register_step_choices(problem: Problem, width: int) -> tuple[int, ...]:
    """The fragment sizes, in steps, for which kernels with fragments in registers are compiled."""
    if problem.streams != NO_STREAMS:
        return (2, 4) if width * problem.read_size > 16 else (4, 8)
    return (2, 4) if problem.backward and width * problem.input.size >= 16 else (4, 8)


def ring_sm_threads(problem: Problem, device: DeviceLimits, width: int) -> int:
    """How many ring kernel threads share an SM's 65,536 registers. No block may be larger.

    A thread needs 128 registers if it has coefficients for more than two channels, if it uses
    float64, or if loads pass through registers (on sm_75, recognised here by its low thread limit).
    Otherwise it needs 80 in backward and 64 in forward, and one size more with further streams or
    padding. With fewer, the kernels spill.
    """
    has_many_channels = thread_channels(problem, width) > 2
    if has_many_channels or problem.real == DOUBLE or device.threads_per_sm <= 1024:
        return min(512, device.threads_per_sm)
    return 1024 - 256 * (problem.backward + (problem.streams != NO_STREAMS or problem.is_padded))


def _register_sm_threads(
    problem: Problem, strategy: Strategy, partition: Partition, steps: int
) -> int:
    """How many threads fit an SM, given the registers for fragment, coefficients and arithmetic."""
    width, words = partition.width, problem.real.size // 4
    sizes = problem.element_bytes
    held = sizes.read - problem.result.size * problem.backward  # dz takes the gradient's place
    fragment = steps * (ceil_div(width * held, 4) + width * words * problem.backward)
    streams = sum(s != ABSENT for s in problem.streams.scalars.values())
    edges = thread_edges(problem, partition) * (2 + 2 * problem.backward + streams)
    # The lagged kernel keeps no dz, but it needs the second fragment's position and totals.
    if strategy is Strategy.LAGGED:
        fragment = steps * ceil_div(width * sizes.first_sweep, 4) + 12 + 4 * (edges > 0)
    addresses = 2 * streams + 12 * problem.is_padded
    # The terms (add, scale and shift) count only in backward. In forward they fit or spill a few
    # words, which costs less than running fewer threads would.
    terms = problem.backward and (problem.add != ABSENT) + (problem.modulation != ABSENT) / 2
    terms += problem.backward and problem.activation == "PReLU"  # for its slope's sums
    coefficients = thread_channels(problem, width) * words * (3 + 3 * problem.backward + terms)
    own_groups = most_groups(partition.set_groups)
    if bundles_are_groups(problem, partition):
        own_groups = width // problem.group_channels
    sums = 2 * own_groups + 4 if partition.set_groups > 4 else 0
    if strategy is Strategy.LAGGED and own_groups > 8:
        sums += 6  # it would spill this many words otherwise
    polls = 4 * (strategy is Strategy.GRID and problem.channels_last)
    registers = fragment + coefficients + edges + addresses + (sums + polls + 24) * words
    return next((n for n in (1024, 768, 640, 512) if 2**16 // n // 8 * 8 >= registers), 256)


def in_registers(
    problem: Problem, device: DeviceLimits, strategy: Strategy, partition: Partition
) -> Plan | None:
    """The plan that holds this partition's fragments in registers, or None if it does not fit."""
    steps, threads, team_size = _sizes(problem, partition)
    room = next((n for n in register_step_choices(problem, partition.width) if n >= steps), 0)
    if (
        not room
        or partition.set_groups > (_MOST_REGISTER_GROUPS if problem.channels_last else 4)
        or thread_edges(problem, partition) > MOST_THREAD_EDGES
    ):
        return None
    sums = MOST_ATTEMPTS * sums_bytes(problem, partition.set_groups)
    warp_bytes = round_up(threads // WARP_SIZE * sums, 16)
    table_bytes = _table_bytes(problem, partition, room) if any(problem.gradients) else 0
    if strategy is Strategy.LAGGED:
        merged_bytes = LAGGED_MERGE_PARTS * partition.set_groups * partial_bytes(problem)
        parts = (
            steps * threads * partition.width * problem.read_size,
            max(table_bytes, merged_bytes),
            _totals_bytes(problem, partition),
            MAILBOX_BYTES + warp_bytes,  # the ticket takes the mailbox's place
        )
    else:
        inboxes = {Strategy.CLUSTER: team_size * sums, Strategy.GRID: warp_bytes}
        inbox_bytes = MAILBOX_BYTES + inboxes[strategy] if strategy in inboxes else 0
        parts = warp_bytes, table_bytes, 0, inbox_bytes
    plan = _placed(problem, device, strategy, partition, room, steps, parts, device.blocks_per_sm)
    if plan is None or plan.teams != plan.tasks:
        return None
    # Past 128 registers a lagged kernel spills, or has too few threads to keep memory busy.
    return None if strategy is Strategy.LAGGED and plan.sm_threads < 512 else plan


def in_ring(
    problem: Problem, device: DeviceLimits, strategy: Strategy, partition: Partition, sharing: int
) -> Plan | None:
    """The ring kernel's plan, with rings sized for ``sharing`` blocks per SM, or None."""
    steps, threads, team_size = _sizes(problem, partition)
    table_bytes = _table_bytes(problem, partition, 0)
    totals_bytes = _totals_bytes(problem, partition)
    inbox_bytes = 0
    if strategy is Strategy.CLUSTER:
        inbox_bytes = MAILBOX_BYTES + partition.set_groups * team_size * partial_bytes(problem)

    share = device.shared_per_sm // sharing // _SHARED_GRANULE * _SHARED_GRANULE
    room = min(share - device.shared_reserved, device.shared_per_block)
    room -= table_bytes + totals_bytes + inbox_bytes
    step_bytes = threads * partition.width * problem.read_size
    chunk = chunk_steps(problem, partition.width)
    kept = steps if steps * step_bytes <= room else room // (step_bytes * chunk) * chunk
    if kept <= 0:
        return None
    parts = kept * step_bytes, table_bytes, totals_bytes, inbox_bytes
    return _placed(problem, device, strategy, partition, 0, kept, parts, sharing)


def _sizes(problem: Problem, partition: Partition) -> tuple[int, int, int]:
    """Returns the steps per thread, the threads per block and the blocks per team."""
    block_channels = partition.columns * thread_channels(problem, partition.width)
    return (
        ceil_div(
            row_vectors(problem, partition.width), partition.column_threads * partition.row_parts
        ),
        round_up(partition.columns * partition.column_threads, WARP_SIZE),
        ceil_div(partition.set_groups * problem.group_channels, block_channels)
        * partition.row_parts,
    )


def _totals_bytes(problem: Problem, partition: Partition) -> int:
    return round_up(partition.set_groups * STATISTICS_NUMBERS * problem.real.size, 16)


def _table_bytes(problem: Problem, partition: Partition, register_steps: int) -> int:
    entries = partition.columns * thread_channels(problem, partition.width)
    entries *= table_rows(problem, partition, register_steps)
    if not any(problem.gradients):
        entries //= bundle_channels(problem, partition.width)
    return round_up(entries * partial_bytes(problem), BANK_LINE_BYTES)


def _placed(
    problem: Problem,
    device: DeviceLimits,
    strategy: Strategy,
    partition: Partition,
    register_steps: int,
    kept_steps: int,
    shared_parts: tuple[int, int, int, int],
    most_sharing: int,
) -> Plan | None:
    """Lays out shared memory and works out the occupancy. Returns None if the plan cannot run.

    ``shared_parts`` has the bytes of the ring (or the warps' sums), the table, the totals and the
    inbox, in that order.
    """
    steps, threads, team_size = _sizes(problem, partition)
    shared_bytes, most_threads = (
        sum(shared_parts),
        ring_sm_threads(problem, device, partition.width),
    )
    if register_steps:
        most_threads = _register_sm_threads(problem, strategy, partition, register_steps)
        most_threads = min(most_threads, device.threads_per_sm)
    blocks_per_sm = min(
        device.shared_per_sm // round_up(shared_bytes + device.shared_reserved, _SHARED_GRANULE),
        most_threads // threads,
        device.blocks_per_sm,
    )
    group_sets = ceil_div(problem.groups, partition.set_groups)
    teams = problem.samples * group_sets
    if strategy is Strategy.GRID:
        most = min(blocks_per_sm, most_sharing) * device.sm_count // team_size
        teams = most and ceil_div(teams, ceil_div(teams, most))  # spread tasks evenly over rounds
    if blocks_per_sm == 0 or teams == 0 or shared_bytes > device.shared_per_block:
        return None
    return Plan(
        problem=problem,
        strategy=strategy,
        partition=partition,
        threads=threads,
        team_size=team_size,
        group_sets=group_sets,
        teams=teams,
        steps=steps,
        register_steps=register_steps,
        kept_steps=kept_steps,
        table_offset=shared_parts[0],
        totals_offset=sum(shared_parts[:2]),
        inbox_offset=sum(shared_parts[:3]),
        shared_bytes=shared_bytes,
        sm_threads=most_threads,
        blocks_per_sm=blocks_per_sm,
    )
