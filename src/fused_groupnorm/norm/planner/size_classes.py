"""Lets nearly equal spatial sizes share one search, which takes far longer than a call.

The search is for the largest size of the class, so its plan has room for the others. A plan thus
depends on the call alone, and not on which sizes came before it.
"""

import math

from .constants import VECTOR_BYTES
from .plan import Plan, row_vectors
from .problem import Problem, ceil_div, round_up

_SIGNIFICANT_BITS = 5  # so a class spans 3 to 6%
_LEAST_SPATIAL = 1024  # below it sizes are few, and a step more or less matters
_WIDEST = VECTOR_BYTES // 2  # elements in a vector


def representative(problem: Problem) -> Problem:
    """Returns the largest problem of this size class with the same vectors, edges and packings."""
    spatial = problem.spatial
    if spatial <= _LEAST_SPATIAL:
        return problem
    has_whole_rows = problem.channels_last and problem.channels % problem.widest == 0
    rest = 0 if has_whole_rows else spatial % _WIDEST
    largest = round_up(spatial - rest, 1 << (spatial.bit_length() - _SIGNIFICANT_BITS)) + rest
    padding = problem.padding
    if problem.is_padded:
        width = 1 if problem.channels_last else math.gcd(padding.sizes[-1], _WIDEST)
        padding = padding._replace(sizes=(1, 1, width))
    return problem._replace(spatial=largest, padding=padding)


def refitted(plan: Plan, problem: Problem) -> Plan | None:
    """Adapts the representative's plan to ``problem``. Returns None if a block would be idle."""
    if (packed := plan.problem.packed_rows) > 1:
        problem = plan.problem._replace(spatial=problem.spatial // packed)
    partition = plan.partition
    vectors = row_vectors(problem, partition.width)
    if vectors < partition.column_threads * partition.row_parts:
        return None
    steps = ceil_div(vectors, partition.column_threads * partition.row_parts)
    plan = plan.copy()
    plan.problem, plan.steps, plan.kept_steps = problem, steps, min(plan.kept_steps, steps)
    return plan
