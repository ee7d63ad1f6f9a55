"""Compares the ways to fuse real architectures, as `profile` does. Needs a GPU.

    python tools/model_bench.py --csv models.csv      # stock, and each way to fuse
    python tools/model_bench.py --sides Inductor "graph and Inductor"
    python tools/model_bench.py --workloads sd-vae --kernels 20
    python tools/model_bench.py --all --sides graph --no-errors --seconds 0.3 --rounds 3

Each workload has a process of its own. A wave of them warms up at once, and is then timed one at
a time. It exits with 1 if a side was wrong or failed.
"""

import argparse
import contextlib
import csv
import functools
import gc
import itertools
import math
import multiprocessing
import os
import re
import sys
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import torch

from fused_groupnorm.jit import devices
from fused_groupnorm.profiling import gpu, kinds
from fused_groupnorm.profiling.comparison import compare
from fused_groupnorm.profiling.difference import difference, results_of
from fused_groupnorm.profiling.result import Profile
from fused_groupnorm.profiling.sides import SIDES, STOCK, Side, only_channels_last

from crews import Crew, Permits
from survey_workloads import SURVEY
from workloads import WORKLOADS

COLUMNS = (
    *("workload", "side", "ms", "spread_ms", "peak_mib", "difference", "error"),
    *("norms", "activations", "maths_ms", "ours_ms", "rest_ms", "device", "torch"),
    *("first_call_s", "short_of_memory"),
)
# Imported once, before the processes fork. Not MONAI, which imports other GPU libraries.
_PRELOADED = [
    *("torch._dynamo", "fused_groupnorm.compat.dynamo", "fused_groupnorm.graph.backend"),
    *("diffusers.models.autoencoders", "diffusers.models.unets", "diffusers.models.controlnets"),
    "networkx",  # for the partitioner
]
# What to allow for on the GPU: when memory is short, cuDNN settles for slower algorithms.
_CONTEXT_BYTES, _STEP_BYTES, _WEIGHTS_SHARE = 0.75 * 2**30, 6 * 2**30, 0.4
_NO_MEMORY = re.compile("out of memory|OutOfMemory|ALLOC(ATION)?_FAILED")
_SLOWER = 1.02


def compiled(name, backend):
    def prepare(model):
        only_channels_last(model)
        getattr(model, "decoder", model).compile(backend=backend)

    return Side(name, prepare)


OUR_SIDES = {side.name: side for side in SIDES if side.line}
OUR_BACKEND = compiled("graph and Inductor", "fused_groupnorm_inductor")
ALL_SIDES = OUR_SIDES | {
    side.name: side for side in (compiled("Inductor", "inductor"), OUR_BACKEND)
}


def workload_of(name):
    return (SURVEY | WORKLOADS)[name]


def sides_of(name, options):
    sides = [ALL_SIDES[side] for side in options.sides]
    # Where a graph breaks, Dynamo gives whole functions up, and then for every backend.
    return [side for side in sides if not (side is OUR_BACKEND and workload_of(name).breaks_graph)]


class Worker:
    """One workload's process. The parent calls the methods in order."""

    def __init__(self, name):
        self._name, self._exit, self._errors = name, contextlib.ExitStack(), {}
        self._around_step = contextlib.nullcontext

    def warm_up(self, options, permits, deadline):
        """Returns whether memory was short."""
        self._options, device = options, devices.default_device()
        gc.freeze()  # so that no collection searches the libraries' objects
        load_libraries(device)
        with holding(permits):  # the weights are made in float32
            self._model, self._step = workload_of(self._name).build(device)
        self._comparison = self._exit.enter_context(compare(self._model, self._run))
        self._sides = STOCK, *sides_of(self._name, options)
        for side in self._sides:
            if side is STOCK or time.time() < deadline:
                with sharing_the_gpu(permits):
                    waited = permits.waited
                    self._comparison.warm_up(side, twice=True)
                    row = self._comparison.rows[side]
                    if row.first_call is not None:
                        row.first_call = max(row.first_call - (permits.waited - waited), 0)
        gc.freeze()
        self._was_short = torch.cuda.is_available() and torch.cuda.memory_stats()["num_ooms"] > 0
        return self._was_short

    def take_turns(self):
        for _ in range(self._options.rounds):
            self._comparison.take_turns(self._options.seconds / self._options.rounds)
        torch.cuda.empty_cache()
        return self._report()

    def profile(self, permit):
        """Only the steps need the GPU to themselves. The profiler's slow start and end do not."""
        gpu.kernel_seconds(lambda: None)
        self._around_step = functools.partial(holding, permit)
        self._comparison.result()
        self._around_step = contextlib.nullcontext
        torch.cuda.empty_cache()
        return self._report()

    def find_errors(self):
        with contextlib.suppress(torch.OutOfMemoryError):  # the times are still worth having
            self._errors = self._distances_from_float32()
        self._exit.close()
        self._model.zero_grad()
        self._model.bfloat16()  # which leaves room for the next workload's turn
        torch.cuda.empty_cache()
        return self._report()

    def _distances_from_float32(self):
        sides = [side for side, row in self._comparison.rows.items() if not row.failure]
        results = {side: self._comparison.results(side) for side in sides}
        self._exit.close()
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            output = self._step(self._model.float(), in_float32=True)
        exact = results_of(output, self._model.parameters())
        return {side: difference(found, exact) for side, found in results.items()}

    def _run(self, model):
        with self._around_step():
            return self._step(model)

    def _report(self):
        rows = self._comparison.rows
        profile = Profile(list(rows.values()), self._comparison.is_timed)
        lines = [f"\n== {self._name}", repr(profile).split("\n\n")[0]]
        for kernel, seconds in list(profile.rows[-1].kernels.items())[: self._options.kernels]:
            short = kernel.name.replace("at::native::", "").replace("(anonymous namespace)::", "")
            kind = kinds.kind_of(kernel)
            lines.append(f"{1e3 * seconds:8.2f} ms {kind:5} {kernel.op or '-':32} {short[:160]}")
        table = [
            (*record(self._name, row, self._errors.get(side)), int(self._was_short))
            for side, row in rows.items()
            if not row.failure
        ]
        faults = [f"{side.name}: did not start in time" for side in self._sides if side not in rows]
        faults += [
            f"{row.name}: {row.failure or 'its results differ'}"
            for row in profile.rows
            if row.failure or not profile.agrees(row)
        ]
        return Result(table, "\n".join(lines), "; ".join(faults))


