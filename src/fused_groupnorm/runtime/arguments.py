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
    problem, partition = plan.problem, plan.partition
    team_threads = partition.column_threads * partition.row_parts
    base_steps, last_longer_thread = divmod(row_vectors(problem, partition.width) - 1, team_threads)
    chunk, rows = (
        chunk_steps(problem, partition.width),
        table_rows(problem, partition, plan.register_steps),
    )
    block_channels = min(
        problem.group_channels, partition.columns * thread_channels(problem, partition.width)
    )
    # Imported sums are means already: only the caller knows the size of all shards.
    group_size = 1 if problem.stage is Stage.APPLY else problem.group_channels * problem.spatial
    return _GEOMETRY.pack(
        problem.spatial,
        team_threads * (problem.channels if problem.channels_last else partition.width),
        *divisor(plan.team_blocks),
        *divisor(partition.row_parts),
        *divisor(plan.group_sets),
        *divisor(problem.adjacent_group_channels),
        *divisor(partition.columns if problem.channels_last else partition.column_threads),
        *divisor(problem.operand_channels),
        problem.channels,
        problem.groups,
        partition.set_groups,
        partition.set_groups * problem.group_channels,
        partition.columns,
        partition.column_threads,
        base_steps,
        last_longer_thread + 1,
        ceil_div(plan.steps, chunk),
        ceil_div(plan.kept_steps, chunk),
        plan.kept_steps,
        plan.chunks_ahead,
        plan.chunks_ahead * chunk * (plan.teams < plan.tasks),  # those are loaded early anyway
        plan.prefetch_steps,
        rows,
        block_channels // bundle_channels(problem, partition.width) * rows,
        plan.table_offset,
        plan.totals_offset,
        plan.inbox_offset,
        plan.evicts_output_first,
        plan.slot_bytes // 4,
        plan.reuses_slots,
        plan.stagger_cycles,
        plan.lag,
        plan.rotation_mask,
        problem.packed_rows,
        problem.samples,
        group_size,
        1 / group_size,
        *divmod(plan.teams, plan.group_sets),
        *divmod(plan.prefetch_tasks, plan.group_sets),
        *(field for layout in plan.row_layouts() for field in layout),
    )


def divisor(value: int) -> tuple[int, int, int]:
    """A ``Divisor``: the reciprocal rounded up to 33 bits, whose top bit is left implicit."""
    shift = (value - 1).bit_length()
    return value, ceil_div(1 << (32 + shift), value) - (1 << 32), shift
