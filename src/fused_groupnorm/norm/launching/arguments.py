"""Fills the structs of parameters.py."""

import functools
import operator
import struct
from collections.abc import Callable, Mapping
from typing import Any

from ...jit.divisor import divisor
from ...jit.library import ParameterBuffer
from ..planner.plan import (
    Plan,
    bundle_channels,
    chunk_steps,
    row_vectors,
    table_rows,
    thread_channels,
)
from ..planner.problem import Border, Problem, Stage, ceil_div
from .parameters import (
    PER_SAMPLE_TERMS,
    Geometry,
    Margins,
    Padding,
    Parameters,
    RowLayout,
    Task,
    Tensors,
)

Packer = Callable[..., None]

_PARTS_REMEMBERED = 1024  # cached inner structs, which make a new size pack twice as fast


@functools.cache
def packer(*names: str) -> Packer:
    """A function that writes ``Parameters`` from a packed geometry and these fields of ``Tensors``.

    It is called as ``pack(buffer, 0, geometry, *values)``, and zeroes the other fields.
    """
    in_order = tuple(sorted(names, key=list(Tensors.fields).index))
    offset = Parameters.c_type.tensors.offset
    pack = struct.Struct(f"={offset}s{Tensors.format_of(in_order)}").pack_into
    if names == in_order:
        return pack
    ordered = operator.itemgetter(*map(names.index, in_order))
    return lambda buffer, start, geometry, *values: pack(buffer, start, geometry, *ordered(values))


thread_buffer = ParameterBuffer(Parameters)


def pack_geometry(plan: Plan, sample_strides: Mapping[str, int]) -> bytes:
    """Returns the plan's packed ``Geometry``. A term without a stride is shared by all samples."""
    problem, partition = plan.problem, plan.partition
    width, column_threads = partition.width, partition.column_threads
    team_threads = column_threads * partition.row_parts
    base_steps, last_longer_thread = divmod(row_vectors(problem, width) - 1, team_threads)
    chunk = chunk_steps(problem, width)
    rows = table_rows(problem, partition, plan.register_steps)
    block_channels = min(
        problem.group_channels, partition.columns * thread_channels(problem, width)
    )
    # Imported sums are means already: only the caller knows the size of all shards.
    group_size = 1 if problem.stage is Stage.APPLY else problem.group_size
    rows_by_family = plan.row_layouts()
    return Geometry(
        padding=_padding(problem) if problem.is_padded else bytes(Padding.size),
        spatial=problem.spatial,
        step_stride=team_threads * (problem.channels if problem.channels_last else width),
        team_blocks=divisor(plan.team_blocks),
        row_parts=divisor(partition.row_parts),
        group_sets=divisor(plan.group_sets),
        group_channels=divisor(problem.adjacent_group_channels),
        adjacent_threads=divisor(partition.columns if problem.channels_last else column_threads),
        operand_channels=divisor(problem.operand_channels),
        channels=problem.channels,
        groups=problem.groups,
        set_groups=partition.set_groups,
        set_channels=partition.set_groups * problem.group_channels,
        columns=partition.columns,
        column_threads=column_threads,
        base_steps=base_steps,
        longer_threads=last_longer_thread + 1,
        chunks=ceil_div(plan.steps, chunk),
        ring_chunks=ceil_div(plan.kept_steps, chunk),
        ring_steps=plan.kept_steps,
        chunks_ahead=plan.chunks_ahead,
        # A team that takes several tasks loads the first chunks of its next one early anyway.
        prefetch_first=plan.chunks_ahead * chunk * (plan.teams < plan.tasks),
        prefetch_steps=plan.prefetch_steps,
        table_rows=rows,
        group_entries=block_channels // bundle_channels(problem, width) * rows,
        table_offset=plan.table_offset,
        totals_offset=plan.totals_offset,
        inbox_offset=plan.inbox_offset,
        evicts_output_first=plan.evicts_output_first,
        slot_words=plan.slot_bytes // 4,
        reuses_slots=plan.reuses_slots,
        stagger_cycles=plan.stagger_cycles,
        lag=plan.lag,
        rotation_mask=plan.rotation_mask,
        packed_rows=problem.packed_rows,
        samples=problem.samples,
        group_size=group_size,
        inverse_group_size=1 / group_size,
        round_distance=_distance(plan.teams, plan.group_sets),
        prefetch_distance=_distance(plan.prefetch_tasks, plan.group_sets),
        **{f"{family}_rows": _row_layout(rows) for family, rows in rows_by_family.items()},
        row_blocks=plan.row_blocks,
        **{f"{term}_stride": sample_strides.get(term, 0) for term in PER_SAMPLE_TERMS},
    )


@functools.lru_cache(_PARTS_REMEMBERED)
def _distance(tasks: int, group_sets: int) -> bytes:
    return Task(sample=tasks // group_sets, group_set=tasks % group_sets)


@functools.lru_cache(_PARTS_REMEMBERED)
def _row_layout(rows: Any) -> bytes:
    return RowLayout(**rows._asdict())


def _padding(problem: Problem) -> bytes:
    border, sizes, margins = problem.padding
    frame, (before, after) = sizes[1] * sizes[2], margins[0]
    # How many of the first and the last frames have an image in the border, at most.
    outer = {Border.UNSET: 0, Border.REFLECT: 1 + max(before, after)}.get(border, 1)
    inner_frames = 0 if problem.padding.changes_frames else max(sizes[0] - 2 * outer, 0)
    shift = (problem.channels & -problem.channels).bit_length() - 1
    return Padding(
        depth=sizes[0],
        height=divisor(sizes[1]),
        width=divisor(sizes[2]),
        **{
            f"{axis}_margins": Margins(before=before, after=after)
            for axis, (before, after) in zip(("depth", "height", "width"), margins, strict=True)
        },
        spatial=problem.padding.positions,
        channel_shift=shift,
        channel_inverse=pow(problem.channels >> shift, -1, 2**32),
        first_inner=outer * frame * bool(inner_frames),
        inner_positions=inner_frames * frame,
        inner_shift=before * frame,
    )
