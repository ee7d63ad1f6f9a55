"""Times the kernels that take in a neighbouring pass, and the RMS norm. Needs a GPU.

    python tools/neighbour_costs.py neighbours.csv

Each floor is a `neg` that moves as many bytes as the call does.
"""

import csv
import functools
import math
import os
import statistics
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch

from fused_groupnorm import add_group_norm, channel_rms_norm, group_norm
from fused_groupnorm.cli.bench.cases import LAYOUTS, Case, scorecard
from fused_groupnorm.cli.bench.timing import device_microseconds

from sweep_data import causal_padding

CUDA = torch.device("cuda", 0)
WAN_SHAPES = (
    (1, 96, 4, 480, 832),
    (1, 192, 4, 240, 416),
    (1, 384, 2, 120, 208),
    (1, 384, 1, 60, 104),
)


class Option(NamedTuple):
    call: Callable  # takes the groups, the weight, the bias and the full-size inputs
    inputs: int
    passes: tuple[int, ...]  # over a tensor of the input's size: in forward, and in training
    terms: tuple[str, ...] = ()  # those that vary by sample and channel


def plain(groups, weight, bias, x, **options):
    return (group_norm(x, groups, weight, bias, activation="silu", **options),)


def residual(groups, weight, bias, x, other):
    return add_group_norm(x, other, groups, weight, bias, activation="silu")


def modulated(groups, weight, bias, x, scale, shift):
    return plain(groups, weight, bias, x, scale=scale, shift=shift)


def skip(groups, weight, bias, x, shift):
    return plain(groups, weight, bias, x, shift=shift)


def padded(groups, weight, bias, x):
    form = causal_padding(x.shape)
    return plain(groups, weight, bias, x, pad=form.pad, pad_mode=form.pad_mode)


def rms(_, weight, bias, x):
    return (channel_rms_norm(x, weight, bias, 1e-12, activation="silu", clamp=True),)


OPTIONS = {
    "plain": Option(plain, 1, (2, 5)),
    "per-channel terms": Option(plain, 1, (2, 5), ("add", "scale", "shift")),
    "padding": Option(padded, 1, (2,)),
    "residual": Option(residual, 2, (4, 8)),
    "full-size shift": Option(skip, 2, (3, 8)),
    "full-size scale and shift": Option(modulated, 3, (4, 11)),
    "RMS": Option(rms, 1, (2, 5)),
}


def jobs():
    wan = [Case(f"wan-{s[3]}", s, 1, "bfloat16", layout) for s in WAN_SHAPES for layout in LAYOUTS]
    for name, option in OPTIONS.items():
        for case in wan if name == "RMS" else scorecard():
            yield from ((name, case, trains) for trains in range(len(option.passes)))


def steps(name, case, trains, copies):
    """The same call on different tensors."""
    option = OPTIONS[name]
    affine = [case.random_affine(CUDA).requires_grad_(bool(trains)) for _ in range(2)]
    per_channel = case.shape[:2] + (1,) * (len(case.shape) - 2)
    terms = {
        name: affine[0].new_empty(per_channel).normal_().requires_grad_(bool(trains))
        for name in option.terms
    }

    def step(inputs, gradients):
        outputs = option.call(case.groups, *affine, *inputs, **terms)
        if not trains:
            return outputs
        wanted = [*inputs, *affine, *terms.values()]
        found = torch.autograd.grad(outputs, wanted, gradients[: len(outputs)])
        return [output.detach() for output in outputs], found

    def tensors(count, requires_grad):
        return [case.random_input(CUDA).requires_grad_(requires_grad) for _ in range(count)]

    return [
        functools.partial(step, tensors(option.inputs, bool(trains)), tensors(2 * trains, False))
        for _ in range(copies)
    ]


def copies_of(case):
    return min(max(math.ceil(100e6 / case.bytes), 2), 100)


@functools.cache
def floor_microseconds(case, passes):
    elements = case.bytes * passes // 2 // case.torch_dtype.itemsize
    sources = [
        torch.empty(elements, dtype=case.torch_dtype, device=CUDA) for _ in range(copies_of(case))
    ]
    return device_microseconds([source.neg for source in sources])


def measure(name, case, trains):
    calls = steps(name, case, trains, copies_of(case))
    time, passes = device_microseconds(calls), OPTIONS[name].passes
    # Two launches have two launches' floor.
    floor = sum(
        floor_microseconds(case, n) for n in (passes[0], passes[-1] - passes[0])[: 1 + trains]
    )
    if name == "padding":  # by the bytes written
        floor *= calls[0]()[0].numel() / math.prod(case.shape)
    return time, floor


def main(path):
    os.environ["FUSED_GROUPNORM_STRICT"] = "1"

    def compile_kernels(job):
        with torch.autograd.set_multithreading_enabled(False):  # or one thread runs all backward
            steps(*job, 1)[0]()

    with ThreadPoolExecutor() as pool:
        list(pool.map(compile_kernels, jobs()))
    torch.cuda.empty_cache()
    torch.cuda.set_stream(torch.cuda.Stream())
    ratios = {}
    with open(path, "x", buffering=1, newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["option", "case", "layout", "mode", "us", "floor_us", "device", "torch"])
        for name, case, trains in jobs():
            time, floor = measure(name, case, trains)
            kind = case.layout, "train" if trains else "forward"
            figures = f"{time:.2f}", f"{floor:.2f}", torch.cuda.get_device_name(), torch.__version__
            writer.writerow([name, case.name, *kind, *figures])
            ratios.setdefault((name, *kind), []).append(time / floor)
    for title, found in ratios.items():
        print(*title, f"mean {statistics.geometric_mean(found):.2f}, worst {max(found):.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
