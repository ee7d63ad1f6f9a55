"""Compares the ways to fuse real architectures, as `profile` does. Needs a GPU.

    python tools/model_bench.py --csv models.csv      # stock, and each way to fuse
    python tools/model_bench.py --inductor            # stock, and Inductor without us and with
    python tools/model_bench.py --workloads sd-vae --kernels 20

Each workload has a process of its own. All warm up at once, and are then timed one at a time.
It exits with 1 if a side was wrong or failed.
"""

import argparse
import contextlib
import csv
import functools
import multiprocessing
import os
import signal
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor

import torch

from fused_groupnorm.jit import devices
from fused_groupnorm.profiling import gpu
from fused_groupnorm.profiling.comparison import compare
from fused_groupnorm.profiling.difference import difference, results_of
from fused_groupnorm.profiling.sides import SIDES, STOCK, Side, only_channels_last

import workloads

WORKLOADS = workloads.WORKLOADS
COLUMNS = (
    *("workload", "side", "ms", "spread_ms", "peak_mib", "difference", "error"),
    *("norms", "activations", "maths_ms", "ours_ms", "rest_ms", "device", "torch"),
)
_WARMING_UP_AT_ONCE = 5  # when memory is short, cuDNN settles for slower algorithms


def compiled(name, backend):
    def prepare(model):
        only_channels_last(model)
        getattr(model, "decoder", model).compile(backend=backend)

    return Side(name, prepare)


OUR_SIDES = {side.name: side for side in SIDES if side.line}
INDUCTOR_SIDES = [
    compiled("Inductor", "inductor"),
    compiled("graph and Inductor", "fused_groupnorm_inductor"),
]


def sides_of(name, options):
    if not options.inductor:
        return [OUR_SIDES[side] for side in options.sides]
    # Where a graph breaks, Dynamo gives whole functions up, and then for every backend.
    return INDUCTOR_SIDES[: 1 if WORKLOADS[name].breaks_graph else 2]


class Worker:
    """One workload's process. The parent calls the methods in order."""

    def __init__(self, name):
        self._name, self._exit = name, contextlib.ExitStack()

    def warm_up(self, options, permits):
        name, self._options = self._name, options
        self._model, self._step = WORKLOADS[name].build(devices.default_device())
        self._comparison = self._exit.enter_context(compare(self._model, self._step))
        for side in (STOCK, *sides_of(name, options)):
            if side is STOCK or time.time() < options.deadline:
                with sharing_the_gpu(permits):
                    self._comparison.warm_up(side)
        if torch.cuda.is_available() and torch.cuda.memory_stats()["num_ooms"]:
            print(f"{name}: memory was short while it warmed up", flush=True)

    def take_turns(self):
        for _ in range(self._options.rounds):
            self._comparison.take_turns(self._options.seconds / self._options.rounds)
        torch.cuda.empty_cache()

    def start_profiler(self):
        """Which takes a while the first time, and can slow later launches down."""
        gpu.kernel_seconds(lambda: torch.ones(1, device=devices.default_device()))

    def finish(self):
        """Returns the rows of the table, and whether all sides worked."""
        profile = self._comparison.result()
        sides = [side for side, row in self._comparison.rows.items() if not row.failure]
        errors = {}
        with contextlib.suppress(torch.OutOfMemoryError):  # the times are still worth having
            errors = self._errors(sides)
        self._exit.close()
        torch.cuda.empty_cache()
        print(f"\n== {self._name}", *repr(profile).split("\n\n")[:1], sep="\n", flush=True)
        for row in profile.rows[-1:] if self._options.kernels else ():
            for kernel, seconds in list(row.kernels.items())[: self._options.kernels]:
                short = kernel.replace("at::native::", "").replace("(anonymous namespace)::", "")
                print(f"{1e3 * seconds:8.2f} ms {gpu.kind_of(kernel):5} {short[:200]}", flush=True)
        rows = self._comparison.rows
        table = [record(self._name, rows[side], errors.get(side)) for side in sides]
        return table, all(not row.failure and profile.agrees(row) for row in profile.rows)

    def _errors(self, sides):
        """Each side's distance from the stock model in float32."""
        results = {side: self._comparison.results(side) for side in sides}
        self._exit.close()
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            output = self._step(self._model.float(), in_float32=True)
        exact = results_of(output, self._model.parameters())
        return {side: difference(found, exact) for side, found in results.items()}


