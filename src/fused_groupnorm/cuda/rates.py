"""The constants of the planner's estimate, fitted by tools/fit_cost.py to a sweep on an H100."""

from typing import NamedTuple


class Rates(NamedTuple):
    """Times are in microseconds."""

    memory: float  # bytes per microsecond and SM, when all SMs share the bus
    sm_port: float  # the most that one SM can move by itself
    l2_hit: float  # the cost of a byte that is read again from L2, against one from memory
    short_run: float  # bytes wasted per contiguous run that a block reads
    gap: float  # more, if the runs beside it are read in another round
    split_sector: float  # more, if runs do not end on sectors
    split_line: float  # and if they do not end on the pairs of sectors that memory moves
    memory_latency: float
    forward_element: float  # for one warp to handle one element per thread
    summed_element: float  # the same, if it is only summed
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
    prefetched_wait: float  # the same, if the wave before it has fetched its tiles into L2
    overlap: float  # how well moving and working overlap: 1 is not at all
    exposure: float  # the share of a lone block's work that no transfer hides
    last_wave: float  # the same for the last wave
    round_gap: float  # between a grid's rounds, in which all blocks wait at once
    round_warp: float  # more for each warp that sets up its next tile then
    cooperative_launch: float
    second_kernel: float
    row_sum: float  # the kernel that adds up rows of channel sums
    row_byte: float


RING = Rates(
    memory=2.87e04,
    sm_port=1.55e05,
    l2_hit=1.16,
    short_run=9.27,
    gap=20.8,
    split_sector=29.9,
    split_line=2.27,
    memory_latency=0.0597,
    forward_element=0.00124,
    summed_element=0.0008,
    backward_element=0.00254,
    step=0.00503,
    edge=0.0104,
    tile=0.0184,
    merge=0.00333,
    channel_sum=0.00692,
    half_rate_warps=6.56,
    block_start=0.0166,
    block_wait=2.41,
    warp_wait=0.0129,
    cluster_wait=1.09,
    cluster_member=0.0619,
    grid_wait=0.172,
    board_entry=0.367,
    later_wait=0.447,
    prefetched_wait=0.447,
    overlap=1.8,
    exposure=0.0011,
    last_wave=0.381,
    round_gap=0.983,
    round_warp=0.0252,
    cooperative_launch=1.8,
    second_kernel=0.868,
    row_sum=1.11,
    row_byte=0.00023,
)
REGISTERS = Rates(
    memory=2.74e04,
    sm_port=1.22e05,
    l2_hit=0.616,
    short_run=6.43,
    gap=10,
    split_sector=12.9,
    split_line=25.3,
    memory_latency=0.0219,
    forward_element=0.00154,
    summed_element=0.0008,
    backward_element=0.00302,
    step=0.000359,
    edge=0.00649,
    tile=0.0137,
    merge=0.000848,
    channel_sum=0.00395,
    half_rate_warps=9.11,
    block_start=0.0338,
    block_wait=1.41,
    warp_wait=0.0129,
    cluster_wait=0.753,
    cluster_member=0.014,
    grid_wait=0.64,
    board_entry=0.261,
    later_wait=0.259,
    prefetched_wait=0.259,
    overlap=4.83,
    exposure=0.282,
    last_wave=0.227,
    round_gap=1,
    round_warp=0.03,
    cooperative_launch=1.23,
    second_kernel=1.7,
    row_sum=1.48,
    row_byte=9.66e-05,
)
STREAM = Rates(
    memory=3.57e04,
    sm_port=2.37e05,
    l2_hit=0.0299,
    short_run=45.7,
    gap=10,
    split_sector=21.1,
    split_line=11,
    memory_latency=0.0369,
    forward_element=0.00117,
    summed_element=0.0008,
    backward_element=0.00174,
    step=0.00466,
    edge=0.0169,
    tile=0.0339,
    merge=0.000209,
    channel_sum=0.00613,
    half_rate_warps=8.79,
    block_start=0.025,
    block_wait=3.05,
    warp_wait=0.267,
    cluster_wait=0.544,
    cluster_member=0.0219,
    grid_wait=0.768,
    board_entry=0.173,
    later_wait=0.0337,
    prefetched_wait=0.0337,
    overlap=1.55,
    exposure=0.109,
    last_wave=0.0494,
    round_gap=1,
    round_warp=0.03,
    cooperative_launch=1.66,
    second_kernel=1.7,
    row_sum=1.3,
    row_byte=0.000182,
)
