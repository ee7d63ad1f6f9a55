"""The ways in which a call can run: a kernel and a strategy."""

from typing import NamedTuple

from fused_groupnorm.norm.planner.plan import Strategy


class Way(NamedTuple):
    in_registers: bool
    strategy: Strategy


WAYS = {
    f"{kernel}-{strategy.name.lower()}": Way(kernel == "registers", strategy)
    for kernel in ("registers", "ring")
    for strategy in Strategy
    if strategy is not (Strategy.LAGGED if kernel == "ring" else Strategy.SPLIT)
}


def way_of(plan):
    return Way(plan.register_steps > 0, plan.strategy)
