"""A plan: how a problem is partition into blocks and threads, and the sizes that follow from the partition.

A *group_set* is some whole groups, and a *task* is one group_set of one sample. A *team* of blocks handles
a task. Within a block, a *column* is a channel (contiguous) or a vector of channels (channels-
last), and its *column_threads* are the threads that share it. A team partitions the spatial dimension into *row
parts*, and a group too wide for one block into *column parts*. Each thread takes some *steps* of
one vector. It holds them in registers, or takes them a *chunk* at a time through its *ring* in
shared memory. In a stream, a block's place in the order of fragments is its *ticket*. *Replicas* are
two blocks that each hold the same task whole, and share the writing of it.
"""

import enum
import math
from dataclasses import dataclass
from typing import NamedTuple

from .constants import (
    MOMENTS_NUMBERS,
    MOST_ATTEMPTS,
    REUSED_SLOT_SETS,
    ROW_BATCH,
    SMALL_KERNEL_THREADS,
    SUMS_NUMBERS,
    TICKET_COUNTER_BYTES,
    VECTOR_BYTES,
    WARP_SIZE,
)
from .problem import DeviceLimits, Gradient, Problem, Stage, ceil_div, round_up

CLEARED_BYTES = SMALL_KERNEL_THREADS * VECTOR_BYTES  # by one block of clear_scratch
# What an SM reads while a task's totals are merged and posted, and during a whole lag. Small
# tasks wait for totals more often, so they need the second. 25% less or more is about 4% slower.
_SLACK_BYTES, _LAG_BYTES = 36 * 1024, 100 * 1024


class Strategy(enum.Enum):
    """How a team merges its results."""

    BLOCK = enum.auto()
    CLUSTER = enum.auto()
    GRID = enum.auto()
    LAGGED = enum.auto()
    SPLIT = enum.auto()


class Kernel(enum.Enum):
    """By the name of its function, and of its header."""

    REGISTERS = "register_kernel"
    LAGGED = "lagged_kernel"
    RING = "ring_kernel"


class Partition(NamedTuple):
    width: int  # elements per vector
    set_groups: int
    columns: int
    column_threads: int  # contiguous: a power of two or a multiple of the warp
    row_parts: int


class RowLayout(NamedTuple):
    """See kernels/parameters.cuh."""

    offset: int
    per_sample: bool
    columns: int
    first_block: int
    blocks: int


@dataclass(slots=True)
class Plan:
    problem: Problem
    strategy: Strategy
    partition: Partition
    threads: int
    team_size: int
    group_sets: int
    teams: int  # launched; fewer than the tasks when each takes several in turn
    steps: int
    register_steps: int  # that a thread has registers for; 0 for the ring kernel
    kept_steps: int  # on chip between the sweeps
    table_offset: int
    totals_offset: int
    inbox_offset: int
    shared_bytes: int
    sm_threads: int
    blocks_per_sm: int
    replicas: int = 1  # or 2
    chunks_ahead: int = 0  # that the first sweep loads; fewer than the ring holds
    prefetch_steps: int = 0
    prefetch_tasks: int = 0
    stagger_cycles: int = 0
    evicts_output_first: bool = False
    lag: int = 0  # in tickets, between a fragment's two sweeps; at least the team_blocks of a team
    rotation_mask: int = 0

    @property
    def kernel(self) -> Kernel:
        if self.strategy is Strategy.LAGGED:
            return Kernel.LAGGED
        return Kernel.REGISTERS if self.register_steps else Kernel.RING

    @property
    def team_blocks(self) -> int:
        """Of a team. In a stream, one more block merges the others' results."""
        return self.team_size + (self.strategy is Strategy.LAGGED)

    @property
    def blocks(self) -> int:
        return self.teams * self.team_blocks * self.replicas + self.lag

    @property
    def block_bytes(self) -> float:
        """What a block reads of a task, on average."""
        return self.problem.elements * self.problem.read_size / (self.tasks * self.team_size)

    @property
    def tasks(self) -> int:
        return self.problem.samples * self.group_sets

    @property
    def rounds(self) -> int:
        return ceil_div(self.tasks, self.teams)

    @property
    def reuses_slots(self) -> bool:
        """That costs each round two fences, so only where a slots per round would be too large."""
        partials = self.tasks * self.team_size * self.partition.set_groups
        is_too_large = partials * partial_bytes(self.problem) > self.problem.spare_bytes
        return self.rounds > REUSED_SLOT_SETS and is_too_large

    @property
    def slot_bytes(self) -> int:
        """A block's share of the global_partials, first in scratch memory but for a stream's counter."""
        problem, set_groups = self.problem, self.partition.set_groups
        if self.strategy in (Strategy.BLOCK, Strategy.CLUSTER) or problem.stage is Stage.APPLY:
            return 0
        if self.strategy is Strategy.LAGGED:
            return set_groups * partial_bytes(problem)
        if self.register_steps:
            return MOST_ATTEMPTS * sums_bytes(problem, set_groups)
        slot_sets = REUSED_SLOT_SETS if self.reuses_slots else self.rounds
        return slot_sets * set_groups * partial_bytes(problem)

    @property
    def exchange_bytes(self) -> int:
        global_partials = self.teams * self.team_blocks * self.slot_bytes
        if self.strategy is Strategy.LAGGED:
            return round_up(TICKET_COUNTER_BYTES + global_partials, CLEARED_BYTES)
        return round_up(global_partials, 16)

    def rows_of(self, gradient: Gradient) -> int:
        """Rows of channel sums that make one such gradient. More than one need a second kernel."""
        samples = {Gradient.NONE: 0, Gradient.PER_SAMPLE: 1}.get(gradient, self.problem.samples)
        return samples * self.partition.row_parts

    def row_layouts(self) -> dict[str, RowLayout]:
        """For each of the problem's pairs of gradients. Their rows follow the global_partials."""
        problem, layouts = self.problem, {}
        offset, first_block = self.exchange_bytes, 0
        for family, gradient in problem.gradients._asdict().items():
            rows, per_sample = self.rows_of(gradient), gradient is Gradient.PER_SAMPLE
            if rows <= 1:
                layouts[family] = RowLayout(-1, per_sample, 1, first_block, 0)
                continue
            # As many channels per block as leave each thread one batch of loads.
            columns = max(SMALL_KERNEL_THREADS >> (ceil_div(rows, ROW_BATCH) - 1).bit_length(), 1)
            blocks = ceil_div(problem.channels, columns) * (problem.samples if per_sample else 1)
            layouts[family] = RowLayout(offset, per_sample, columns, first_block, blocks)
            offset += self._pair_bytes
            first_block += blocks
        return layouts

    @property
    def row_blocks(self) -> int:
        """The blocks of the kernel that adds up the rows. With none, it is not launched."""
        return sum(layout.blocks for layout in self.row_layouts().values())

    @property
    def scratch_bytes(self) -> int:
        pairs = sum(self.rows_of(gradient) > 1 for gradient in self.problem.gradients)
        return self.exchange_bytes + pairs * self._pair_bytes

    @property
    def _pair_bytes(self) -> int:
        problem = self.problem
        return (
            problem.samples * self.partition.row_parts * problem.channels * sums_bytes(problem, 1)
        )


