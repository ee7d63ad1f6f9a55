"""Stores the plans that ``autotune`` chose, in the kernel cache's folder.

Each is a file of its own, so concurrent processes lose none. It holds a place in the planner's
ranking, so even a stale one names a valid plan.
"""

import functools
import hashlib
import warnings

import torch

from ...jit import cache
from ...jit.limits import DeviceLimits
from ...version import VERSION
from ..planner.problem import Problem

_PREFIX = "tuned-"


def rank_of(device: torch.device, problem: Problem, limits: DeviceLimits) -> int | None:
    """Returns the tuned plan's place in the planner's ranking, or None if there is none."""
    ranks = _ranks()
    return ranks.get(_key(device, problem, limits)) if ranks else None


def save(device: torch.device, problem: Problem, limits: DeviceLimits, rank: int) -> None:
    key = _key(device, problem, limits)
    _ranks()[key] = rank
    cache.write(key, rank.to_bytes(4, "little"))
    if cache.read(key) is None:
        warnings.warn(
            "fused_groupnorm cannot save what it has tuned, so only this process gains. "
            "`python -m fused_groupnorm doctor` shows the cache folder",
            RuntimeWarning,
            stacklevel=1,
        )


@functools.cache
def _ranks() -> dict[str, int]:
    """Reads all saved ranks, once, so that tuning elsewhere cannot change results mid-run."""
    ranks, folder = {}, cache.directory()
    for path in folder.glob(f"{_PREFIX}*") if folder else ():
        if (entry := cache.read(path.name)) is not None:
            ranks[path.name] = int.from_bytes(entry, "little")
        else:
            warnings.warn(
                f"fused_groupnorm ignores {path}, which is damaged or not private. "
                "Delete it, or run autotune() again",
                RuntimeWarning,
                stacklevel=1,
            )
    return ranks


def _key(device: torch.device, problem: Problem, limits: DeviceLimits) -> str:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return _PREFIX + hashlib.sha256(repr((VERSION, name, limits, problem)).encode()).hexdigest()