@contextlib.contextmanager
def sharing_the_gpu(permits):
    """Holds a permit, except while Dynamo compiles."""

    def acquire(event=None):
        if event is None or event.callback_trigger.name == "DYNAMO":
            permits.acquire()

    def release(event=None):
        if event is None or event.callback_trigger.name == "DYNAMO":
            torch.cuda.empty_cache()
            permits.release()

    torch._dynamo.on_compile_start(release)
    torch._dynamo.on_compile_end(acquire)
    acquire()
    try:
        # Otherwise backward compiles in the middle of a step, whose activations fill the GPU.
        with torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
            yield
    finally:
        release()
        torch._dynamo.callback_handler.remove_start_callback(release)
        torch._dynamo.callback_handler.remove_end_callback(acquire)


def record(workload, row, error):
    times = (row.seconds, row.spread, *(row.split or (None,) * 3))
    ms, spread, *split = ("" if seconds is None else f"{1e3 * seconds:.2f}" for seconds in times)
    errors = ("" if value is None else f"{value:.2e}" for value in (row.difference, error))
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    figures = ms, spread, round(row.peak_bytes / 2**20), *errors, row.norms, row.activations
    return workload, row.name, *figures, *split, device, torch.__version__


_worker = functools.cache(Worker)


def _call(name, method, *arguments):
    return getattr(_worker(name), method)(*arguments)


def run(options, save):
    """Returns the names of the workloads that failed."""
    context, failed = multiprocessing.get_context("spawn"), []
    pools = {name: ProcessPoolExecutor(1, context) for name in options.workloads}

    processes = {name: pool.submit(os.getpid) for name, pool in pools.items()}

    def each(method, *arguments, at_once=False, end=None):
        calls = ((n, pools[n].submit(_call, n, method, *arguments)) for n in list(pools))
        for name, call in list(calls) if at_once else calls:
            try:
                yield name, call.result(end and max(end - time.time(), 0))
            except Exception:  # the other workloads are still worth having
                traceback.print_exc()
                failed.append(name)
                if not call.done():
                    os.kill(processes[name].result(), signal.SIGTERM)
                pools.pop(name).shutdown()

    with context.Manager() as manager:
        permits = manager.Semaphore(_WARMING_UP_AT_ONCE)
        list(each("warm_up", options, permits, at_once=True, end=time.time() + options.warm_up))
    list(each("take_turns"))
    list(each("start_profiler", at_once=True))
    for name, (table, has_worked) in each("finish"):
        save(table)
        failed += [] if has_worked else [name]
        pools[name].shutdown(wait=False)
    return failed


def main(arguments=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), metavar="NAME")
    add("--sides", nargs="+", choices=OUR_SIDES, default=list(OUR_SIDES), metavar="SIDE")
    add("--inductor", action="store_true", help="compare Inductor instead")
    add("--csv", default=os.devnull, help="a new file for the results")
    add("--seconds", type=float, default=1.0, help="of timing, for each side")
    add("--rounds", type=int, default=4, help="in which the sides take turns")
    add("--kernels", type=int, default=0, help="list this many of the last side's kernels")
    add("--warm-up", type=float, default=1800, help="seconds. No side starts in the second half")
    options = parser.parse_args(arguments)
    options.deadline = time.time() + options.warm_up / 2
    if os.path.isfile(options.csv):
        parser.error(f"{options.csv} exists already")
    os.environ["FUSED_GROUPNORM_STRICT"] = "1"
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")
    with open(options.csv, "w", buffering=1, newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(COLUMNS)
        failed = run(options, writer.writerows)
    if failed:
        print("FAILED:", *failed)
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
