"""Fills the disk caches on every core before anything is timed. A failure here only costs time."""

import contextlib
import itertools
import multiprocessing
import os
import sys
import time
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, ThreadPoolExecutor

import torch

from ...jit import compiler, devices
from ...jit.errors import KernelError
from ...jit.kernel import Variant
from ...jit.limits import DeviceLimits
from ...jit.precompile import cores
from ...norm.launching.launcher import first_launches
from ...norm.planner.problem import Problem
from .cases import Case
from .measure import run_compiled_once
from .output import say

Job = tuple[Case, str]  # with its mode

_MOST_WORKERS = 16  # each holds a copy of PyTorch, over 1 GB of host memory
_CONTEXT_BYTES = 1e9  # of GPU memory, for a process
_PLANS_PER_PROCESS = 32  # half a second's worth, to repay its start
_SECONDS_PER_JOB = 120  # after which a worker is taken to hang


def everything(jobs: Sequence[Job], baselines: Sequence[str], device: torch.device) -> None:
    start = time.monotonic()
    say("Compiling...", sys.stderr, end=" ")
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        with contextlib.suppress(KernelError):  # reported by the case that needs the kernel
            kernels(jobs, devices.open_device(device).limits, 10 * major + minor)
    if "compile" in baselines:
        compiled_baselines(jobs, device)
    say(f"{time.monotonic() - start:.1f} s", sys.stderr)


def kernels(jobs: Sequence[Job], limits: DeviceLimits, capability: int) -> None:
    """Compiles the jobs' kernels into the disk cache, in threads, since NVRTC releases the GIL."""
    compiler.nvrtc_version()  # loads it once, not in each thread
    passes = {(case, backward) for case, mode in jobs for backward in (False, mode == "train")}
    problems = list({case.problem(backward) for case, backward in passes})
    variants = set().union(*_planned_variants(problems, limits))
    with ThreadPoolExecutor(cores()) as pool:
        list(pool.map(compiler.binary_for, variants, itertools.repeat(capability)))


def compiled_baselines(jobs: Sequence[Job], device: torch.device) -> None:
    """Fills Inductor's cache for the jobs, in processes, since it holds the GIL. All are ended."""
    count = min(cores(), len(jobs), _MOST_WORKERS)
    if device.type == "cuda" and jobs:
        needed = _CONTEXT_BYTES + 8 * max(case.bytes for case, _ in jobs)
        count = min(count, int(torch.cuda.mem_get_info(device)[0] / needed))
    if count < 2:
        return
    spawn = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
    deadline = time.monotonic() + _SECONDS_PER_JOB * (len(jobs) / count + 1)
    workers = []
    try:
        for index in range(count):
            worker = spawn.Process(target=_compile_share, args=(jobs[index::count], device))
            with contextlib.suppress(OSError):
                worker.start()
                workers.append(worker)
        for worker in workers:
            worker.join(max(deadline - time.monotonic(), 0))
    finally:
        for worker in workers:
            worker.kill()
            worker.join()


def _compile_share(jobs: Sequence[Job], device: torch.device) -> None:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # or each starts a process for every core
    if device.type == "cuda":
        torch.cuda.set_device(device)
    for case, mode in jobs:
        with contextlib.suppress(Exception):  # the timed process meets it again, and reports it
            run_compiled_once(case, mode, device)
        torch.cuda.empty_cache()


def _planned_variants(problems: list[Problem], limits: DeviceLimits) -> list[set[Variant]]:
    arguments = problems, itertools.repeat(limits)
    count = min(cores(), len(problems) // _PLANS_PER_PROCESS, _MOST_WORKERS)
    if count > 1 and sys.platform == "linux":
        # The planner touches neither PyTorch nor CUDA, so a fork is safe, and imports nothing.
        fork = multiprocessing.get_context("fork")
        with contextlib.suppress(OSError, BrokenExecutor), ProcessPoolExecutor(count, fork) as pool:
            return list(pool.map(variants_of, *arguments))
    return list(map(variants_of, *arguments))


def variants_of(problem: Problem, limits: DeviceLimits) -> set[Variant]:
    return {launch.variant for launch in first_launches(problem, limits)}
