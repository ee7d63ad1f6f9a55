"""A plan: how a problem is cut into blocks and threads, and the sizes that follow from the cut.

A *slab* is some whole groups, and a *domain* is one slab of one sample. A *team* of blocks handles
a domain. Within a block, a *column* is a channel (contiguous) or a vector of channels (channels-
last), and its *lanes* are the threads that share it. A team cuts the spatial dimension into *row
parts*, and a group too wide for one block into *column parts*. Each thread takes some *steps* of
one vector, a *chunk* at a time, through its *ring* in shared memory.
"""

import enum
import math
from dataclasses import dataclass
from typing import NamedTuple

from .problem import DOUBLE, WARP, DeviceLimits, Problem, ceil_div, round_up
from .variant import AFFINE_GRADIENT_THREADS, chunk_steps

_SHARED_GRANULE = 256  # the coarsest unit in which a supported GPU allocates shared memory
_COUNTER_BYTES = 128  # kCounterBytes in kernels/exchange.cuh
_MAILBOX_BYTES = 16


class Strategy(enum.Enum):
    """How a team merges its results. The value names each kernel's struct in exchange.cuh."""

    BLOCK = ("WithinBlock",)
    CLUSTER = ("WithinCluster",)
    GRID = ("WithinGrid",)
    SPLIT = ("SplitReduce", "SplitApply")


class Cut(NamedTuple):
    width: int  # elements per vector
    slab_groups: int
    columns: int
    lanes: int  # contiguous: a power of two or a multiple of the warp
    row_parts: int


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
    ring_steps: int
    bundle: int
    table_rows: int
    group_entries: int
    table_offset: int
    totals_offset: int
    inbox_offset: int
    shared_bytes: int
    sm_threads: int
    blocks_per_sm: int
    prefetch_steps: int = 0
    prefetch_domains: int = 0
    stream_output: bool = False

    @property
    def blocks(self) -> int:
        return self.teams * self.team_size

    @property
    def domains(self) -> int:
        return self.problem.samples * self.slabs

    @property
    def partials_offset(self) -> int:
        """Scratch memory holds the teams' counters, then their partials, then the channel sums."""
        return self.teams * _COUNTER_BYTES if self.strategy is Strategy.GRID else 0

    @property
    def exchange_bytes(self) -> int:
        boards = {Strategy.GRID: 2, Strategy.SPLIT: 1}.get(self.strategy, 0)
        partials = boards * self.blocks * self.cut.slab_groups * _partial_bytes(self.problem)
        return self.partials_offset + round_up(partials, 16)

    @property
    def sum_rows(self) -> int:
        """Rows of channel sums for a second kernel to add up; one row needs no such kernel."""
        rows = self.problem.samples * self.cut.row_parts
        return rows if self.problem.affine_gradients and rows > 1 else 0

    @property
    def sum_columns(self) -> int:
        """Channels per block of that kernel: as many as leave each thread one batch of loads."""
        lanes = 1 << (ceil_div(max(self.sum_rows, 1), 8) - 1).bit_length()
        return max(AFFINE_GRADIENT_THREADS // lanes, 1)

    @property
    def scratch_bytes(self) -> int:
        problem = self.problem
        return self.exchange_bytes + self.sum_rows * problem.channels * 2 * problem.real.size


def row_vectors(problem: Problem, width: int) -> int:
    """The most vectors that one column has in one sample."""
    return problem.spatial if problem.channels_last else problem.spatial // width


def run_elements(problem: Problem, cut: Cut) -> int:
    """How many adjacent elements a block reads in one step."""
    return (cut.columns if problem.channels_last else cut.lanes) * cut.width


def sm_threads(problem: Problem, device: DeviceLimits) -> int:
    """The threads that one SM's 65,536 registers are made to hold, and so the largest block.

    A thread needs 128 registers with coefficients for every element of a vector, with float64, or
    where loads pass through registers (sm_75, which has the fewest thread slots). Otherwise it
    needs 80 in backward and 64 in forward. With fewer, kernels spill.
    """
    if problem.channels_last or problem.real == DOUBLE or device.threads_per_sm <= 1024:
        return min(512, device.threads_per_sm)
    return 768 if problem.backward else 1024


def lay_out(
    problem: Problem, device: DeviceLimits, strategy: Strategy, cut: Cut, sharing: int
) -> Plan | None:
    """The plan for a cut, with rings small enough for ``sharing`` blocks to fit one SM.

    None if the device cannot run it.
    """
    width, slab_groups, columns, lanes, row_parts = cut
    thread_channels = width if problem.channels_last else 1
    group_channels = problem.group_channels
    bundle = math.gcd(group_channels, thread_channels)
    threads = round_up(columns * lanes, WARP)
    column_parts = ceil_div(slab_groups * group_channels, columns * thread_channels)
    team_size = column_parts * row_parts
    steps = ceil_div(row_vectors(problem, width), lanes * row_parts)

    if not problem.channels_last:
        table_rows = ceil_div(lanes, WARP)
    else:
        table_rows = lanes if columns > WARP else threads // WARP
    partial_bytes = _partial_bytes(problem)
    entries_per_column = thread_channels // (1 if problem.affine_gradients else bundle)
    table_bytes = round_up(columns * entries_per_column * table_rows * partial_bytes, 16)
    totals_bytes = round_up(slab_groups * 3 * problem.real.size, 16)
    inbox_bytes = 0
    if strategy is Strategy.CLUSTER:
        inbox_bytes = _MAILBOX_BYTES + slab_groups * team_size * partial_bytes
    fixed_bytes = table_bytes + totals_bytes + inbox_bytes

    share = device.shared_per_sm // sharing // _SHARED_GRANULE * _SHARED_GRANULE
    room = min(share - device.shared_reserved, device.shared_per_block) - fixed_bytes
    step_bytes = threads * width * problem.read_size
    chunk = chunk_steps(problem.backward)
    ring_steps = steps if steps * step_bytes <= room else room // (step_bytes * chunk) * chunk
    if ring_steps <= 0:
        return None
    ring_bytes = ring_steps * step_bytes
    shared_bytes = ring_bytes + fixed_bytes

    blocks_per_sm = min(
        device.shared_per_sm // round_up(shared_bytes + device.shared_reserved, _SHARED_GRANULE),
        sm_threads(problem, device) // threads,
        device.blocks_per_sm,
    )
    slabs = ceil_div(problem.groups, slab_groups)
    teams = problem.samples * slabs
    if strategy is Strategy.GRID:
        most = min(blocks_per_sm, sharing) * device.sm_count // team_size
        teams = most and ceil_div(teams, ceil_div(teams, most))  # equal rounds for all teams
    if blocks_per_sm == 0 or teams == 0:
        return None

    return Plan(
        problem=problem,
        strategy=strategy,
        cut=cut,
        threads=threads,
        team_size=team_size,
        slabs=slabs,
        teams=teams,
        steps=steps,
        ring_steps=ring_steps,
        bundle=bundle,
        table_rows=table_rows,
        group_entries=min(group_channels, columns * thread_channels) // bundle * table_rows,
        table_offset=ring_bytes,
        totals_offset=ring_bytes + table_bytes,
        inbox_offset=ring_bytes + table_bytes + totals_bytes,
        shared_bytes=shared_bytes,
        sm_threads=sm_threads(problem, device),
        blocks_per_sm=blocks_per_sm,
    )


def _partial_bytes(problem: Problem) -> int:
    """The size of GradientSums or Moments in kernels/moments.cuh."""
    return (2 if problem.backward else 4) * problem.real.size
