"""Fits the planner's rates to sweeps. Prints them, and how close their choices come to the best.

    python tools/fit_cost.py docs/data/sweep-h100.jsonl.xz [more ...] [--only NAME ... | --ablate]

A third of the random cases are left out of the fit, to show how the rates generalise.
"""

import argparse
import itertools
import math

import torch

from fused_groupnorm.norm.planner import rates, search
from fused_groupnorm.norm.planner.cost import Load, cycles, load_of, rates_of
from fused_groupnorm.norm.planner.rates import Rates

import sweep_data

KERNELS = {name: getattr(rates, name) for name in ("SHARED", "RING", "REGISTERS", "LAGGED")}
START = torch.tensor(list(KERNELS.values())).log()
IS_OWN = START[0] != START  # the other constants are shared


def timed_plans(record, **other_limits):
    """The cycles, kernel and load of each timed plan that the search still lists."""
    limits, kernels = record.limits._replace(**other_limits), list(KERNELS.values())
    return [
        [time * limits.megahertz, kernels.index(rates_of(plan)), *load_of(plan, limits)]
        for plan in search.plans(record.job.problem(), limits)
        if math.isfinite(time := record.times.get(sweep_data.plan_key(plan), math.inf))
    ]


class Table:
    """A row of plans for each case. Short rows are padded by repeating their plans."""

    def __init__(self, cases):
        most = max(map(len, cases))
        table = torch.tensor([(plans * most)[:most] for plans in cases])
        self.times, kernels, *load = table.permute(2, 0, 1).contiguous()
        self.load = Load(*load)
        self.kernels = torch.nn.functional.one_hot(kernels.long(), len(KERNELS)).flatten(0, 1).T
        self.losses = (self.times / self.times.amin(1, keepdim=True)).log()

    def estimates(self, log_rates):
        by_plan = (log_rates.exp().T @ self.kernels.float()).view(-1, *self.times.shape)
        return cycles(self.load, Rates(*by_plan)).log()

    def objective(self, log_rates, softness=0.015):
        """The time lost by a softened choice of plan, plus the estimate's error on fast plans.

        A large loss counts for more than several small ones.
        """
        estimates = self.estimates(log_rates)
        loss = ((-estimates / softness).softmax(1) * self.losses * (1 + 3 * self.losses)).sum(1)
        error = (-4 * self.losses).softmax(1) * (estimates - self.times.log()).square()
        return (loss + 0.3 * error.sum(1)).mean()

    def regrets(self, log_rates):
        """For each case, the logarithm of the chosen plan's time over the best plan's."""
        return self.losses.gather(1, self.estimates(log_rates).argmin(1, keepdim=True))


def tables(records):
    plain, neighbours, no_clusters, fitted, held_out = [], [], [], [], []
    for record in records:
        job, plans = record.job, timed_plans(record)
        if job.case.name == sweep_data.RANDOM:
            (held_out if job.is_held_out else fitted).append(plans)
        elif job.option:
            neighbours.append(plans)
        else:
            plain.append(plans)
            no_clusters.append(timed_plans(record, cluster_size=1))  # an older GPU's choice
    no_clusters = list(filter(None, no_clusters))
    parts = {
        "all fitted": 4 * plain + neighbours + no_clusters + fitted,  # models run the first most
        "scorecard": plain,
        "with neighbours": neighbours,
        "no clusters": no_clusters,
        "held out": held_out,
    }
    return {title: Table(cases) for title, cases in parts.items() if cases}


def fit(table, start=START, is_own=IS_OWN, steps=800, names=Rates._fields):
    def log_rates():
        return torch.where(is_own, start + is_free * change, start[0] + is_free * change[0])

    is_free = torch.tensor([name in names for name in Rates._fields])
    change = torch.zeros_like(start, requires_grad=True)
    optimiser = torch.optim.Adam([change], 0.05)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for softness in torch.logspace(-1.5, -2.3, steps):  # only a soft choice has a slope
        optimiser.zero_grad()
        (table.objective(log_rates(), softness) + 1e-4 * change.square().sum()).backward()
        optimiser.step()
        schedule.step()
    return log_rates().detach()


def ablations(log_rates):
    """Yields each constant's name, and a start without it: zero, or the shared value."""
    for (row, kernel), (column, name) in itertools.product(
        *map(enumerate, (KERNELS, Rates._fields))
    ):
        start, is_own = log_rates.clone(), IS_OWN.clone()
        if is_own[row, column]:
            is_own[row, column] = False
        elif row == 0:
            start[0, column] = 0 if name == "overlap" else -30
        else:
            continue
        yield f"{kernel}.{name}", start, is_own


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweeps", nargs="+")
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--only", nargs="+", choices=Rates._fields, help="hold the others fixed")
    which.add_argument("--ablate", action="store_true", help="also refit without each constant")
    options = parser.parse_args()

    parts = tables(itertools.chain(*map(sweep_data.load, options.sweeps)))
    log_rates = fit(parts["all fitted"], names=options.only or Rates._fields)
    for row, kernel in enumerate(KERNELS):
        values = zip(Rates._fields, log_rates[row].exp().tolist(), IS_OWN[row], strict=True)
        fields = "".join(f"{k}={float(f'{v:.3g}'):g}, " for k, v, own in values if own or not row)
        print(f"{kernel} = {'SHARED._replace' if row else 'Rates'}({fields})")
    for title, table in parts.items():
        regrets = table.regrets(log_rates)
        mean, worst = regrets.mean().exp(), regrets.max().exp()
        print(f"{title}: chosen / best plan is {mean:.3f} on average, {worst:.2f} at worst")
    held_out = parts["held out"]
    for name, start, is_own in ablations(log_rates) if options.ablate else ():
        without = fit(parts["all fitted"], start, is_own, steps=150)
        loss = held_out.objective(without) - held_out.objective(log_rates)
        print(f"without {name}: the held-out objective changes by {loss:+.3%}", flush=True)


if __name__ == "__main__":
    main()
