"""A plan says how a problem is divided among blocks and threads, and what sizes follow from that.

The planner and the kernels use these terms.

Dividing the tensor:

- *group set*: one or more adjacent, whole groups that are reduced together.
- *task*: one group set of one sample.
- *team*: the blocks that share a task. Each is a *member*.
- *vector*: the ``width`` adjacent elements that a thread loads at once.
- *column*: one channel (contiguous), or one vector's channels (channels-last). A block has several
  columns, and ``column_threads`` threads share the positions of each.
- *row part*, *column part*: a member's share of the positions, and of the columns of a group that
  is too wide for one block.
- *partition*: a choice of all the sizes above.
- *fragment*: one thread's share of a task. It takes one vector in each *step*.
- *stream*: a full-size tensor that is read: x, a gradient, a residual, or a full-size term.
- *edge*: an element of a contiguous row that lies outside the row's aligned vectors.
- *bundle*: adjacent channels of one thread that always belong to the same group.
- *packed rows*: 2, 4 or 8 channels-last rows treated as one, so that they form whole vectors.

Running a pass:

- *sweep*: one trip over a fragment. The first reduces it, and the second writes the output.
- *partial*, *total*: the moments or sums of a part of a group, and of all of it.
- *strategy*: how a team merges its partials into totals.
- *slot*: a place in scratch memory where one block posts a partial for others to read.
- *attempt*: one summation of the fragments in registers. Forward repeats it if the mean is large.
- *ring*: a thread's queue of vectors in shared memory, filled one *chunk* of steps at a time.
- *round*: one task for each team, in a grid whose teams take several tasks each.
- *wave*: as many blocks as are resident on the GPU at once.
- *ticket*, *lag*: a block's place in the lagged kernel's order, and the number of tickets between
  the two sweeps of a fragment.
- *replicas*: two blocks that each sum the same whole task, and write half of its output.
- *tile*, *patch*: what a block and a thread of the position kernel hold at once.
"""

import dataclasses
import enum
import math
import operator
from typing import NamedTuple

from ...jit.limits import WARP_SIZE, DeviceLimits
from .constants import (
    MOMENTS_NUMBERS,
    MOST_ATTEMPTS,
    REUSED_SLOT_SETS,
    ROW_BATCH,
    SMALL_KERNEL_THREADS,
    SUMS_NUMBERS,
    TICKET_COUNTER_BYTES,
    VECTOR_BYTES,
)
from .problem import Gradient, Norm, Problem, SmallGradients, Stage, ceil_div, round_up

CLEARED_BYTES = SMALL_KERNEL_THREADS * VECTOR_BYTES  # what one block of clear_scratch clears
# The lag is sized in bytes read per SM. The slack covers the time to merge and post a task's
# totals. The second figure is the least for a whole lag, which small tasks need because they wait
# for totals more often. 25% less or more is about 4% slower.
_SLACK_BYTES, _LAG_BYTES = 36 * 1024, 100 * 1024


class Strategy(enum.Enum):
    """How a team merges its results."""

    BLOCK = enum.auto()
    CLUSTER = enum.auto()
    GRID = enum.auto()
    LAGGED = enum.auto()
    SPLIT = enum.auto()


class Kernel(enum.Enum):
    """The kernels that run a pass. Each value names both a function and its header."""

    REGISTERS = "register_kernel"
    LAGGED = "lagged_kernel"
    RING = "ring_kernel"
    POSITIONS = "position_kernel"  # for every norm but GroupNorm


class Partition(NamedTuple):
    """How a task is divided among the blocks of a team and their threads."""

    width: int  # elements per vector
    set_groups: int
    columns: int
    column_threads: int  # if contiguous, a power of two or a multiple of the warp size
    row_parts: int


class RowLayout(NamedTuple):
    """Where one family's rows of channel sums lie. See launching/parameters.py for the fields."""

    offset: int
    per_sample: bool
    columns: int
    first_block: int
    blocks: int


_NO_ROWS = dict.fromkeys(SmallGradients._fields, RowLayout(-1, False, 1, 0, 0))


