"""Times ComfyUI's models, stock and behind our nodes. Needs a GPU.

    COMFYUI=path/to/ComfyUI python tools/comfy_bench.py --csv docs/data/comfyui.csv
    COMFYUI_FLAGS=--disable-dynamic-vram COMFYUI=... python tools/comfy_bench.py --workloads sd15

Each workload has a process of its own, and an empty cache of kernels. All make their first call at
once, and are then timed one at a time, the two sides in turns. The file is written anew whenever
more is known. It exits with 1 if a workload failed.
"""

import argparse
import csv
import functools
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, wait
from importlib import import_module
from pathlib import Path

COLUMNS = (
    *("workload", "stock_ms", "node_ms", "first_call_s", "stock_kernels_ms", "node_kernels_ms"),
    *("stock_peak_mib", "node_peak_mib", "difference", "dynamic_vram", "device", "torch"),
)
MOST_DIFFERENCE = 0.05  # between two runs in half precision
# In each round both sides make one call. SD 1.5's vary by 5%, and its gain is small.
PUBLISHED = {
    "sd-vae": 7,
    "wan-vae": 5,
    "cogvideox-vae": 3,
    "ltx-vae": 7,
    "sd15": 17,
    "sd15-controlnet": 7,
}
ROUNDS = PUBLISHED | {"hunyuan-vae": 5, "sd15-batch-1": 17}
STRAGGLERS = 2  # that may still be tracing, on a core each, when the timing starts

_gpu_lock = None  # in a workload's process


def _enter(cache, gpu_lock):
    global _gpu_lock
    os.environ |= {"FUSED_GROUPNORM_CACHE_DIR": cache, "FUSED_GROUPNORM_STRICT": "1"}
    _gpu_lock = gpu_lock


@functools.cache
def _worker(name):
    return import_module("comfy_workloads").Worker(name)  # the parent is spared PyTorch's import


def _call(name, method, *arguments):
    lock = [_gpu_lock] * (method == "profile")
    return getattr(_worker(name), method)(*lock, *arguments)


class Run:
    def __init__(self, options, caches):
        self._options, self._start = options, time.monotonic()
        context = multiprocessing.get_context("spawn")
        self._lock = context.Lock()
        self._pools = {
            name: ProcessPoolExecutor(1, context, _enter, (str(Path(caches, name)), self._lock))
            for name in options.workloads
        }
        self._rows = {name: {"workload": name} for name in options.workloads}
        self.failed = set()

    def measure(self):
        warming, warm = self._submit(self._pools, "warm_up"), []
        stragglers = min(STRAGGLERS, len(warming) // 3)
        while warming or warm:
            must_wait = len(warming) > stragglers or not warm
            warm += self._collect(warming, must_wait)
            if warm and len(warming) <= stragglers:
                name = min(warm, key=list(self._rows).index)
                warm.remove(name)
                rounds = self._options.rounds or ROUNDS[name]
                self._collect(self._submit([name], "take_turns", rounds))
        # Last, since the profiler can slow later launches down.
        living = [name for name in self._rows if name not in self.failed]
        profiling = self._submit(living, "profile", self._options.kernels)
        while profiling:
            self._collect(profiling)
        self.failed |= {
            name for name in living if not float(self._rows[name]["difference"]) < MOST_DIFFERENCE
        }

    def write(self, file):
        writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
        writer.writeheader()
        writer.writerows(row for row in self._rows.values() if "node_ms" in row)

    def _submit(self, names, method, *arguments):
        calls = {}
        for name in names:
            try:
                calls[self._pools[name].submit(_call, name, method, *arguments)] = name
            except RuntimeError as error:  # its process has died
                self._fail(name, error)
        return calls

    def _collect(self, calls, must_wait=True):
        """Takes the finished calls out, and returns the workloads of those that succeeded."""
        done = wait(calls, self._options.timeout if must_wait else 0, FIRST_COMPLETED).done
        if must_wait and not done:
            for call in list(calls):
                self._fail(calls.pop(call), "no answer")
        succeeded = []
        for call in done:
            name = calls.pop(call)
            if error := call.exception():
                self._fail(name, error.__cause__ or repr(error))
                continue
            self._say(name, *(f"{column}={value}" for column, value in call.result().items()))
            self._rows[name] |= call.result()
            succeeded.append(name)
        if succeeded and self._options.csv:
            with self._options.csv.open("w") as file:
                self.write(file)
        return succeeded

    def _fail(self, name, reason):
        self.failed.add(name)
        self._say(name, "failed:", reason)

    def _say(self, name, *words):
        print(f"[{time.monotonic() - self._start:.0f} s] {name}:", *words, flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--workloads", nargs="+", choices=ROUNDS, default=list(PUBLISHED), metavar="NAME")
    add("--csv", type=Path, help="a file for the results")
    add("--rounds", type=int, help="in which each side makes one call")
    add("--kernels", type=int, default=0, help="list this many of each side's kernels")
    add("--timeout", type=float, default=300, help="the most seconds to wait for an answer")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
        run = Run(parser.parse_args(), caches)
        try:
            run.measure()
        finally:
            for process in multiprocessing.active_children():  # one may hang, and all exit slowly
                process.kill()
    run.write(sys.stdout)
    return int(bool(run.failed))


if __name__ == "__main__":
    sys.exit(main())
