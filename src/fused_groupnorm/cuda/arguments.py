"""Packs ``Parameters`` of kernels/parameters.cuh, field for field."""

import ctypes
import struct
import threading

from .geometry import Plan, row_vectors
from .problem import ceil_div
from .variant import chunk_steps

_GEOMETRY = struct.Struct("=3q" + "qI4x" * 2 + "2qd" + "3I" * 5 + "19I")

# The nine addresses and eps of ``Tensors``, then a packed geometry.
PARAMETERS = struct.Struct(f"=9Qd{_GEOMETRY.size}s")


class _ThreadBuffer(threading.local):
    """A launch releases the GIL while the driver reads this, so each thread has its own."""

    def __init__(self) -> None:
        memory = ctypes.create_string_buffer(PARAMETERS.size)
        self._pointers = (ctypes.c_void_p * 1)(ctypes.addressof(memory))
        self.memory_and_pointers = memory, ctypes.addressof(self._pointers)


thread_buffer = _ThreadBuffer()


def pack_geometry(plan: Plan) -> bytes:
    problem, cut = plan.problem, plan.cut
    team_lanes = cut.lanes * cut.row_parts
    base_steps, last_longer_lane = divmod(row_vectors(problem, cut.width) - 1, team_lanes)
    chunk = chunk_steps(problem.backward)
    return _GEOMETRY.pack(
        problem.samples,
        problem.spatial,
        team_lanes * (problem.channels if problem.channels_last else cut.width),
        *divmod(plan.teams, plan.slabs),
        *divmod(plan.prefetch_domains, plan.slabs),
        plan.partials_offset,
        plan.exchange_bytes if plan.sum_rows else -1,
        1 / (problem.group_channels * problem.spatial),
        *divisor(plan.team_size),
        *divisor(cut.row_parts),
        *divisor(plan.slabs),
        *divisor(problem.group_channels),
        *divisor(cut.columns if problem.channels_last else cut.lanes),
        problem.channels,
        problem.groups,
        cut.slab_groups,
        cut.slab_groups * problem.group_channels,
        cut.columns,
        cut.lanes,
        base_steps,
        last_longer_lane + 1,
        ceil_div(plan.steps, chunk),
        ceil_div(plan.ring_steps, chunk),
        plan.ring_steps,
        plan.prefetch_steps,
        plan.table_rows,
        plan.group_entries,
        plan.table_offset,
        plan.totals_offset,
        plan.inbox_offset,
        plan.stream_output,
        plan.sum_columns,
    )


def divisor(value: int) -> tuple[int, int, int]:
    """A ``Divisor``: the reciprocal rounded up to 33 bits, whose top bit is left implicit."""
    shift = (value - 1).bit_length()
    return value, ceil_div(1 << (32 + shift), value) - (1 << 32), shift