@dataclasses.dataclass(slots=True)
class Plan:
    """A partition and a strategy that fit a device, with all that is needed to launch them.

    resources.py makes plans. The fields from ``chunks_ahead`` on are set by ``ranking.with_hints``.
    """

    problem: Problem
    strategy: Strategy
    partition: Partition
    threads: int
    team_size: int
    group_sets: int
    teams: int  # how many are launched: fewer than the tasks if there are several rounds
    steps: int
    register_steps: int  # the steps that a thread has registers for; 0 in the ring kernel
    kept_steps: int  # the steps that stay on chip between the two sweeps
    table_offset: int
    totals_offset: int
    inbox_offset: int
    shared_bytes: int
    sm_threads: int
    blocks_per_sm: int
    replicas: int = 1  # or 2
    chunks_ahead: int = 0  # how far ahead the first sweep loads; less than the ring holds
    prefetch_steps: int = 0
    prefetch_tasks: int = 0
    stagger_cycles: int = 0
    evicts_output_first: bool = False
    lag: int = 0  # tickets between a fragment's two sweeps; at least team_blocks
    rotation_mask: int = 0

    def copy(self) -> "Plan":
        """Returns a copy, five times as fast as ``dataclasses.replace`` would."""
        return Plan(*fields_of(self))

    @property
    def kernel(self) -> Kernel:
        if self.problem.norm is not Norm.GROUP:
            return Kernel.POSITIONS
        if self.strategy is Strategy.LAGGED:
            return Kernel.LAGGED
        return Kernel.REGISTERS if self.register_steps else Kernel.RING

    @property
    def team_blocks(self) -> int:
        """The blocks launched per team. The lagged kernel adds one that merges the partials."""
        return self.team_size + (self.strategy is Strategy.LAGGED)

    @property
    def blocks(self) -> int:
        return self.teams * self.team_blocks * self.replicas + self.lag

    @property
    def block_bytes(self) -> float:
        """How many bytes of a task one block reads in its first sweep, on average."""
        size = self.problem.element_bytes.first_sweep
        return self.problem.elements * size / (self.tasks * self.team_size)

    @property
    def tasks(self) -> int:
        return self.problem.samples * self.group_sets

    @property
    def rounds(self) -> int:
        return ceil_div(self.tasks, self.teams)

    @property
    def reuses_slots(self) -> bool:
        """Whether a grid's rounds cycle through a few sets of slots instead of having one each.

        Reuse costs two fences per round, so it is chosen only if the slots would be too large.
        """
        partials = self.tasks * self.team_size * self.partition.set_groups
        is_too_large = partials * partial_bytes(self.problem) > self.problem.spare_bytes
        return self.rounds > REUSED_SLOT_SETS and is_too_large

    @property
    def slot_bytes(self) -> int:
        """The size of one block's slots.

        The slots come first in scratch memory, after only the lagged kernel's ticket counter.
        """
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
        """The scratch memory through which teams exchange their partials."""
        global_partials = self.teams * self.team_blocks * self.slot_bytes
        if self.strategy is Strategy.LAGGED:
            return round_up(TICKET_COUNTER_BYTES + global_partials, CLEARED_BYTES)
        return round_up(global_partials, 16)

    def rows_of(self, gradient: Gradient) -> int:
        """How many rows of channel sums add up to the gradient. Several need a second kernel."""
        samples = {Gradient.NONE: 0, Gradient.PER_SAMPLE: 1}.get(gradient, self.problem.samples)
        return samples * self.partition.row_parts * self.problem.packed_rows

    def row_layouts(self) -> dict[str, RowLayout]:
        """The layout of each family's rows, which follow the slots in scratch memory."""
        problem, layouts = self.problem, {}
        if not any(problem.gradients):
            return _NO_ROWS
        offset, first_block = self.exchange_bytes, 0
        for family, gradient in problem.gradients._asdict().items():
            rows, per_sample = self.rows_of(gradient), gradient is Gradient.PER_SAMPLE
            if rows <= 1:
                layouts[family] = RowLayout(-1, per_sample, 1, first_block, 0)
                continue
            # A block takes as many channels as leaves each thread a single batch of loads.
            columns = max(SMALL_KERNEL_THREADS >> (ceil_div(rows, ROW_BATCH) - 1).bit_length(), 1)
            blocks = ceil_div(problem.operand_channels, columns)
            blocks *= problem.samples if per_sample else 1
            layouts[family] = RowLayout(offset, per_sample, columns, first_block, blocks)
            offset += self._pair_bytes
            first_block += blocks
        return layouts

    @property
    def row_blocks(self) -> int:
        """The grid size of ``sum_rows``, which is not launched if this is 0."""
        layouts = self.row_layouts().values() if self.problem.backward else ()
        return sum(layout.blocks for layout in layouts)

    @property
    def scratch_bytes(self) -> int:
        if not self.problem.backward:
            return self.exchange_bytes
        pairs = sum(self.rows_of(gradient) > 1 for gradient in self.problem.gradients)
        return self.exchange_bytes + pairs * self._pair_bytes

    @property
    def _pair_bytes(self) -> int:
        problem = self.problem
        return (
            problem.samples * self.partition.row_parts * problem.channels * sums_bytes(problem, 1)
        )


