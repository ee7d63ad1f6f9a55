"""The cases of tools/sweep.py, and the files in which it keeps their times."""

import dataclasses
import json
import lzma
import random
from typing import NamedTuple

from fused_groupnorm.cli.bench.cases import Case, scorecard
from fused_groupnorm.cli.bench.sweep import draw_sweep
from fused_groupnorm.jit.limits import DeviceLimits
from fused_groupnorm.norm.launching.problems import padding_of
from fused_groupnorm.norm.planner.problem import FLOAT, Gradient, Streams
from fused_groupnorm.norm.spec.form import Form, kernels_can_pad

OPTIONS = "add", "residual", "shift", "scale and shift", "autocast"
PADDING = "padding"  # also an option, but only of forward
RANDOM = "random"  # the name of every case outside the scorecard


def causal_padding(shape):
    """As before a causal convolution of size 3."""
    return Form((1, 1, 1, 1, 2, 0)[: 2 * (len(shape) - 2)], "replicate")


class Job(NamedTuple):
    case: Case
    option: str  # one of OPTIONS, PADDING, or empty
    backward: bool

    @property
    def is_held_out(self):
        """True for a third of the random cases, by their shape, so in all layouts and passes."""
        return self.case.name == RANDOM and random.Random(str(self.case.shape)).random() < 1 / 3

    def problem(self):
        problem, option = self.case.problem(self.backward), self.option
        scalar = problem.input
        if option in ("add", "residual"):  # in a model, a sum comes with a convolution's bias
            gradients = problem.gradients._replace(add=Gradient(self.backward))
            problem = problem._replace(add=scalar, gradients=gradients)
        if option == "residual" and self.backward:
            return problem._replace(streams=Streams(sum_gradient=scalar))
        if option == "autocast":  # a ResNet's float32 skip
            return problem._replace(result=FLOAT, affine=FLOAT, streams=Streams(full_shift=FLOAT))
        if option == PADDING:
            shape = self.case.shape
            return problem._replace(padding=padding_of(causal_padding(shape), shape))
        streams = {
            "residual": Streams(residual=scalar, rounds_sum=True),
            "shift": Streams(full_shift=scalar),
            "scale and shift": Streams(full_scale=scalar, full_shift=scalar),
        }
        return problem._replace(streams=streams.get(option, Streams()))


class Record(NamedTuple):
    job: Job
    limits: DeviceLimits
    floor: float
    times: dict[str, float]  # in microseconds, by ``plan_key``
    tuned: str | None  # the choice of ``autotune``


def jobs(count, seed):
    """The scorecard, plain and with its commonest neighbours, and cases like `bench --sweep`'s."""

    def pool(size):
        return [case for case in draw_sweep(size, seed).cases if 2**19 < case.bytes <= 2**28]

    def is_padded_too(shape):
        form = causal_padding(shape)
        return shape[1] % 32 == 0 and form.pad and kernels_can_pad(form, shape)

    def some(is_wanted, size):
        wanted = list(filter(is_wanted, many))
        return rng.sample(wanted, min(size, len(wanted)))

    rng, many = random.Random(seed), pool(10 * count)
    others = rng.sample(pool(count), count)
    # These kinds are too rare to affect the fit otherwise.
    others += some(lambda case: case.problem(False).row_packings(), count // 10)
    others += [case for case in pool(0) if _is_instance_norm(case) and len(case.shape) == 5]
    others += some(_is_instance_norm, count // 10) + some(_has_large_samples, count // 6)
    cases = [(case, option) for case in scorecard() for option in ("", "residual", "shift")]
    for number, case in enumerate(dict.fromkeys(others)):
        dtype = "bfloat16" if case.dtype == "float16" else case.dtype  # which behaves the same
        has_option = number % 4 == 0 and dtype == "bfloat16" and case.shape[1] % 32 == 0
        case = dataclasses.replace(case, name=RANDOM, dtype=dtype)
        cases.append((case, rng.choice(OPTIONS) if has_option else ""))
    padded = dict.fromkeys(case for case, _ in cases if is_padded_too(case.shape))
    return [
        *(Job(case, option, backward) for case, option in cases for backward in (False, True)),
        *(Job(case, PADDING, False) for case in padded),
    ]


def _is_instance_norm(case):
    return case.groups == case.shape[1]


def _has_large_samples(case):
    """Whether the planner must choose between reading whole rows twice and parts of rows once."""
    has_group_sets = case.layout == "channels_last" and case.groups > 1 and case.shape[1] >= 128
    return has_group_sets and case.bytes / case.shape[0] > 2**25


def plan_key(plan):
    sizes = plan.register_steps, plan.kept_steps, plan.teams, plan.replicas
    numbers = *plan.partition, *sizes, plan.problem.packed_rows
    return " ".join([plan.strategy.name, *map(str, numbers)])


def save(path, records):
    """As compressed JSON, a line for each record."""
    with lzma.open(path, "xt") as file:
        for (case, *pass_), *rest in records:
            print(json.dumps([dataclasses.astuple(case), *pass_, *rest]), file=file)


def load(path):
    with lzma.open(path, "rt") as file:
        for (name, shape, *case), option, backward, limits, *times in map(json.loads, file):
            job = Job(Case(name, tuple(shape), *case), option, backward)
            yield Record(job, DeviceLimits(*limits), *times)
