"""What launching needs of a device. The tests' simulator implements it too."""

from collections.abc import Callable, Hashable
from typing import NamedTuple, Protocol

from ..planner.plan import Plan
from ..planner.problem import DeviceLimits
from .variant import Variant


class KernelLaunch(NamedTuple):
    variant: Variant
    blocks: int
    threads: int
    shared_bytes: int
    cluster_size: int = 1
    cooperative: bool = False
    dependent: bool = False  # may start before the previous kernel ends, and waits for it itself


# Starts a kernel, given the address of its array of parameter pointers. It may raise
# LaunchRefusedError, after which ``Device.stream_limits`` rules that launch out.
Start = Callable[[int], None]


class Device(Protocol):
    """The methods are about the current stream, which may own only a part of the GPU."""

    limits: DeviceLimits  # of the whole GPU

    def current_stream(self) -> Hashable:
        """Tells apart all that ``stream_limits`` and ``bind`` depend on."""

    def stream_limits(self) -> DeviceLimits:
        """What to plan for."""

    def can_run(self, launch: KernelLaunch) -> bool:
        """Whether the blocks that wait for each other are sure to run at the same time."""

    def bind(self, launch: KernelLaunch, plan: Plan) -> Start:
        """Readies one of the launches of ``plan``, compiling if need be. Raises KernelError."""
