"""Measures what a call costs the host, and prints that as CSV. Needs a GPU."""

import csv
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time

import torch
from torch import nn

from fused_groupnorm import GroupNormSiLU, group_norm_silu
from fused_groupnorm.cli.bench.measure import eager
from fused_groupnorm.cli.bench.timing import wall_microseconds

FIRST_CALL = """
import time, torch, fused_groupnorm
x = torch.randn(1, 256, 24, 24, device="cuda")
weight, bias = torch.randn(2, 256, device="cuda")
torch.cuda.synchronize()
start = time.perf_counter()
fused_groupnorm.group_norm_silu(x, 32, weight, bias)
torch.cuda.synchronize()
print((time.perf_counter() - start) * 1e6)
"""


def in_turns(repeats, *works):
    rounds = [[wall_microseconds([work] * repeats) for work in works] for _ in range(5)]
    return map(statistics.median, zip(*rounds, strict=True))


def new_sizes(shapes, groups):
    """The median time until a call of a new size returns, fused and eager."""
    weight, bias = torch.randn(2, shapes[0][1], device="cuda")
    times = {group_norm_silu: [], eager: []}
    for shape in shapes:
        x = torch.randn(shape, device="cuda")
        for function, own in times.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            function(x, groups, weight, bias)
            own.append(1e6 * (time.perf_counter() - start))
    return map(statistics.median, times.values())


def measurements():
    """Each is a title, our time and eager's."""
    x = torch.randn(1, 256, 24, 24, device="cuda")
    arguments = x, 32, *torch.randn(2, 256, device="cuda")
    calls = lambda: group_norm_silu(*arguments), lambda: eager(*arguments), x.neg
    ours, theirs, least = in_turns(300, *calls)
    yield "One call, no gradients", ours, theirs
    yield "`x.neg()`, for scale", None, least

    def training_step(make_layers):
        chain = nn.Sequential(*(layer for _ in range(20) for layer in make_layers())).cuda()
        leaves = [x.detach().requires_grad_(), *chain.parameters()]
        return lambda: torch.autograd.grad(chain(leaves[0]), leaves, x)

    fused = training_step(lambda: [GroupNormSiLU(32, 256)])
    stock = training_step(lambda: [nn.GroupNorm(32, 256), nn.SiLU()])
    yield "20 layers, forward plus backward", *in_turns(4, fused, stock)

    rng = random.Random(0)
    images = {(2, 320, rng.randint(48, 128), rng.randint(48, 128)) for _ in range(400)}
    yield "A new clip length", *new_sizes([(1, 512, 16001 + n) for n in range(200)], 512)
    yield "A new image size", *new_sizes(list(images), 32)

    with tempfile.TemporaryDirectory() as folder:
        environment = {**os.environ, "FUSED_GROUPNORM_CACHE_DIR": folder, "CUDA_CACHE_DISABLE": "1"}
        for state in ("cold", "warm"):
            printed = subprocess.check_output([sys.executable, "-c", FIRST_CALL], env=environment)
            yield f"First call, {state} cache", float(printed), None


def main():
    os.environ["FUSED_GROUPNORM_STRICT"] = "1"
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["what", "fused_us", "eager_us", "device", "torch"])
    for title, *times in measurements():
        figures = ("" if time is None else f"{time:.1f}" for time in times)
        writer.writerow([title, *figures, torch.cuda.get_device_name(), torch.__version__])


if __name__ == "__main__":
    main()
