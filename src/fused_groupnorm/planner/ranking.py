"""The planner: a problem and a device's limits in, plans out, the likely fastest first.

It imports neither PyTorch nor CUDA, knows no particular shape, and times nothing.
"""

import dataclasses
import operator
from collections.abc import Iterator

from .cost import lagged_l2_hits, least_microseconds, load_of, microseconds, rates_of
from .plan import Plan, Strategy, chunk_steps, lag_in_tickets, prefetches_next_wave, wave_teams
from .problem import DeviceLimits, Problem, ceil_div
from .rates import LAGGED, RING
from .search import lagged_plans, register_plans, ring_plans

_KEY = operator.itemgetter(0)
_LINE_BYTES = 128
_ROUNDS_TO_STAGGER = 6  # with fewer, the late start costs more than it gains
_SM_BYTES_PER_CYCLE = 12  # an H100's share of its memory; slower GPUs are just staggered less
_BYTES_AHEAD = 64 * 1024  # per SM: enough for the memory's latency, and up to 20% faster than all


def candidates(problem: Problem, device: DeviceLimits) -> Iterator[Plan]:
    """Searches the other kernels' plans only if one might win, or the caller asks for more."""
    ranked = sorted((_ranked(plan, device) for plan in register_plans(problem, device)), key=_KEY)
    bound = False, min(least_microseconds(problem, device, rates) for rates in (RING, LAGGED))
    if ranked and ranked[0][0] < bound:
        yield with_hints(ranked.pop(0)[1], device)
    # With slower memory than an H100's, a stream that misses L2 loses more than is estimated.
    lagged = [plan for plan in lagged_plans(problem, device) if lagged_l2_hits(plan, device) > 0]
    ranked += [_ranked(plan, device) for plan in (*ring_plans(problem, device), *lagged)]
    for _, plan in sorted(ranked, key=_KEY):
        yield with_hints(plan, device)


def _ranked(plan: Plan, device: DeviceLimits) -> tuple[tuple[bool, float], Plan]:
    estimate = microseconds(load_of(plan, device), rates_of(plan))
    return (plan.exchange_bytes > plan.problem.spare_bytes, estimate), plan


def with_hints(plan: Plan, device: DeviceLimits) -> Plan:
    """Adds what steers the order and timing of loads and stores."""
    if plan.strategy is Strategy.LAGGED:
        return dataclasses.replace(plan, lag=lag_in_tickets(plan, device))
    problem, repeats = plan.problem, plan.rounds > 1
    rereads = plan.strategy is Strategy.SPLIT or plan.kept_steps < plan.steps
    # Output that would push out of L2 what is read next should leave it first: about 3% faster.
    plan = dataclasses.replace(plan, evicts_output_first=rereads or repeats)
    wave = wave_teams(plan, device)

    # On rows that start between cache lines, up to 10% faster in a ring and 3% in registers.
    line_vectors = _LINE_BYTES // (plan.partition.width * problem.input.size)
    team_threads = plan.partition.column_threads * plan.partition.row_parts
    plan.rotation_mask = min(line_vectors, 1 << (team_threads.bit_length() - 1)) - 1

    if not plan.register_steps:
        chunk = chunk_steps(problem, plan.partition.width)
        resident = min(plan.blocks_per_sm, ceil_div(plan.blocks, device.sm_count)) * plan.threads
        chunk_bytes = resident * chunk * plan.partition.width * problem.read_size
        plan.chunks_ahead = ceil_div(plan.kept_steps, chunk) - 1
        # In forward, blocks that come and go hide each other's arithmetic anyway.
        if plan.teams <= wave or problem.backward:
            plan.chunks_ahead = min(plan.chunks_ahead, ceil_div(_BYTES_AHEAD, chunk_bytes))

    if plan.rounds >= _ROUNDS_TO_STAGGER and plan.teams > 1:
        # Teams that are out of step move data while others wait: about 5% faster.
        round_bytes = problem.elements * (problem.read_size + problem.write_size) // plan.rounds
        cycles = min(round_bytes // (device.sm_count * _SM_BYTES_PER_CYCLE), 2**20)
        plan.stagger_cycles = cycles * 7 // 10 // plan.teams
    if repeats:
        # Fills the wait at the barrier: 3 to 10% faster. More than this evicts itself, and so does
        # any amount once a third of the fragment has to be read again.
        if 3 * plan.kept_steps > 2 * plan.steps and not (plan.stagger_cycles and problem.backward):
            plan.prefetch_tasks = plan.teams
            plan.prefetch_steps = plan.kept_steps // (3 if problem.channels_last else 4)
    elif prefetches_next_wave(plan, device):
        plan.prefetch_tasks, plan.prefetch_steps = wave, plan.steps
    return plan
