"""The constants of the planner's estimate, fitted by tools/fit_cost.py to a sweep on an H100.

A kernel has a value of its own only where that improves the fit on shapes that were left out.
"""

from typing import NamedTuple


class Rates(NamedTuple):
    """One kernel's constants for ``cost.cycles``. Times are in cycles of the SMs' clock."""

    bus: float  # the time to move a byte, over that at the memory's peak bandwidth
    l2_byte: float  # the time to read a byte again from L2
    short_run: float  # bytes wasted per contiguous run that a block reads
    gap: float  # more bytes, if the neighbouring runs are read in another round
    split_sector: float  # more bytes, if runs do not end on sectors
    split_line: float  # more bytes, if they do not end on the sector pairs that memory moves
    forward_element: float  # the time for one warp to handle one element per thread
    summed_element: float  # the same, if it is only summed
    backward_element: float
    step: float  # a warp's addressing, per vector
    padded_step: float  # more, if it goes into a channels-last output whose frames are padded
    edge: float  # a warp's handling of one edge per thread
    task: float  # a warp's set-up, per task
    merge: float  # a warp's merge of one value at one shuffle distance
    channel_sum: float  # a warp's sum of one channel per thread, for a small gradient
    half_rate_warps: float  # resident warps at which an SM issues at half its peak
    block_start: float
    block_wait: float  # a block's time per task with nothing to issue
    warp_wait: float  # added for each warp, since any may be the last to arrive
    cluster_wait: float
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
    bus=0.931,
    l2_byte=0.0171,
    short_run=14,
    gap=12.6,
    split_sector=12.3,
    split_line=3.57,
    forward_element=2.21,
    summed_element=0.278,
    backward_element=3.31,
    step=10.7,
    padded_step=13,
    edge=13.6,
    task=55.4,
    merge=2.27,
    channel_sum=14.6,
    half_rate_warps=6.01,
    block_start=11.8,
    block_wait=5610,
    warp_wait=35.2,
    cluster_wait=1090,
    slot_read=1290,
    later_wait=0.339,
    overlap=2.44,
    exposure=0.0433,
    last_wave=0.389,
    round_gap=3520,
    extra_launch=2540,
    row_sum=3160,
    row_byte=0.25,
)
RING = SHARED._replace(
    bus=0.941,
    l2_byte=0.102,
    backward_element=3.71,
    cluster_wait=3200,
    overlap=1.87,
    exposure=0.00142,
)
REGISTERS = SHARED._replace(
    short_run=5.73,
    split_line=26.3,
    step=4.35,
    task=10.7,
    block_start=98.7,
    block_wait=3100,
    slot_read=1970,
    overlap=3.87,
    exposure=0.266,
    last_wave=0.556,
)
LAGGED = SHARED._replace(
    forward_element=1.48,
    padded_step=37.6,
    half_rate_warps=0.762,
    block_wait=5330,
    warp_wait=543,
    overlap=3.77,
)
