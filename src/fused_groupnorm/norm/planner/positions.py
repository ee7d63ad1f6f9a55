"""Sizes the launch of the position kernel. Its blocks are independent, so nothing is ranked."""

import math

from ...jit.limits import WARP_SIZE, DeviceLimits
from .constants import SUMS_NUMBERS
from .plan import Partition, Plan, Strategy, parts_ahead
from .problem import ABSENT, DOUBLE, MAX_BLOCKS, Problem, ceil_div, round_up

# The steps and threads that are fastest on Wan's shapes, by (channels-last, backward).
_SIZES = {
    (True, False): (4, 128),
    (True, True): (2, 256),
    (False, False): (8, 256),
    (False, True): (4, 512),
}
_MOST_THREADS = 512
_LEAST_RUN_THREADS = 4  # contiguous rows are read in runs of at least this many vectors


def position_plans(problem: Problem, device: DeviceLimits) -> list[Plan]:
    """Returns a list of one plan, or an empty one if it needs more blocks than a grid can have."""
    plan = position_plan(problem, device, *_SIZES[problem.channels_last, problem.backward])
    return [plan] if plan.blocks <= MAX_BLOCKS else []


def position_plan(problem: Problem, device: DeviceLimits, steps: int, threads: int) -> Plan:
    """The plan with patches of at most ``steps`` vectors, and blocks of about ``threads``."""
    if problem.channels_last and problem.add == ABSENT and not problem.is_padded:
        problem = problem._replace(samples=1, spatial=problem.samples * problem.spatial)
    if problem.channels_last:
        width = math.gcd(problem.widest, problem.channels)
        channels, positions, least_threads = width, steps, 1
    else:
        width, steps = math.gcd(problem.widest, problem.spatial), math.gcd(steps, problem.channels)
        channels, positions, least_threads = steps, width, _LEAST_RUN_THREADS

    sm_threads = min(_sm_threads(problem, steps * width), device.threads_per_sm)
    most_threads = min(_MOST_THREADS // (2 if problem.real == DOUBLE else 1), sm_threads)
    column_parts = ceil_div(problem.channels // channels, most_threads // least_threads)
    columns = ceil_div(problem.channels // channels, column_parts)
    column_threads = max(min(threads, most_threads) // columns // least_threads, 1) * least_threads
    column_threads = min(column_threads, ceil_div(problem.spatial, positions))
    threads = round_up(columns * column_threads, WARP_SIZE)

    tile_positions, size = column_threads * positions, problem.real.size
    table_bytes = round_up(tile_positions * (columns | 1) * size, 16)
    row_bytes = threads * channels * SUMS_NUMBERS * size * problem.backward
    blocks_per_sm = min(sm_threads // threads, device.blocks_per_sm)
    wave = ceil_div(blocks_per_sm * device.sm_count, problem.samples * column_parts)
    tiles = ceil_div(problem.spatial, tile_positions)
    # Each backward block writes a row of channel sums, so there are few, with many tiles each.
    row_parts = ceil_div(tiles, ceil_div(tiles, wave)) if problem.backward else tiles
    # A block has no load in flight while it sums, so it prefetches: in backward, its own next tile.
    ahead = row_parts if problem.backward else min(wave, parts_ahead(problem, device, tiles))
    return Plan(
        problem=problem,
        strategy=Strategy.BLOCK,
        partition=Partition(width, 1, columns, column_threads, row_parts),
        threads=threads,
        team_size=column_parts * row_parts,
        group_sets=1,
        teams=problem.samples,
        steps=steps,
        register_steps=steps,
        kept_steps=steps,
        table_offset=0,
        totals_offset=table_bytes,
        inbox_offset=0,
        shared_bytes=max(table_bytes + tile_positions * size, row_bytes),
        sm_threads=sm_threads,
        blocks_per_sm=blocks_per_sm,
        prefetch_steps=steps if tiles > wave and ahead else 0,
        prefetch_tasks=ahead,
    )


def _sm_threads(problem: Problem, patch_elements: int) -> int:
    """How many threads share an SM's 65,536 registers."""
    words = problem.real.size // 4
    registers = patch_elements * problem.input.size // 4 + 52 * words
    if problem.backward:
        registers = patch_elements * problem.read_size // 4 + (patch_elements + 56) * words
    return next((n for n in (1024, 768) if 2**16 // n // 8 * 8 >= registers), 512)
