"""A plan: how a problem is cut into blocks and threads, and the sizes that follow from the cut.

A *slab* is some whole groups, and a *domain* is one slab of one sample. A *team* of blocks handles
a domain. Within a block, a *column* is a channel (contiguous) or a vector of channels (channels-
last), and its *lanes* are the threads that share it. A team cuts the spatial dimension into *row
parts*, and a group too wide for one block into *column parts*. Each thread takes some *steps* of
one vector. It holds them in registers, or takes them a *chunk* at a time through its *ring* in
shared memory. In a stream, a block's place in the order of tiles is its *ticket*. *Replicas* are
two blocks that each hold the same domain whole, and share the writing of it.
"""

import enum
import math
from dataclasses import dataclass
from typing import NamedTuple

from ..runtime.variant import SMALL_KERNEL_THREADS
from .problem import WARP, DeviceLimits, Gradient, Problem, Stage, ceil_div, round_up

MOST_TURNS = 3  # kMostTurns in kernels/team_sum.cuh
STREAM_MERGE_PARTS = 8  # kParts in kernels/stream_kernel.cuh
_TICKET_COUNTER_BYTES = 128  # kCounterBytes there
BLANKED_BYTES = SMALL_KERNEL_THREADS * 16  # by a block of blank_scratch there
# What an SM reads while a domain's totals are merged and posted, and during a whole lag. Small
# domains wait for totals more often, so they need the second. 25% less or more is about 4% slower.
_SLACK_BYTES, _LAG_BYTES = 36 * 1024, 100 * 1024


class Strategy(enum.Enum):
    """How a team merges its results."""

    BLOCK = enum.auto()
    CLUSTER = enum.auto()
    GRID = enum.auto()
    STREAM = enum.auto()
    SPLIT = enum.auto()


class Kernel(enum.Enum):
    """By the name of its function, and of its header."""

    REGISTERS = "register_kernel"
    STREAM = "stream_kernel"
    RING = "ring_kernel"


class Cut(NamedTuple):
    width: int  # elements per vector
    slab_groups: int
    columns: int
    lanes: int  # contiguous: a power of two or a multiple of the warp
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
    cut: Cut
    threads: int
    team_size: int
    slabs: int
    teams: int  # launched; fewer than the domains when each takes several in turn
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
    prefetch_domains: int = 0
    stagger_cycles: int = 0
    stream_output: bool = False
    lag: int = 0  # in tickets, between a tile's two sweeps; at least the seats of a team
    rotation_mask: int = 0

    @property
    def kernel(self) -> Kernel:
        if self.strategy is Strategy.STREAM:
            return Kernel.STREAM
        return Kernel.REGISTERS if self.register_steps else Kernel.RING

    @property
    def seats(self) -> int:
        """Of a team. In a stream, one more block merges the others' results."""
        return self.team_size + (self.strategy is Strategy.STREAM)

    @property
    def blocks(self) -> int:
        return self.teams * self.seats * self.replicas + self.lag

    @property
    def tile_bytes(self) -> float:
        """What a block reads of a domain, on average."""
        return self.problem.elements * self.problem.read_size / (self.domains * self.team_size)

    @property
    def domains(self) -> int:
        return self.problem.samples * self.slabs

    @property
    def rounds(self) -> int:
        return ceil_div(self.domains, self.teams)

    @property
    def reuses_boards(self) -> bool:
        """That costs each round two fences, so only where a board per round would be too large."""
        partials = self.domains * self.team_size * self.cut.slab_groups
        return self.rounds > 3 and partials * partial_bytes(self.problem) > self.problem.spare_bytes

    @property
    def board_bytes(self) -> int:
        """A block's share of the boards, first in scratch memory but for a stream's counter."""
        problem, slab_groups = self.problem, self.cut.slab_groups
        if self.strategy in (Strategy.BLOCK, Strategy.CLUSTER) or problem.stage is Stage.APPLY:
            return 0
        if self.strategy is Strategy.STREAM:
            return slab_groups * partial_bytes(problem)
        if self.register_steps:
            return MOST_TURNS * sums_bytes(problem, slab_groups)
        return (3 if self.reuses_boards else self.rounds) * slab_groups * partial_bytes(problem)

    @property
    def exchange_bytes(self) -> int:
        boards = self.teams * self.seats * self.board_bytes
        if self.strategy is Strategy.STREAM:
            return round_up(_TICKET_COUNTER_BYTES + boards, BLANKED_BYTES)
        return round_up(boards, 16)

    def rows_of(self, gradient: Gradient) -> int:
        """Rows of channel sums that make one such gradient. More than one need a second kernel."""
        samples = {Gradient.NONE: 0, Gradient.PER_SAMPLE: 1}.get(gradient, self.problem.samples)
        return samples * self.cut.row_parts

    def row_layouts(self) -> list[RowLayout]:
        """For each of the problem's pairs of gradients. Their rows follow the boards."""
        problem, layouts = self.problem, []
        offset, first_block = self.exchange_bytes, 0
        for gradient in problem.gradients:
            rows, per_sample = self.rows_of(gradient), gradient is Gradient.PER_SAMPLE
            if rows <= 1:
                layouts.append(RowLayout(-1, per_sample, 1, first_block, 0))
                continue
            # As many channels per block as leave each thread one batch of loads.
            columns = max(SMALL_KERNEL_THREADS >> (ceil_div(rows, 8) - 1).bit_length(), 1)
            blocks = ceil_div(problem.channels, columns) * (problem.samples if per_sample else 1)
            layouts.append(RowLayout(offset, per_sample, columns, first_block, blocks))
            offset += self._pair_bytes
            first_block += blocks
        return layouts

    @property
    def scratch_bytes(self) -> int:
        pairs = sum(self.rows_of(gradient) > 1 for gradient in self.problem.gradients)
        return self.exchange_bytes + pairs * self._pair_bytes

    @property
    def _pair_bytes(self) -> int:
        problem = self.problem
        return problem.samples * self.cut.row_parts * problem.channels * 2 * problem.real.size


