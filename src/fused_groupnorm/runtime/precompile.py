"""Compiles the kernels of many problems at once, in threads, since NVRTC releases the GIL."""

import os
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import torch

from ..planner.problem import DeviceLimits, Problem
from ..planner.ranking import candidates
from . import devices
from .interface import KernelLaunch
from .launch import kernel_launches


def load_kernels(problems: Iterable[Problem], device: torch.device) -> None:
    gpu = devices.open_device(device)
    started, results = set(), []
    with ThreadPoolExecutor(cores()) as pool:
        for problem in problems:
            for launch in first_launches(problem, gpu.limits):
                if launch.variant not in started:
                    started.add(launch.variant)
                    results.append(pool.submit(gpu.can_run, launch))
    for result in results:
        result.result()


def first_launches(problem: Problem, limits: DeviceLimits) -> list[KernelLaunch]:
    """Those of the plan that the planner likes best."""
    return kernel_launches(next(candidates(problem, limits)))


def cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
