"""A device that runs the real kernel source on the CPU."""

import ctypes
import struct
import threading

from . import build, regions

_machine_lock = threading.Lock()


class SimulatorFault(Exception):
    pass


class Launch(ctypes.Structure):
    _fields_ = (
        ("kernel", ctypes.c_void_p),
        ("parameters", ctypes.c_void_p),
        *((name, ctypes.c_uint) for name in ("parameter_bytes", "blocks", "threads", "shared")),
        *((name, ctypes.c_uint) for name in ("cluster", "cooperative", "seed", "region_count")),
        ("skipped_blocks", ctypes.c_uint),
        ("regions", ctypes.c_char_p),
    )


class Simulator:
    def __init__(
        self,
        limits,
        headers=None,
        async_copies=True,
        last_blocks=None,
        capacity=None,
        capability=89,
    ):
        self.capability = capability  # 90 has the graph pass use the convolution kernel
        self.limits = limits
        self.capacity = capacity or limits  # what it can run, if a test plans for more
        self.headers = headers  # in place of their namesakes in a kernel's library
        self.prelude = f"#define SIMT_ASYNC_COPIES {async_copies:d}\n"
        self.last_blocks = last_blocks  # if given, only so many run
        self.launches = 0
        self._kernels = {}

    def current_stream(self):
        return 0

    def stream_limits(self):
        return self.limits

    def can_run(self, launch):
        limits = self.capacity
        per_sm = min(
            limits.shared_per_sm // (launch.shared_bytes + limits.shared_reserved),
            limits.threads_per_sm // launch.threads,
            limits.blocks_per_sm,
        )
        at_once = launch.blocks if launch.cooperative else launch.cluster_size
        return (
            launch.shared_bytes <= limits.shared_per_block and at_once <= per_sm * limits.sm_count
        )

    def bind(self, launch, plan):
        if launch.variant not in self._kernels:
            library = build.kernel(
                self.prelude + launch.variant.source(),
                {**launch.variant.library().headers, **(self.headers or {})},
            )
            name = launch.variant.library().entry_point
            self._kernels[launch.variant] = ctypes.c_char.in_dll(library, name)
        kernel = ctypes.addressof(self._kernels[launch.variant])

        def start(pointers):
            parameters = ctypes.c_void_p.from_address(pointers).value
            layout = launch.variant.library().parameters
            extents = regions.of_launch(layout, parameters, plan)
            with _machine_lock:
                self.launches += 1  # each launch gets another order of warps
                request = Launch(
                    *(kernel, parameters, layout.size),
                    *(launch.blocks, launch.threads, launch.shared_bytes),
                    *(launch.cluster_size, launch.cooperative, self.launches, len(extents)),
                    launch.blocks - (self.last_blocks or launch.blocks),
                    b"".join(struct.pack("3Q", *region) for region in extents),
                )
                if fault := build.machine().simt_run(ctypes.byref(request)):
                    raise SimulatorFault(f"{fault.decode()} in {launch}")

        return start