def lag_in_tickets(plan: Plan, device: DeviceLimits) -> int:
    """Long enough for a task's totals to be ready, and no longer, or its fragments leave L2."""
    slack, least = (
        math.ceil(size * device.sm_count / plan.block_bytes) for size in (_SLACK_BYTES, _LAG_BYTES)
    )
    return min(max(plan.team_blocks + slack, least), plan.teams * plan.team_blocks)


def wave_teams(plan: Plan, device: DeviceLimits) -> int:
    """How many are resident at once."""
    return plan.blocks_per_sm * device.sm_count // plan.team_size


def prefetches_next_wave(plan: Plan, device: DeviceLimits) -> bool:
    """Short-lived blocks spend much of their time with nothing in flight: up to 20% faster.

    Contiguous fragments of three or four steps lose up to 7% by it unless there are many waves.
    """
    if plan.problem.backward or plan.steps > 4 or plan.rounds > 1 or plan.kernel is Kernel.LAGGED:
        return False
    waves = 1 if plan.steps <= 2 or plan.problem.channels_last else 4
    return 0 < waves * wave_teams(plan, device) < plan.tasks


def row_vectors(problem: Problem, width: int) -> int:
    """The most vectors that one column has in one sample."""
    return problem.spatial if problem.channels_last else problem.spatial // width


def chunk_steps(problem: Problem, width: int) -> int:
    """Steps that a thread of the ring kernel unrolls: four vectors, of one tensor or of two.

    Narrow vectors take four times as many, or the chunk's overhead would outweigh its work.
    """
    return (2 if problem.backward else 4) * (4 if width * problem.input.size <= 4 else 1)


def most_edges(problem: Problem, width: int) -> int:
    """The most elements of one row that lie outside its vectors."""
    rest = 0 if problem.channels_last else problem.spatial % width
    return rest + width * (width - math.gcd(rest, width) > rest)


def thread_edges(problem: Problem, partition: Partition) -> int:
    return ceil_div(
        most_edges(problem, partition.width), partition.column_threads * partition.row_parts
    )


def run_elements(problem: Problem, partition: Partition) -> int:
    """How many adjacent elements a block reads in one step."""
    return (
        partition.columns if problem.channels_last else partition.column_threads
    ) * partition.width


def thread_channels(problem: Problem, width: int) -> int:
    return width if problem.channels_last else 1


def bundle_channels(problem: Problem, width: int) -> int:
    """How many neighbours among a thread's channels always share a group."""
    return math.gcd(problem.adjacent_group_channels, thread_channels(problem, width))


def table_rows(problem: Problem, partition: Partition, register_steps: int) -> int:
    """The entries that write_table in kernels/reduce.cuh leaves for one channel or bundle."""
    if not problem.channels_last:
        return ceil_div(partition.column_threads, WARP_SIZE)
    if register_steps or partition.columns > WARP_SIZE:
        return partition.column_threads
    return ceil_div(partition.columns * partition.column_threads, WARP_SIZE)


def most_groups(set_groups: int) -> int:
    """Kernels whose fragments are in registers are compiled for a power of two."""
    return 1 << (set_groups - 1).bit_length()


def bundles_are_groups(problem: Problem, partition: Partition) -> bool:
    """Whether within_block in kernels/team_sum.cuh can take its short way for many groups."""
    is_bundle = bundle_channels(problem, partition.width) == problem.group_channels
    is_full = partition.set_groups == most_groups(partition.set_groups)
    return problem.channels_last and is_bundle and is_full and partition.set_groups > 2


def sums_bytes(problem: Problem, set_groups: int) -> int:
    """The size of kValues numbers in kernels/team_sum.cuh."""
    return SUMS_NUMBERS * most_groups(set_groups) * problem.real.size


def partial_bytes(problem: Problem) -> int:
    """The size of Sums or Moments in kernels/moments.cuh."""
    return (SUMS_NUMBERS if problem.backward else MOMENTS_NUMBERS) * problem.real.size