def stream_lag(plan: Plan, device: DeviceLimits) -> int:
    """Long enough for a domain's totals to be ready, and no longer, or its tiles leave L2."""
    slack, least = (
        math.ceil(size * device.sm_count / plan.tile_bytes) for size in (_SLACK_BYTES, _LAG_BYTES)
    )
    return min(max(plan.seats + slack, least), plan.teams * plan.seats)


def wave_teams(plan: Plan, device: DeviceLimits) -> int:
    """How many are resident at once."""
    return plan.blocks_per_sm * device.sm_count // plan.team_size


def prefetches_next_wave(plan: Plan, device: DeviceLimits) -> bool:
    """Short-lived blocks spend much of their time with nothing in flight: up to 20% faster.

    Contiguous tiles of three or four steps lose up to 7% by it unless there are many waves.
    """
    if plan.problem.backward or plan.steps > 4 or plan.rounds > 1 or plan.kernel is Kernel.STREAM:
        return False
    waves = 1 if plan.steps <= 2 or plan.problem.channels_last else 4
    return 0 < waves * wave_teams(plan, device) < plan.domains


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


def thread_edges(problem: Problem, cut: Cut) -> int:
    return ceil_div(most_edges(problem, cut.width), cut.lanes * cut.row_parts)


def run_elements(problem: Problem, cut: Cut) -> int:
    """How many adjacent elements a block reads in one step."""
    return (cut.columns if problem.channels_last else cut.lanes) * cut.width


def thread_channels(problem: Problem, width: int) -> int:
    return width if problem.channels_last else 1


def bundle_channels(problem: Problem, width: int) -> int:
    """How many neighbours among a thread's channels always share a group."""
    return math.gcd(problem.adjacent_group_channels, thread_channels(problem, width))


def table_rows(problem: Problem, cut: Cut, register_steps: int) -> int:
    """The entries that write_table in kernels/reduce.cuh leaves for one channel or bundle."""
    if not problem.channels_last:
        return ceil_div(cut.lanes, WARP)
    if register_steps or cut.columns > WARP:
        return cut.lanes
    return ceil_div(cut.columns * cut.lanes, WARP)


def most_groups(slab_groups: int) -> int:
    """Kernels whose tiles are in registers are compiled for a power of two."""
    return 1 << (slab_groups - 1).bit_length()


def bundles_are_groups(problem: Problem, cut: Cut) -> bool:
    """Whether within_block in kernels/team_sum.cuh can take its short way for many groups."""
    is_bundle = bundle_channels(problem, cut.width) == problem.group_channels
    is_full = cut.slab_groups == most_groups(cut.slab_groups)
    return problem.channels_last and is_bundle and is_full and cut.slab_groups > 2


def sums_bytes(problem: Problem, slab_groups: int) -> int:
    """The size of kValues numbers in kernels/team_sum.cuh."""
    return 2 * most_groups(slab_groups) * problem.real.size


def partial_bytes(problem: Problem) -> int:
    """The size of Sums or Moments in kernels/moments.cuh."""
    return (2 if problem.backward else 4) * problem.real.size
