"""The constants of the planner's estimate, fitted by tools/fit_cost.py to a sweep on an H100.

A kernel has a value of its own only where that improves the fit on shapes that were left out.
"""

from typing import NamedTuple


class Rates(NamedTuple):
    """One kernel's constants for ``cost.cycles``. Times are in cycles of the SMs' clock."""

    bus: float  # the time to move a byte, over that at the memory's peak bandwidth
    l2_byte: float  # the time to read a byte again from L2
    short_run: float  # bytes wasted per contiguous run that a block reads
    split_sector: float  # more bytes, if runs do not end on sectors
    split_line: float  # more bytes, if they do not end on the sector pairs that memory moves
    torn_line: float  # more bytes, if they do not end on cache lines, and a grid has several rounds
    padded_run: float  # more bytes, if they go into a contiguous output that is padded
    forward_element: float  # the time for one warp to handle one element per thread
    backward_element: float
    step: float  # a warp's addressing, per vector
    padded_step: float  # more, if it goes into a channels-last output whose frames are padded
    edge: float  # a warp's handling of one edge per thread
    task: float  # a warp's set-up, per task
    merge: float  # a warp's merge of one value at one shuffle distance
    exposed_merge: float  # more, if the values are moments and memory is idle meanwhile
    channel_sum: float  # a warp's sum of one channel per thread, for a small gradient
    half_rate_warps: float  # resident warps at which an SM issues at half its peak
    block_start: float
    block_wait: float  # a block's time per task with nothing to issue
    warp_wait: float  # added for each warp, since any may be the last to arrive
    cluster_wait: float
    grid_wait: float  # for each of an SM's blocks, since all of them poll
    slot_read: float  # per partial that one thread reads from scratch memory
    later_wait: float  # a later wave's wait, as a share of the first wave's
    overlap: float  # how well transfers and arithmetic overlap; 1 means not at all
    exposure: float  # the share of a lone block's work that no transfer hides
    last_wave: float  # the same for the last wave
    round_gap: float  # the pause between a grid's rounds, when all blocks wait at once
    extra_launch: float  # of a cooperative launch, or of a second kernel
    row_sum: float  # the kernel that adds up rows of channel sums
    row_byte: float


SHARED = Rates(
    bus=0.938,
    l2_byte=0.0142,
    short_run=13,
    split_sector=10.8,
    split_line=2.39,
    torn_line=47,
    padded_run=91.6,
    forward_element=2.26,
    backward_element=1.86,
    step=7.73,
    padded_step=17.8,
    edge=9.88,
    task=49.4,
    merge=0.716,
    exposed_merge=18,
    channel_sum=10.2,
    half_rate_warps=13,
    block_start=12.2,
    block_wait=5890,
    warp_wait=56.9,
    cluster_wait=1550,
    grid_wait=903,
    slot_read=1230,
    later_wait=0.285,
    overlap=2.27,
    exposure=0.0757,
    last_wave=0.196,
    round_gap=3260,
    extra_launch=1630,
    row_sum=1680,
    row_byte=0.36,
)
RING = SHARED._replace(
    bus=1.01,
    l2_byte=0.0999,
    backward_element=3.47,
    cluster_wait=3860,
)
REGISTERS = SHARED._replace(
    short_run=8.44,
    split_line=33.8,
    block_start=92.5,
    block_wait=1490,
    overlap=9.18,
    exposure=0.256,
    last_wave=0.551,
    extra_launch=2330,
)
LAGGED = SHARED._replace(
    padded_step=47.2,
    half_rate_warps=0.808,
    block_wait=5450,
    warp_wait=640,
    overlap=2.8,
)