class Result(NamedTuple):
    table: list[tuple]
    text: str
    fault: str


def load_libraries(device):
    """Loading cuDNN and cuBLAS takes seconds, for which no permit is needed."""
    x = torch.ones(8, 8, 8, 8, dtype=torch.bfloat16, device=device)
    torch.nn.functional.conv2d(x, x), x @ x


@contextlib.contextmanager
def holding(permits):
    permits.acquire()
    try:
        yield
        gpu.synchronize()
    finally:
        torch.cuda.empty_cache()
        permits.release()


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
    first_call = "" if row.first_call is None else f"{row.first_call:.1f}"
    return workload, row.name, *figures, *split, device, str(torch.__version__), first_call


_worker = functools.cache(Worker)


def _call(name, method, *arguments):
    return getattr(_worker(name), method)(*arguments)


class Size(NamedTuple):
    effort: float  # grows with the time that tracing takes
    weight_bytes: int


def size_of(name):
    workload = workload_of(name)
    try:
        with torch.device("meta"):
            model = workload.make()
    except Exception:  # a constructor may read a tensor. Any other fault shows again later
        return Size(math.inf, 0)
    passes = 3 if workload.trains or workload.breaks_graph else 1
    count = sum(parameter.numel() for parameter in model.parameters())
    return Size(passes * len(list(model.modules())), count * (2 + 2 * workload.has_float32_weights))


def gpu_bytes():
    """Raises if this process cannot use the GPU."""
    device = devices.default_device()
    torch.ones(1, device=device).item()
    return torch.cuda.mem_get_info()[0] if device.type == "cuda" else 2**36


def size_up(names, context):
    with ProcessPoolExecutor(min(len(names) + 1, os.cpu_count()), context) as pool:
        memory = pool.submit(gpu_bytes)
        sizes = dict(zip(names, pool.map(size_of, names), strict=True))
        return context, memory.result(), sizes


def start(options):
    """Returns how to start processes, the GPU's free memory, and each workload's size."""
    has_inductor = not OUR_SIDES.keys() >= set(options.sides)
    if not has_inductor and "forkserver" in multiprocessing.get_all_start_methods():
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOADED)
        try:
            return size_up(options.workloads, context)
        except Exception:  # as when an import has started CUDA, which does not survive a fork
            traceback.print_exc()
            print("Forked processes failed, so each will do its own imports", flush=True)
    return size_up(options.workloads, multiprocessing.get_context("spawn"))


def waves_of(sizes, most, weight_bytes):
    """A wave lasts as long as its slowest trace, so the slow ones go together, and first."""
    waves = []
    for name in sorted(sizes, key=sizes.get, reverse=True):
        for wave in waves:
            weights = sum(sizes[other].weight_bytes for other in (*wave, name))
            if len(wave) < most and weights <= weight_bytes:
                wave.append(name)
                break
        else:
            waves.append([name])
    return waves


