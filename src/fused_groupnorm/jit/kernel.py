"""What an op gives the JIT to run a kernel, and what the JIT needs of a device."""

from collections.abc import Callable, Hashable
from typing import NamedTuple, Protocol

from .library import Library
from .limits import DeviceLimits


class Variant(Hashable, Protocol):
    """All that is fixed when a kernel is compiled. Equal variants of a class share their code."""

    def library(self) -> Library: ...

    def source(self) -> str:
        """C++ that includes the library's headers, and defines its ``entry_point``."""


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
    """A GPU, or the tests' simulator.

    The methods are about the current stream, which may own only a part of the GPU.
    """

    capability: int  # 90 for sm_90
    limits: DeviceLimits  # of the whole GPU

    def current_stream(self) -> Hashable:
        """Returns a key for the current stream, to cache ``stream_limits`` and ``bind`` by."""

    def stream_limits(self) -> DeviceLimits:
        """Returns the limits of the part of the GPU that the current stream may use."""

    def can_run(self, launch: KernelLaunch) -> bool:
        """Whether the launch fits, with all blocks that wait for each other resident at once."""

    def bind(self, launch: KernelLaunch, purpose: object) -> Start:
        """Returns the kernel's start function, or raises KernelError. Errors cite ``purpose``."""
