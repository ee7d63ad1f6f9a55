"""The planner: a problem and a device's limits in, plans out, the likely fastest first.

It imports neither PyTorch nor CUDA, knows no particular shape, and times nothing.
"""

import dataclasses
import operator
from collections.abc import Iterator

from .cost import least_microseconds, load_of, microseconds
from .geometry import Plan, Strategy
from .problem import DeviceLimits, Problem, ceil_div
from .rates import REGISTERS, RING
from .search import register_plans, ring_plans
from .variant import chunk_steps

_KEY = operator.itemgetter(0)
_BYTES_AHEAD = 64 * 1024  # per SM: enough for the memory's latency, and up to 20% faster than all


def candidates(problem: Problem, device: DeviceLimits) -> Iterator[Plan]:
    """Searches the ring kernel's plans only if one might win, or the caller asks for more."""
    ranked = sorted((_ranked(plan, device) for plan in register_plans(problem, device)), key=_KEY)
    ring_bound = False, least_microseconds(problem, device, RING)
    if ranked and ranked[0][0] < ring_bound:
        yield with_cache_hints(ranked.pop(0)[1], device)
    ranked += [_ranked(plan, device) for plan in ring_plans(problem, device)]
    for _, plan in sorted(ranked, key=_KEY):
        yield with_cache_hints(plan, device)


def _ranked(plan: Plan, device: DeviceLimits) -> tuple[tuple[bool, float], Plan]:
    estimate = microseconds(load_of(plan, device), REGISTERS if plan.register_steps else RING)
    return (plan.exchange_bytes > plan.problem.spare_bytes, estimate), plan


def with_cache_hints(plan: Plan, device: DeviceLimits) -> Plan:
    """Adds what steers L2, and changes no result."""
    rereads = plan.strategy is Strategy.SPLIT or plan.kept_steps < plan.steps
    repeats = plan.teams < plan.domains
    # Output that would push out of L2 what is read next should leave it first: about 3% faster.
    plan = dataclasses.replace(plan, stream_output=rereads or repeats)
    wave = plan.blocks_per_sm * device.sm_count // plan.team_size
    if not plan.register_steps:
        chunk = chunk_steps(plan.problem.backward)
        resident = min(plan.blocks_per_sm, ceil_div(plan.blocks, device.sm_count)) * plan.threads
        chunk_bytes = resident * chunk * plan.cut.width * plan.problem.read_size
        plan.chunks_ahead = ceil_div(plan.kept_steps, chunk) - 1
        # In forward, blocks that come and go hide each other's arithmetic anyway.
        if plan.teams <= wave or plan.problem.backward:
            plan.chunks_ahead = min(plan.chunks_ahead, ceil_div(_BYTES_AHEAD, chunk_bytes))
    if repeats and 3 * plan.kept_steps > 2 * plan.steps:
        # Fills the wait at the barrier: 3 to 20% faster. More than this evicts itself, and so does
        # any amount once a third of the tile has to be read again.
        plan.prefetch_domains = plan.teams
        plan.prefetch_steps = plan.kept_steps // (2 if plan.problem.channels_last else 4)
    elif not (repeats or plan.problem.backward) and plan.steps <= 4 and 0 < wave < plan.domains:
        # Blocks this short-lived spend much of their time with nothing in flight: up to 20% faster.
        plan.prefetch_domains, plan.prefetch_steps = wave, plan.steps
    return plan
