"""Fits a cut into an SM's registers and shared memory, which makes it a plan."""

from .plan import (
    MOST_TURNS,
    STREAM_MERGE_PARTS,
    Cut,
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
from .problem import ABSENT, DOUBLE, WARP, DeviceLimits, Problem, ceil_div, round_up

_SHARED_GRANULE = 256  # the coarsest unit in which a supported GPU allocates shared memory
_MAILBOX_BYTES = 32  # in front of an inbox
MOST_THREAD_EDGES = 2
_MOST_REGISTER_GROUPS = WARP // 2  # a lane for each of their sums


def register_step_choices(problem: Problem, width: int) -> tuple[int, ...]:
    """The sizes of a tile in registers that kernels are compiled for."""
    return (2, 4) if problem.backward and width * problem.input.size >= 16 else (4, 8)


def ring_sm_threads(problem: Problem, device: DeviceLimits, width: int) -> int:
    """The threads that one SM's 65,536 registers are made to hold, and so the largest block.

    A thread of the ring kernel needs 128 registers with coefficients for more than two channels,
    with float64, or where loads pass through registers (sm_75, which has the fewest thread slots).
    Otherwise it needs 80 in backward and 64 in forward. With fewer, kernels spill.
    """
    has_many_channels = thread_channels(problem, width) > 2
    if has_many_channels or problem.real == DOUBLE or device.threads_per_sm <= 1024:
        return min(512, device.threads_per_sm)
    return 768 if problem.backward else 1024


def _register_sm_threads(problem: Problem, strategy: Strategy, cut: Cut, steps: int) -> int:
    """Counts a thread's registers: its tiles, its coefficients and what the arithmetic takes."""
    width, words = cut.width, problem.real.size // 4
    tile = steps * (ceil_div(width * problem.input.size, 4) + width * words * problem.backward)
    edges = thread_edges(problem, cut) * (2 + 2 * problem.backward)
    if strategy is Strategy.STREAM:  # it keeps no digest, but a second tile's place and totals
        tile = steps * ceil_div(width * problem.read_size, 4) + 12
    # In forward they fit, or spill a few words, which costs less than fewer threads would.
    terms = problem.backward and (problem.add != ABSENT) + (problem.modulation != ABSENT) / 2
    coefficients = thread_channels(problem, width) * words * (3 + 3 * problem.backward + terms)
    own_groups = most_groups(cut.slab_groups)
    if bundles_are_groups(problem, cut):
        own_groups = width // problem.group_channels
    sums = 2 * own_groups + 4 if cut.slab_groups > 4 else 0
    if strategy is Strategy.STREAM and own_groups > 8:
        sums += 6  # the words that it spills otherwise
    polls = 4 * (strategy is Strategy.GRID and problem.channels_last)
    registers = tile + coefficients + edges + (sums + polls + 24) * words
    return next((n for n in (1024, 768, 640, 512) if 2**16 // n // 8 * 8 >= registers), 256)


def in_registers(
    problem: Problem, device: DeviceLimits, strategy: Strategy, cut: Cut
) -> Plan | None:
    """The plan for a cut whose tiles are held in registers, or None if there can be none."""
    steps, threads, team_size = _sizes(problem, cut)
    room = next((n for n in register_step_choices(problem, cut.width) if n >= steps), 0)
    if (
        not room
        or cut.slab_groups > (_MOST_REGISTER_GROUPS if problem.channels_last else 4)
        or thread_edges(problem, cut) > MOST_THREAD_EDGES
    ):
        return None
    sums = MOST_TURNS * sums_bytes(problem, cut.slab_groups)
    warp_bytes = round_up(threads // WARP * sums, 16)
    table_bytes = _table_bytes(problem, cut, room) if any(problem.gradients) else 0
    if strategy is Strategy.STREAM:
        merged_bytes = STREAM_MERGE_PARTS * cut.slab_groups * partial_bytes(problem)
        parts = (
            steps * threads * cut.width * problem.read_size,
            max(table_bytes, merged_bytes),
            _totals_bytes(problem, cut),
            _MAILBOX_BYTES + warp_bytes,  # the ticket takes the mailbox's place
        )
    else:
        inboxes = {Strategy.CLUSTER: team_size * sums, Strategy.GRID: warp_bytes}
        inbox_bytes = _MAILBOX_BYTES + inboxes[strategy] if strategy in inboxes else 0
        parts = warp_bytes, table_bytes, 0, inbox_bytes
    plan = _placed(problem, device, strategy, cut, room, steps, parts, device.blocks_per_sm)
    return plan if plan is not None and plan.teams == plan.domains else None


def in_ring(
    problem: Problem, device: DeviceLimits, strategy: Strategy, cut: Cut, sharing: int
) -> Plan | None:
    """The ring kernel's plan for a cut, with rings small enough for ``sharing`` blocks per SM."""
    steps, threads, team_size = _sizes(problem, cut)
    table_bytes = _table_bytes(problem, cut, 0)
    totals_bytes = _totals_bytes(problem, cut)
    inbox_bytes = 0
    if strategy is Strategy.CLUSTER:
        inbox_bytes = _MAILBOX_BYTES + cut.slab_groups * team_size * partial_bytes(problem)

    share = device.shared_per_sm // sharing // _SHARED_GRANULE * _SHARED_GRANULE
    room = min(share - device.shared_reserved, device.shared_per_block)
    room -= table_bytes + totals_bytes + inbox_bytes
    step_bytes = threads * cut.width * problem.read_size
    chunk = chunk_steps(problem, cut.width)
    kept = steps if steps * step_bytes <= room else room // (step_bytes * chunk) * chunk
    if kept <= 0:
        return None
    parts = kept * step_bytes, table_bytes, totals_bytes, inbox_bytes
    return _placed(problem, device, strategy, cut, 0, kept, parts, sharing)


def _sizes(problem: Problem, cut: Cut) -> tuple[int, int, int]:
    """Steps per thread, threads per block and blocks per team."""
    block_channels = cut.columns * thread_channels(problem, cut.width)
    return (
        ceil_div(row_vectors(problem, cut.width), cut.lanes * cut.row_parts),
        round_up(cut.columns * cut.lanes, WARP),
        ceil_div(cut.slab_groups * problem.group_channels, block_channels) * cut.row_parts,
    )


def _totals_bytes(problem: Problem, cut: Cut) -> int:
    return round_up(cut.slab_groups * 3 * problem.real.size, 16)


def _table_bytes(problem: Problem, cut: Cut, register_steps: int) -> int:
    entries = cut.columns * thread_channels(problem, cut.width)
    entries *= table_rows(problem, cut, register_steps)
    if not any(problem.gradients):
        entries //= bundle_channels(problem, cut.width)
    return round_up(entries * partial_bytes(problem), 16)


def _placed(
    problem: Problem,
    device: DeviceLimits,
    strategy: Strategy,
    cut: Cut,
    register_steps: int,
    kept_steps: int,
    shared_parts: tuple[int, int, int, int],
    most_sharing: int,
) -> Plan | None:
    """Takes the bytes of what precedes the table, of the table, of the totals and of the inbox."""
    steps, threads, team_size = _sizes(problem, cut)
    shared_bytes, most_threads = sum(shared_parts), ring_sm_threads(problem, device, cut.width)
    if register_steps:
        most_threads = _register_sm_threads(problem, strategy, cut, register_steps)
        most_threads = min(most_threads, device.threads_per_sm)
    blocks_per_sm = min(
        device.shared_per_sm // round_up(shared_bytes + device.shared_reserved, _SHARED_GRANULE),
        most_threads // threads,
        device.blocks_per_sm,
    )
    slabs = ceil_div(problem.groups, cut.slab_groups)
    teams = problem.samples * slabs
    if strategy is Strategy.GRID:
        most = min(blocks_per_sm, most_sharing) * device.sm_count // team_size
        teams = most and ceil_div(teams, ceil_div(teams, most))  # equal rounds for all teams
    if blocks_per_sm == 0 or teams == 0 or shared_bytes > device.shared_per_block:
        return None
    return Plan(
        problem=problem,
        strategy=strategy,
        cut=cut,
        threads=threads,
        team_size=team_size,
        slabs=slabs,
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
