"""The constants of the planner's estimate, fitted by tools/fit_cost.py to a sweep on an H100."""

from typing import NamedTuple


class Rates(NamedTuple):
    """Times are in microseconds."""

    memory: float  # bytes per microsecond and SM, when all SMs share the bus
    sm_port: float  # the most that one SM can move by itself
    l2_hit: float  # the cost of a byte that is read again from L2, against one from memory
    short_run: float  # bytes wasted per contiguous run that a block reads
    split_sector: float  # more, if runs do not end on sectors
    split_line: float  # and if they do not end on the pairs of sectors that memory moves
    memory_latency: float
    forward_element: float  # for one warp to handle one element per thread
    backward_element: float
    step: float  # a warp's addressing, per vector
    edge: float  # a warp's scalar element
    tile: float  # a warp's set-up, per domain
    merge: float  # a warp's merge of one value across one distance
    channel_sum: float  # a warp's sum of one channel per thread, for a small gradient
    half_rate_warps: float  # resident warps at which an SM issues at half its peak
    block_start: float
    block_wait: float  # per domain, with nothing to issue
    warp_wait: float  # more for each warp, which may be the last to arrive
    cluster_wait: float
    cluster_member: float
    grid_wait: float
    board_entry: float  # per partial that one thread reads from scratch memory
    later_wait: float  # the wait of a later wave, against that of the first
    overlap: float  # how well moving and working overlap: 1 is not at all
    exposure: float  # the share of a lone block's work that no transfer hides
    last_wave: float  # the same for the last wave
    round_gap: float  # between a grid's rounds, in which all blocks wait at once
    cooperative_launch: float
    second_kernel: float
    row_sum: float  # the kernel that adds up rows of channel sums
    row_byte: float


RING = Rates(
    memory=2.83e04,
    sm_port=1.11e05,
    l2_hit=1.14,
    short_run=10.6,
    split_sector=20.8,
    split_line=6.69,
    memory_latency=0.0619,
    forward_element=0.00136,
    backward_element=0.00289,
    step=0.00376,
    edge=0.0115,
    tile=0.0094,
    merge=0.00125,
    channel_sum=0.0057,
    half_rate_warps=7.1,
    block_start=0.0397,
    block_wait=2.97,
    warp_wait=0.0278,
    cluster_wait=0.643,
    cluster_member=0.118,
    grid_wait=0.666,
    board_entry=0.365,
    later_wait=0.314,
    overlap=1.57,
    exposure=0.0644,
    last_wave=0.0443,
    round_gap=1.74,
    cooperative_launch=2.43,
    second_kernel=1.37,
    row_sum=1.15,
    row_byte=0.000277,
)
REGISTERS = Rates(
    memory=2.96e04,
    sm_port=9.3e04,
    l2_hit=0.668,
    short_run=13.7,
    split_sector=11.9,
    split_line=1.63,
    memory_latency=0.0283,
    forward_element=0.00157,
    backward_element=0.00226,
    step=0.00151,
    edge=0.00953,
    tile=0.00202,
    merge=0.000884,
    channel_sum=0.00547,
    half_rate_warps=7.99,
    block_start=0.0997,
    block_wait=1.4,
    warp_wait=0.027,
    cluster_wait=0.591,
    cluster_member=0.0273,
    grid_wait=0.74,
    board_entry=0.575,
    later_wait=0.225,
    overlap=2.93,
    exposure=0.413,
    last_wave=0.175,
    round_gap=1,
    cooperative_launch=1.63,
    second_kernel=1.7,
    row_sum=1.44,
    row_byte=9.3e-05,
)
