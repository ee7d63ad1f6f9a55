"""Checks and times many plans per case on the GPU: the data behind the planner's estimate.

    python tools/sweep.py sweep.jsonl.xz [--random 200] [--plans 72] [--hints] [--autotune]

Prints the planner's choice beside the best plan found. A wrong plan is given an infinite time.
"""

import argparse
import dataclasses
import itertools
import math
import multiprocessing
import random
from concurrent.futures import ThreadPoolExecutor

import torch

from fused_groupnorm import autotune, group_norm_silu
from fused_groupnorm.jit import compiler, devices
from fused_groupnorm.norm.launching import tuned_plans
from fused_groupnorm.norm.launching.arguments import packer
from fused_groupnorm.norm.launching.launcher import Launcher, is_runnable, kernel_launches
from fused_groupnorm.norm.launching.streams import SCALARS
from fused_groupnorm.norm.planner.plan import Strategy, chunk_steps, wave_teams
from fused_groupnorm.norm.planner.problem import ABSENT, round_up
from fused_groupnorm.norm.planner.ranking import candidates

import sweep_data

CUDA = torch.device("cuda", 0)
DTYPES = {scalar: dtype for dtype, scalar in SCALARS.items()}


def large_tensors(problem):
    """The types of those that are read, and of those that are written, by their field."""
    streams = problem.streams
    terms = {"full_scale": streams.full_scale, "full_shift": streams.full_shift}
    read = {"input": problem.input, "residual": streams.residual, **terms}
    written = {"output": problem.result, "sum": problem.input if streams.rounds_sum else ABSENT}
    if problem.backward:
        read |= {"grad_output": problem.result, "grad_sum": streams.sum_gradient}
        written = {"grad_input": problem.input, **{f"grad_{n}": terms[n] for n in terms}}
    return [{n: DTYPES[s] for n, s in types.items() if s != ABSENT} for types in (read, written)]