fields_of = operator.attrgetter(*(field.name for field in dataclasses.fields(Plan)))


def lag_in_tickets(plan: Plan, device: DeviceLimits) -> int:
    """A lag just long enough for a task's totals to be ready. With more, fragments leave L2."""
    slack, least = (
        math.ceil(size * device.sm_count / plan.block_bytes) for size in (_SLACK_BYTES, _LAG_BYTES)
    )
    return min(max(plan.team_blocks + slack, least), plan.teams * plan.team_blocks)


def wave_teams(plan: Plan, device: DeviceLimits) -> int:
    """How many teams are resident on the GPU at once."""
    return plan.blocks_per_sm * device.sm_count // plan.team_size


def prefetch_distance(plan: Plan, device: DeviceLimits) -> int:
    """How many tasks ahead a short-lived block prefetches into L2, or 0 if it does not.

    Such blocks spend much of their time with no load in flight, so this is up to 20% faster. Only
    backward in channels-last gains nothing.
    """
    problem, wave = plan.problem, wave_teams(plan, device)
    is_short = plan.kernel is Kernel.RING and plan.steps <= 4 and not problem.backward
    if not (plan.kernel is Kernel.REGISTERS or is_short) or plan.rounds > 1 or plan.tasks <= wave:
        return 0
    if problem.backward and problem.channels_last:
        return 0
    return min(wave, parts_ahead(problem, device, plan.tasks))


def parts_ahead(problem: Problem, device: DeviceLimits, parts: int) -> int:
    """How many parts ahead to prefetch, of ``parts`` in all, so that L2 keeps them until used.

    Meanwhile all that is read and written passes through L2. Four times as far is up to 40% slower.
    """
    traffic = device.l2_bytes // (12 if problem.backward else 6)
    return traffic * parts // (problem.elements * (problem.read_size + problem.write_size))


def row_vectors(problem: Problem, width: int) -> int:
    """The most vectors that one column has in one sample."""
    return problem.spatial if problem.channels_last else problem.spatial // width


def chunk_steps(problem: Problem, width: int) -> int:
    """The steps in a chunk, which the ring kernel unrolls.

    A chunk is four vectors: four of x alone, or two of each stream if there are several.
    Narrow vectors take four times as many, or the chunk's overhead would outweigh its work.
    """
    return (2 if problem.read_size > problem.input.size else 4) * (
        4 if width * problem.input.size <= 4 else 1
    )


def most_edges(problem: Problem, width: int) -> int:
    """The most edges that any one row has."""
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
    """The size of a bundle: how many adjacent channels of a thread always share a group."""
    return math.gcd(problem.adjacent_group_channels, thread_channels(problem, width))


def table_rows(problem: Problem, partition: Partition, register_steps: int) -> int:
    """How many entries ``write_table`` in kernels/reduce/block.cuh writes per channel or bundle."""
    if not problem.channels_last:
        return ceil_div(partition.column_threads, WARP_SIZE)
    if register_steps or partition.columns > WARP_SIZE:
        return partition.column_threads
    return ceil_div(partition.columns * partition.column_threads, WARP_SIZE)


def most_groups(set_groups: int) -> int:
    """Rounds up to a power of two, for which kernels with fragments in registers are compiled."""
    return 1 << (set_groups - 1).bit_length()


def bundles_are_groups(problem: Problem, partition: Partition) -> bool:
    """Whether ``within_block`` in kernels/reduce/team_sum.cuh can use its many-group shortcut."""
    is_bundle = bundle_channels(problem, partition.width) == problem.group_channels
    is_full = partition.set_groups == most_groups(partition.set_groups)
    return problem.channels_last and is_bundle and is_full and partition.set_groups > 2


def sums_bytes(problem: Problem, set_groups: int) -> int:
    """The size of a group set's sums: the ``kValues`` numbers of kernels/reduce/team_sum.cuh."""
    return SUMS_NUMBERS * most_groups(set_groups) * problem.real.size


def partial_bytes(problem: Problem) -> int:
    """The size of ``Sums`` (backward) or ``Moments`` (forward) in kernels/base/moments.cuh."""
    return (SUMS_NUMBERS if problem.backward else MOMENTS_NUMBERS) * problem.real.size