class Bench:
    def __init__(self, options):
        self._options, self._start = options, time.monotonic()
        self.tables, self.faults = {}, {}
        self._save()
        self._context, self._memory, self._sizes = start(options)

    def run(self):
        most, weights = self._options.wave, _WEIGHTS_SHARE * self._memory
        waves = waves_of(self._sizes, most, weights)
        short = [name for wave in waves for name in self._run_wave(wave)]
        # Those that were short of memory get another try, with more room.
        for wave in waves_of({name: self._sizes[name] for name in short}, most / 3, weights / 3):
            self._run_wave(wave)

    def _run_wave(self, names):
        """Returns the workloads that were short of memory."""
        options, texts = self._options, {}
        self._say("warming up", *names)
        held = sum(self._sizes[name].weight_bytes + _CONTEXT_BYTES for name in names)
        steps = (_STEP_BYTES * (1 + workload_of(name).trains) for name in names)
        needs = itertools.accumulate(sorted(steps, reverse=True))
        at_once = max(sum(held + need <= self._memory for need in needs), 1)
        with (
            tempfile.TemporaryDirectory() as folder,
            Crew(names, lambda: ProcessPoolExecutor(1, self._context)) as crew,
        ):

            def collect(doing, results):
                self._say(doing)
                for name, result in results:
                    table, texts[name], self.faults[name] = result
                    # A side that fails only now keeps the row that it has.
                    self.tables[name] = max(table, self.tables.get(name, []), key=len)
                    self._save()

            arguments = options, Permits(folder, at_once), time.time() + options.warm_up / 2
            short = []
            for name, was_short in crew.at_once(options.warm_up, _call, "warm_up", *arguments):
                self._say(name, "is warm", *["but was short of memory"] * was_short)
                short += [name] * was_short
            collect("timing", crew.in_turn(options.limit, _call, "take_turns"))
            if options.profile:
                permit = Permits(folder, 1)
                collect("profiling", crew.at_once(2 * options.limit, _call, "profile", permit))
            if options.errors:
                collect("finding errors", crew.in_turn(options.limit, _call, "find_errors"))
        print(*texts.values(), sep="\n", flush=True)
        self.faults |= crew.failures
        starved = [name for name, why in crew.failures.items() if _NO_MEMORY.search(why)]
        return short + starved

    def _say(self, *words):
        print(f"[{time.monotonic() - self._start:4.0f} s]", *words, flush=True)

    def _save(self):
        """Writes all rows again, since later measurements fill earlier rows in."""
        with open(self._options.csv, "w", newline="") as file:
            rows = (row for table in self.tables.values() for row in table)
            csv.writer(file, lineterminator="\n").writerows((COLUMNS, *rows))


def losses(table):
    """Describes each side that is slower than stock, or uses more memory."""
    rows = {row[1]: dict(zip(COLUMNS, row, strict=True)) for row in table}
    stock = rows.pop(STOCK.name, None)
    for side, row in rows.items() if stock else ():
        if float(row["ms"]) > _SLOWER * float(stock["ms"]):
            yield f"SLOWER: {row['workload']}, {side}: {row['ms']} ms against {stock['ms']}"
        if (peak := row["peak_mib"]) > stock["peak_mib"]:
            yield f"MORE MEMORY: {row['workload']}, {side}: {peak} MiB against {stock['peak_mib']}"


def main(arguments=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--workloads", nargs="+", choices=WORKLOADS | SURVEY, default=[], metavar="NAME")
    add("--survey", action="store_true", help="run those of survey_workloads.py")
    add("--all", action="store_true", help="run the usual workloads and the survey's")
    add("--sides", nargs="+", choices=ALL_SIDES, default=list(OUR_SIDES), metavar="SIDE")
    add("--csv", default=os.devnull, help="a new file for the results")
    add("--seconds", type=float, default=1.0, help="of timing, for each side")
    add("--rounds", type=int, default=4, help="in which the sides take turns")
    add("--kernels", type=int, default=0, help="list this many of the last side's kernels")
    add("--no-errors", dest="errors", action="store_false", help="skip the run in float32")
    add("--no-profile", dest="profile", action="store_false", help="skip the kernels' times")
    add("--wave", type=int, default=24, help="the most workloads on the GPU at once")
    add("--warm-up", type=float, default=1800, help="seconds a wave. No side starts after half")
    add("--limit", type=float, default=120, help="seconds for each later part of a workload")
    options = parser.parse_args(arguments)
    chosen = [*options.workloads, *(SURVEY if options.survey or options.all else ())]
    chosen += WORKLOADS if options.all or not chosen else ()
    options.workloads = list(dict.fromkeys(chosen))
    if os.path.isfile(options.csv):
        parser.error(f"{options.csv} exists already")
    os.environ["FUSED_GROUPNORM_STRICT"] = "1"
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or is_available() starts CUDA in an import
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # there are more processes than cores
    bench = Bench(options)
    bench.run()
    failed = [f"FAILED: {name}: {fault}" for name, fault in bench.faults.items() if fault]
    print(
        "", *(line for table in bench.tables.values() for line in losses(table)), *failed, sep="\n"
    )
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
