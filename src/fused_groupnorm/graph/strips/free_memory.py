"""How much of the GPU's free memory strips are planned for, when a call would run out of it.

The allocator loses an unknown part between its blocks, so the share is found by trying.
"""

import math

import torch

LARGEST_SHARE = 0.85
LEAST_SHARE = 0.4  # a call that needs less has failed for another reason
AS_ASKED = math.inf  # stands for the call as it would run with memory to spare

_SHARES = LARGEST_SHARE, 0.72, 0.6, LEAST_SHARE
_SHARES_FOR_ONE_TRY = 0.6, LEAST_SHARE, 0.72, LARGEST_SHARE  # those over 0.6 often fail
_CLEARLY_MORE = 1.1


class Failures:
    """The shares that have run out of memory in calls of one size, each with the room it had."""

    def __init__(self) -> None:
        self._rooms: dict[float, int] = {}

    def note(self, share: float, room: int) -> None:
        self._rooms[share] = room

    def forget(self) -> None:
        self._rooms.clear()

    def rule_out(self, share: float, room: int) -> bool:
        rooms = (old for failed, old in self._rooms.items() if failed <= share)
        return any(room <= _CLEARLY_MORE * old for old in rooms)


def shares_to_try(has_one_try: bool) -> tuple[float, ...]:
    return _SHARES_FOR_ONE_TRY if has_one_try else _SHARES


def rounded(limit: float) -> int:
    """Down to four bits, so that most calls get the same strips."""
    unit = 1 << max(int(limit).bit_length() - 4, 0)
    return max(int(limit) // unit * unit, 1)


def free_bytes(device: torch.device) -> int:
    """What PyTorch could still allocate."""
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(torch.cuda.get_per_process_memory_fraction(device) * total)
    statistics = torch.cuda.memory_stats_as_nested_dict(device)
    reserved, used = (statistics[f"{k}_bytes"]["all"]["current"] for k in ("reserved", "allocated"))
    return int(min(free + reserved, allowed) - used)
