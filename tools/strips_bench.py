"""Times calls under a memory limit, beside whole ones and stock's tiles. Needs a GPU.

    python tools/strips_bench.py --csv strips.csv

Weights are random. The error is the distance from our whole call, relative to its size.
"""

import argparse
import copy
import csv
import os
import statistics
import time
from typing import NamedTuple

import torch

from fused_groupnorm import fuse
from fused_groupnorm.graph.strips import host_memory

from workloads import WORKLOADS

MIB = 2**20


class Case(NamedTuple):
    workload: str
    method: str
    shape: tuple[int, ...]
    limit_mib: int


CASES = {
    "sd-1024": Case("sd-vae", "decode", (1, 4, 128, 128), 768),
    "sd-2048": Case("sd-vae", "decode", (1, 4, 256, 256), 1024),
    "sd-2048-encode": Case("sd-vae", "encode", (1, 3, 2048, 2048), 1024),
    "sd-3240": Case("sd-vae", "decode", (1, 4, 405, 405), 2048),
    "sd-4096": Case("sd-vae", "decode", (1, 4, 512, 512), 2048),
    "wan-49": Case("wan-vae", "decode", (1, 16, 13, 60, 104), 1536),
}


class Pinned:
    """Notes the most host memory that is pinned."""

    def __init__(self):
        self.most, empty = 0, host_memory.Pool.empty

        def noting(pool, *arguments):
            tensor = empty(pool, *arguments)
            self.most = max(self.most, pool.pinned_bytes)
            return tensor

        host_memory.Pool.empty = noting


def measure(model, method, input, seconds, pinned):
    """The median time of the calls after the first, their peak of memory, and the result."""

    def call():
        result = getattr(model, method)(input)
        torch.cuda.synchronize()
        return result.sample if method == "decode" else result.latent_dist.mean

    call()
    times, pinned.most, before = [], 0, torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    while sum(times) < seconds:
        start, result = time.perf_counter(), None
        result = call()
        times.append(time.perf_counter() - start)
    peak = torch.cuda.max_memory_allocated() - before
    return statistics.median(times), peak, result.float().cpu()


@torch.no_grad()
def rows_of(name, seconds, pinned):
    case = CASES[name]
    stock, _ = WORKLOADS[case.workload].build(torch.device("cuda"))
    input, ours = torch.randn(case.shape, device="cuda").bfloat16(), copy.deepcopy(stock)
    if case.workload == "sd-vae":
        stock.tile_sample_min_size, stock.tile_latent_min_size = 512, 64
    stock.enable_tiling()
    wanted = None
    for side, limit in ("whole", None), ("strips", case.limit_mib * MIB), ("stock's tiles", None):
        fuse(ours, graph=True, memory_limit=limit)
        model = stock if side == "stock's tiles" else ours
        duration, peak, result = measure(model, case.method, input, seconds, pinned)
        wanted = result if wanted is None else wanted
        error = (result - wanted).norm() / wanted.norm()
        sizes = (round(size / MIB) for size in (limit or 0, peak, pinned.most))
        yield (
            name,
            side,
            f"{1e3 * duration:.1f}",
            *sizes,
            f"{error:.1e}",
            torch.cuda.get_device_name(),
        )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), metavar="NAME")
    parser.add_argument("--csv", default=os.devnull, help="a new file for the results")
    parser.add_argument("--seconds", type=float, default=0.5, help="of timing, for each side")
    options = parser.parse_args()
    if os.path.isfile(options.csv):
        parser.error(f"{options.csv} exists already")
    os.environ["FUSED_GROUPNORM_STRICT"], pinned = "1", Pinned()
    with open(options.csv, "w", buffering=1, newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(
            ("case", "side", "ms", "limit_mib", "peak_mib", "host_mib", "error", "device")
        )
        for name in options.cases:
            for row in rows_of(name, options.seconds, pinned):
                writer.writerow(row)
                print(*row, flush=True)


if __name__ == "__main__":
    main()
