"""The planner: a problem and a device's limits in, plans out, the likely fastest first.

It imports neither PyTorch nor CUDA, knows no particular shape, and times nothing.
"""

import dataclasses
from collections.abc import Iterator

from .cost import Rates, load_of, microseconds
from .geometry import Plan, Strategy
from .problem import DeviceLimits, Problem
from .search import plans, vector_width


def candidates(problem: Problem, device: DeviceLimits) -> Iterator[Plan]:
    rates = Rates()
    small_scratch = problem.elements * problem.input.size // 128 + 2**19

    def rank(plan: Plan) -> tuple[bool, float]:
        return plan.exchange_bytes > small_scratch, microseconds(load_of(plan, device), rates)

    for plan in sorted(plans(problem, device, vector_width(problem)), key=rank):
        yield with_cache_hints(plan, device)


def with_cache_hints(plan: Plan, device: DeviceLimits) -> Plan:
    """Adds what steers L2, and changes no result."""
    rereads = plan.strategy is Strategy.SPLIT or plan.ring_steps < plan.steps
    plan = dataclasses.replace(plan, stream_output=rereads)
    if plan.strategy is Strategy.GRID and plan.teams < plan.domains:
        plan.prefetch_domains, plan.prefetch_steps = plan.teams, plan.ring_steps // 4
    return plan
