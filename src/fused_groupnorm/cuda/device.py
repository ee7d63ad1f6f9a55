"""What launching needs of a device. The tests' simulator implements it too."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from .geometry import Plan
from .problem import DeviceLimits
from .variant import Variant


class KernelLaunch(NamedTuple):
    variant: Variant
    blocks: int
    threads: int
    shared_bytes: int
    cluster_size: int = 1
    cooperative: bool = False
    dependent: bool = False  # may start before the previous kernel ends, and waits for it itself


# Starts a kernel on the current stream, given the address of its array of parameter pointers.
Start = Callable[[int], None]


class Device(Protocol):
    limits: DeviceLimits

    def can_run(self, launch: KernelLaunch) -> bool:
        """Whether the blocks that wait for each other are sure to run at the same time."""

    def bind(self, launch: KernelLaunch, plan: Plan) -> Start:
        """Readies one of the launches of ``plan``, compiling if need be. Raises KernelError."""
