"""A device that runs the real kernel source on the CPU."""

import ctypes
import math
import struct
import threading

from fused_groupnorm.jit.kernel import ENTRY_POINT
from fused_groupnorm.norm.launching.parameters import STREAMS, Parameters
from fused_groupnorm.norm.planner.constants import STATISTICS_NUMBERS
from fused_groupnorm.norm.planner.plan import partial_bytes
from fused_groupnorm.norm.planner.problem import Gradient, Norm, Stage
from fused_groupnorm.norm.spec.operands import FAMILIES

from . import build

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
    def __init__(self, limits, headers=None, async_copies=True, last_blocks=None, capacity=None):
        self.limits = limits
        self.capacity = capacity or limits  # what it can run, if a test plans for more
        self.headers = headers  # in place of those of a kernel's library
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
                self.headers or launch.variant.library().headers,
            )
            self._kernels[launch.variant] = ctypes.c_char.in_dll(library, ENTRY_POINT)
        kernel = ctypes.addressof(self._kernels[launch.variant])

        def start(pointers):
            parameters = ctypes.c_void_p.from_address(pointers).value
            regions = _regions(parameters, plan)
            with _machine_lock:
                self.launches += 1  # each launch gets another order of warps
                request = Launch(
                    *(kernel, parameters, Parameters.size),
                    *(launch.blocks, launch.threads, launch.shared_bytes),
                    *(launch.cluster_size, launch.cooperative, self.launches, len(regions)),
                    launch.blocks - (self.last_blocks or launch.blocks),
                    b"".join(struct.pack("3Q", *region) for region in regions),
                )
                if fault := build.machine().simt_run(ctypes.byref(request)):
                    raise SimulatorFault(f"{fault.decode()} in {launch}")

        return start


def _regions(parameters, plan):
    """Start, end and writability of each tensor, as its problem defines them."""
    p, parameters = plan.problem, Parameters.c_type.from_address(parameters)
    groups, streams = p.samples * p.groups, p.streams
    shards = parameters.tensors.shards if p.stage is Stage.APPLY else 1
    statistics = groups * (STATISTICS_NUMBERS if p.norm is Norm.GROUP else p.spatial)
    sizes = zip(p.padding.sizes, p.padding.margins, strict=True)
    positions = math.prod(size + sum(margins) for size, margins in sizes)
    outputs = p.samples * p.channels * positions if p.is_padded else p.elements
    read = {"input": p.input, "grad_output": p.result, "grad_sum": streams.sum_gradient}
    written = {"grad_input": p.input, "sum": p.input, "grad_residual": streams.residual_gradient}
    read |= {name: getattr(streams, name) for name in STREAMS}
    written |= {"grad_full_scale": streams.full_scale, "grad_full_shift": streams.full_shift}
    extents = {
        **{name: (p.elements * scalar.size, False) for name, scalar in read.items()},
        **{name: (p.elements * scalar.size, True) for name, scalar in written.items()},
        "output": (outputs * p.result.size, True),
        "statistics": (statistics * p.real.size, not p.backward),
        "scratch": (plan.scratch_bytes, True),
        "totals": (shards * groups * partial_bytes(p), p.stage is Stage.REDUCE),
    }
    for family, names in FAMILIES.items():
        size = getattr(p, family).size
        rows = {Gradient.NONE: 0, Gradient.SHARED: 1}.get(getattr(p.gradients, family), p.samples)
        for name in names:
            last_row = (p.samples - 1) * getattr(parameters.geometry, f"{name}_stride", 0)
            extents[name] = (last_row + p.operand_channels) * size, False
            extents[f"grad_{name}"] = rows * p.channels * size, True
    return [
        (start, start + size, writable)
        for name, (size, writable) in extents.items()
        if (start := getattr(parameters.tensors, name))
    ]
