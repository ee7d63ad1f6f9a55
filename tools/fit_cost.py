"""Fits the planner's rates to sweeps, and prints them with what its choices would cost.

    python tools/fit_cost.py sweep.jsonl [more.jsonl ...]

Needs SciPy. Every other random case is left out of the fit, to show how the rates generalise.
"""

import json
import sys

import numpy
from scipy.optimize import least_squares
from sweep import problem_of

from fused_groupnorm.bench.cases import Case
from fused_groupnorm.cuda import search
from fused_groupnorm.cuda.cost import Load, Rates, load_of, microseconds
from fused_groupnorm.cuda.problem import DeviceLimits


class Swept:
    """One case and pass: the timed plans that the planner could choose today."""

    def __init__(self, line):
        self.case, limits = Case(**line["case"]), DeviceLimits(*line["limits"])
        problem = problem_of(self.case, line["backward"])
        times = {}
        for row in line["plans"]:  # the first row of a plan has the planner's own hints
            key = (
                row["strategy"],
                *row["cut"],
                row["register_steps"],
                row["kept_steps"],
                row["teams"],
            )
            times.setdefault(key, row["us"])
        loads, measured = [], []
        for plan in search.plans(problem, limits):
            key = plan.strategy.name, *plan.cut, plan.register_steps, plan.kept_steps, plan.teams
            if key in times:
                loads.append(load_of(plan, limits))
                measured.append(times.pop(key))
        self.times = numpy.array(measured)
        self.load = Load(*numpy.array(loads, float).T)

    def errors(self, rates):
        """Fast plans count most, and an error common to a case's plans hardly at all."""
        weights = (self.times.min() / self.times) ** 4
        weights /= numpy.linalg.norm(weights)
        errors = numpy.log(microseconds(self.load, rates) / self.times)
        return weights * (errors - 0.7 * numpy.average(errors, weights=weights**2))

    def regret(self, rates):
        return self.times[microseconds(self.load, rates).argmin()] / self.times.min()


def fit(cases):
    start = numpy.log(Rates())

    def errors(logs):
        rates = Rates(*numpy.exp(logs))
        return numpy.concatenate([*(case.errors(rates) for case in cases), 0.02 * (logs - start)])

    return Rates(*numpy.exp(least_squares(errors, start, max_nfev=60).x))


def main():
    cases = []
    for path in sys.argv[1:]:
        with open(path) as file:
            cases += [Swept(json.loads(line)) for line in file]
    random = [case for case in cases if case.case.name == "random"]
    held_out = random[2::4] + random[3::4]  # both passes of every other case
    fitted = [case for case in cases if case not in held_out]
    rates = fit(fitted)
    for name, value in rates._asdict().items():
        print(f"{name} = {value:.3g}")
    for title, group in (("fitted", fitted), ("held out", held_out)):
        if regrets := numpy.log([case.regret(rates) for case in group]).tolist():
            mean, worst = numpy.exp([numpy.mean(regrets), max(regrets)])
            print(f"{title}: chosen / best plan is {mean:.3f} on average, {worst:.2f} at worst")


if __name__ == "__main__":
    main()
