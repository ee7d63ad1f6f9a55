"""Compiles many kernels at once, in threads, since NVRTC releases the GIL."""

import os
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from .kernel import Device, KernelLaunch


def load_kernels(launches: Iterable[KernelLaunch], device: Device) -> None:
    """Compiles and loads each distinct variant, starting as soon as ``launches`` yields it."""
    results = {}
    with ThreadPoolExecutor(cores()) as pool:
        for launch in launches:
            key = type(launch.variant), launch.variant
            if key not in results:
                results[key] = pool.submit(device.can_run, launch)
    for result in results.values():
        result.result()


def cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