class Bench:
    """Runs any plan of one problem, on enough copies of its tensors to overflow L2."""

    def __init__(self, problem):
        self.problem, self.expected = problem, None
        self.copies = min(max(math.ceil(200e6 / (problem.elements * problem.read_size)), 2), 24)
        read, written = large_tensors(problem)
        shape = self.copies, round_up(problem.elements, 256)
        self.large = {n: torch.randn(shape, dtype=d, device=CUDA) for n, d in read.items()}
        positions = problem.padding.positions if problem.is_padded else problem.spatial
        self.outputs = problem.samples * problem.channels * positions
        shape = self.copies, round_up(self.outputs, 256)
        self.large |= {n: torch.empty(shape, dtype=d, device=CUDA) for n, d in written.items()}
        self.result = self.large[next(iter(written))][0, : self.outputs]

        types = {"weight": problem.affine, "bias": problem.affine, "add": problem.add}
        types |= {f"grad_{name}": types[name] for name in types if problem.backward}
        self.small = {
            name: torch.randn(problem.channels, dtype=DTYPES[scalar], device=CUDA)
            for name, scalar in types.items()
            if scalar != ABSENT
        }
        if problem.backward:  # those of a standard normal input
            groups = problem.samples * problem.groups
            self.small["statistics"] = torch.tensor([0.0, 0, 1], device=CUDA).repeat(groups)
        self.flush = torch.zeros(2**24, device=CUDA)

    def time_plan(self, plan, device):
        launcher = Launcher(plan, device, {})
        scratch = torch.full((launcher.scratch_bytes,), 255, dtype=torch.uint8, device=CUDA)
        pack = packer("eps", "scratch", *self.small, *self.large)
        shared = 1e-5, scratch.data_ptr(), *(t.data_ptr() for t in self.small.values())
        rows = [(t.data_ptr(), t.stride(0) * t.itemsize) for t in self.large.values()]

        def call(copy):
            launcher.run(pack, [*shared, *(start + copy * pitch for start, pitch in rows)])

        self.result.fill_(math.nan)
        call(0)
        first = self.result.clone()
        self.expected = first if self.expected is None else self.expected
        microseconds = self.time(call)
        # The tests judge accuracy, so here the plans need only agree. A race shows as a difference
        # in the bits between the first run and the last.
        distance = torch.dist(first, self.expected, math.inf)
        if not (distance <= 0.51 and torch.equal(first, self.result)):
            print(f"WRONG: a result is {distance} off, or does not repeat: {plan}")
            return math.inf
        return microseconds

    def time_floor(self):
        """The time of a `neg` that moves as many bytes as the pass must."""
        problem = self.problem
        moved = problem.elements * problem.read_size + self.outputs * problem.write_size
        self.large.clear()
        source, target = torch.randn(2, self.copies, round_up(moved // 8, 128), device=CUDA)
        return self.time(lambda copy: torch.neg(source[copy], out=target[copy]))

    def time(self, call):
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        for copy in range(self.copies):
            call(copy)
        graph.capture_end()
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(2)]
        for start, end in events:
            self.flush.neg_()
            start.record()
            graph.replay()
            end.record()
        torch.cuda.synchronize()
        return round(min(start.elapsed_time(end) for start, end in events) * 1e3 / self.copies, 2)


def plans_to_try(job, limits, most):
    """The leading plans, and then the top and a random few of each kernel and strategy."""
    problem, rng, leading = job.problem(), random.Random(0), most // 3
    ranked = list(candidates(problem, limits))
    ways = {}
    for plan in ranked[leading:]:
        if plan.blocks * 2**21 > problem.elements:  # others take far too long
            ways.setdefault((plan.kernel, plan.strategy, plan.replicas), []).append(plan)
    chosen, share = ranked[:leading], leading // max(len(ways), 1)
    for plans in ways.values():
        rest = plans[share : 8 * share]
        chosen += plans[:share] + rng.sample(rest, min(share, len(rest)))
    return chosen


def hint_variations(plan, limits):
    """Changes of one hint each, to check the choices of ``with_hints``."""
    if plan.strategy is Strategy.LAGGED:
        for share in (0.7, 0.85, 1.15, 1.3):
            yield {"lag": plan.team_blocks + int(share * (plan.lag - plan.team_blocks))}
        return
    if not plan.register_steps:
        yield {"evicts_output_first": not plan.evicts_output_first}
        for ahead in (1, 2, 4):
            if ahead * chunk_steps(plan.problem, plan.partition.width) < plan.kept_steps:
                yield {"chunks_ahead": ahead}
    if plan.stagger_cycles:
        yield {"stagger_cycles": 0}
    distance = plan.teams if plan.strategy is Strategy.GRID else wave_teams(plan, limits)
    if distance < plan.tasks:
        for steps in sorted({0, plan.kept_steps // 3, plan.kept_steps}):
            yield {"prefetch_steps": steps, "prefetch_tasks": distance}


def autotuned_plan(job, limits):
    """The one that `autotune` chooses for a real call."""
    case, problem = job.case, job.problem()
    tensors = case.random_input(CUDA), case.random_affine(CUDA), case.random_affine(CUDA)
    input, *affine = (tensor.requires_grad_(job.backward) for tensor in tensors)
    with autotune():
        output = group_norm_silu(input, case.groups, *affine)
        if job.backward:
            output.backward(case.random_input(CUDA))
    return list(candidates(problem, limits))[tuned_plans.rank_of(CUDA, problem, limits)]


def measure(job, plans, device, options):
    bench = Bench(job.problem())
    plans = {sweep_data.plan_key(plan): plan for plan in plans if is_runnable(plan, device)}
    times = {key: bench.time_plan(plan, device) for key, plan in plans.items()}
    chosen, best = next(iter(times)), min(times, key=times.get)
    hints = [
        f"\n    {change}: {bench.time_plan(other, device) / times[best]:.3f}"
        for change in (hint_variations(plans[best], device.limits) if options.hints else ())
        if (other := dataclasses.replace(plans[best], **change)) != plans[best]
    ]
    floor, case = bench.time_floor(), job.case
    print(
        f"{case.name} {case.layout} {job.option} {'backward' if job.backward else 'forward'}:",
        f"floor {floor:.1f} us, chosen {times[chosen] / floor:.2f},",
        f"best {times[best] / floor:.2f} {best}{''.join(hints)}",
        flush=True,
    )
    tunes = options.autotune and not job.option and case.name == sweep_data.RANDOM
    tuned = sweep_data.plan_key(autotuned_plan(job, device.limits)) if tunes else None
    return sweep_data.Record(job, device.limits, floor, times, tuned)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", help="a new file")
    parser.add_argument("--random", type=int, default=200, help="cases beside the scorecard")
    parser.add_argument("--seed", type=int, default=1, help="not 0, which bench judges by")
    parser.add_argument("--plans", type=int, default=72, help="per case and pass")
    parser.add_argument("--hints", action="store_true", help="also vary each best plan's hints")
    parser.add_argument("--autotune", action="store_true", help="also record its choices")
    parser.add_argument("--option", help="only the cases with this option, such as padding")
    options = parser.parse_args()

    jobs = sweep_data.jobs(options.random, options.seed)
    jobs = [job for job in jobs if options.option in (None, job.option)]
    with multiprocessing.get_context("fork").Pool() as pool:  # before CUDA starts
        device = devices.open_device(CUDA)
        plans = pool.starmap(plans_to_try, [(job, device.limits, options.plans) for job in jobs])
    variants = {k.variant for plan in itertools.chain(*plans) for k in kernel_launches(plan)}
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda variant: compiler.binary_for(variant, device.capability), variants))
    torch.cuda.set_stream(torch.cuda.Stream())
    work = zip(jobs, plans, strict=True)
    sweep_data.save(options.output, (measure(*each, device, options) for each in work))


if __name__ == "__main__":
    main()
