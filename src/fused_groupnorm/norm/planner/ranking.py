"""The planner's entry point, which ranks a problem's plans by their estimated time.

It imports neither PyTorch nor CUDA, has no rule for any particular shape, and times nothing.
"""

import functools
import operator
from collections.abc import Iterator

from ...jit.limits import DeviceLimits
from . import size_classes
from .cost import cycles, lagged_l2_hits, least_cycles, load_of, rates_of
from .plan import Plan, Strategy, chunk_steps, lag_in_tickets, prefetch_distance, wave_teams
from .positions import position_plans
from .problem import LINE_BYTES, Norm, Problem, ceil_div
from .rates import LAGGED, RING
from .search import lagged_plans, register_plans, ring_plans

_KEY = operator.itemgetter(0)
_CLASSES_REMEMBERED = 4096
_ROUNDS_TO_STAGGER = 6  # with fewer rounds, the late start costs more than it gains
_STAGGERED_SHARE = 0.75  # of a round, over which the teams' starts are spread
# This much in flight per SM covers the memory's latency. It is up to 20% faster than loading the
# whole ring at once.
_BYTES_AHEAD = 64 * 1024


def candidates(problem: Problem, device: DeviceLimits) -> Iterator[Plan]:
    """Yields plans, the likely fastest first. Those over the scratch budget come last."""
    if problem.norm is not Norm.GROUP:
        yield from position_plans(problem, device)
        return
    shared = _best(size_classes.representative(problem), device)
    first = shared and size_classes.refitted(shared, problem)
    if first is not None:
        yield with_hints(first, device)
    yield from (with_hints(plan, device) for plan in _searched(problem, device) if plan != first)


@functools.lru_cache(_CLASSES_REMEMBERED)
def _best(problem: Problem, device: DeviceLimits) -> Plan | None:
    return next(_searched(problem, device), None)


def _searched(problem: Problem, device: DeviceLimits) -> Iterator[Plan]:
    """Yields plans in order of estimated time. Ring and lagged plans are searched only if one
    might beat the best register plan, or if the caller asks for a second plan.
    """
    ranked = sorted((_ranked(plan, device) for plan in register_plans(problem, device)), key=_KEY)
    bound = False, min(least_cycles(problem, device, rates) for rates in (RING, LAGGED))
    if ranked and ranked[0][0] < bound:
        yield ranked.pop(0)[1]
    # Drop lagged plans whose second reads all miss L2. On memory slower than an H100's, they lose
    # more than the estimate says.
    lagged = [plan for plan in lagged_plans(problem, device) if lagged_l2_hits(plan, device) > 0]
    ranked += [_ranked(plan, device) for plan in (*ring_plans(problem, device), *lagged)]
    yield from (plan for _, plan in sorted(ranked, key=_KEY))


def _ranked(plan: Plan, device: DeviceLimits) -> tuple[tuple[bool, float], Plan]:
    estimate = cycles(load_of(plan, device), rates_of(plan))
    return (plan.exchange_bytes > plan.problem.spare_bytes, estimate), plan


def with_hints(plan: Plan, device: DeviceLimits) -> Plan:
    """Returns the plan with the fields set that steer the order and timing of loads and stores."""
    plan = plan.copy()
    if plan.strategy is Strategy.LAGGED:
        plan.lag = lag_in_tickets(plan, device)
        return plan
    problem, repeats = plan.problem, plan.rounds > 1
    rereads = plan.strategy is Strategy.SPLIT or plan.kept_steps < plan.steps
    # Output should leave L2 before input that is about to be read. This is about 3% faster.
    plan.evicts_output_first = rereads or repeats
    wave = wave_teams(plan, device)

    # If a row starts inside a cache line, its threads are rotated so that warps start on lines.
    # This is up to 10% faster in the ring kernel and 3% in the register kernel.
    line_vectors = LINE_BYTES // (plan.partition.width * problem.input.size)
    team_threads = plan.partition.column_threads * plan.partition.row_parts
    plan.rotation_mask = min(line_vectors, 1 << (team_threads.bit_length() - 1)) - 1

    if not plan.register_steps:
        chunk = chunk_steps(problem, plan.partition.width)
        resident = min(plan.blocks_per_sm, ceil_div(plan.blocks, device.sm_count)) * plan.threads
        chunk_bytes = resident * chunk * plan.partition.width * problem.read_size
        plan.chunks_ahead = ceil_div(plan.kept_steps, chunk) - 1
        # A forward pass of several waves needs no limit: its blocks start at different times, so
        # one's loads already overlap another's arithmetic.
        if plan.teams <= wave or problem.backward:
            plan.chunks_ahead = min(plan.chunks_ahead, ceil_div(_BYTES_AHEAD, chunk_bytes))

    if plan.rounds >= _ROUNDS_TO_STAGGER and plan.teams > 1:
        # Staggered teams move data while the others wait for totals. This is about 5% faster.
        round_bytes = problem.elements * (problem.read_size + problem.write_size) // plan.rounds
        round_cycles = min(round_bytes / (device.sm_count * device.sm_bytes_per_cycle), 2**20)
        plan.stagger_cycles = int(_STAGGERED_SHARE * round_cycles / plan.teams)
    if repeats:
        # Prefetching the next task fills the wait for totals, and is 3 to 10% faster. A larger
        # prefetch evicts itself from L2, as does any once a third of the fragment must be reread.
        if 3 * plan.kept_steps > 2 * plan.steps and not (plan.stagger_cycles and problem.backward):
            plan.prefetch_tasks = plan.teams
            plan.prefetch_steps = plan.kept_steps // (3 if problem.channels_last else 4)
    elif distance := prefetch_distance(plan, device):
        plan.prefetch_tasks, plan.prefetch_steps = distance, plan.steps
    return plan
