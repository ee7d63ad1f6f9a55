"""Packs ``Parameters`` of kernels/parameters.cuh, field for field."""

import ctypes
import struct
import threading

from ..planner.plan import (
    Plan,
    bundle_channels,
    chunk_steps,
    row_vectors,
    table_rows,
    thread_channels,
)
from ..planner.problem import Stage, ceil_div

_GEOMETRY = struct.Struct("=2q" + "3I" * 6 + "26I" + "q2d" + "qI4x" * 2 + "q4I" * 3)

# The fields of ``Tensors`` after eps, each an address or a count of 8 bytes.
FIELDS = (
    *("input", "output", "weight", "bias", "statistics", "scratch"),
    *("grad_output", "grad_weight", "grad_bias"),
    *("add", "add_stride", "scale", "scale_stride", "shift", "shift_stride"),
    *("grad_add", "grad_scale", "grad_shift", "totals", "shards"),
)

# PARAMETERS[n] takes a packed geometry, eps and the first n fields, and zeroes the others.
PARAMETERS = [
    struct.Struct(f"={_GEOMETRY.size}sd{count}Q{8 * (len(FIELDS) - count)}x")
    for count in range(len(FIELDS) + 1)
]


class _ThreadBuffer(threading.local):
    """A launch releases the GIL while the driver reads this, so each thread has its own."""

    def __init__(self) -> None:
        memory = ctypes.create_string_buffer(PARAMETERS[0].size)
        self._pointers = (ctypes.c_void_p * 1)(ctypes.addressof(memory))
        self.memory_and_pointers = memory, ctypes.addressof(self._pointers)


thread_buffer = _ThreadBuffer()


def pack_geometry(plan: Plan) -> bytes:
    problem, cut = plan.problem, plan.cut
    team_lanes = cut.lanes * cut.row_parts
    base_steps, last_longer_lane = divmod(row_vectors(problem, cut.width) - 1, team_lanes)
    chunk, rows = chunk_steps(problem, cut.width), table_rows(problem, cut, plan.register_steps)
    block_channels = min(problem.group_channels, cut.columns * thread_channels(problem, cut.width))
    # Imported sums are means already: only the caller knows the size of all shards.
    group_size = 1 if problem.stage is Stage.APPLY else problem.group_channels * problem.spatial
    return _GEOMETRY.pack(
        problem.spatial,
        team_lanes * (problem.channels if problem.channels_last else cut.width),
        *divisor(plan.seats),
        *divisor(cut.row_parts),
        *divisor(plan.slabs),
        *divisor(problem.adjacent_group_channels),
        *divisor(cut.columns if problem.channels_last else cut.lanes),
        *divisor(problem.operand_channels),
        problem.channels,
        problem.groups,
        cut.slab_groups,
        cut.slab_groups * problem.group_channels,
        cut.columns,
        cut.lanes,
        base_steps,
        last_longer_lane + 1,
        ceil_div(plan.steps, chunk),
        ceil_div(plan.kept_steps, chunk),
        plan.kept_steps,
        plan.chunks_ahead,
        plan.chunks_ahead * chunk * (plan.teams < plan.domains),  # those are loaded early anyway
        plan.prefetch_steps,
        rows,
        block_channels // bundle_channels(problem, cut.width) * rows,
        plan.table_offset,
        plan.totals_offset,
        plan.inbox_offset,
        plan.stream_output,
        plan.board_bytes // 4,
        plan.reuses_boards,
        plan.stagger_cycles,
        plan.lag,
        plan.rotation_mask,
        problem.folded_rows,
        problem.samples,
        group_size,
        1 / group_size,
        *divmod(plan.teams, plan.slabs),
        *divmod(plan.prefetch_domains, plan.slabs),
        *(field for layout in plan.row_layouts() for field in layout),
    )


def divisor(value: int) -> tuple[int, int, int]:
    """A ``Divisor``: the reciprocal rounded up to 33 bits, whose top bit is left implicit."""
    shift = (value - 1).bit_length()
    return value, ceil_div(1 << (32 + shift), value) - (1 << 32), shift
