"""A GPU's resource limits. Planners import this, so it needs neither PyTorch nor CUDA."""

from typing import NamedTuple

WARP_SIZE = 32
LARGEST_CLUSTER = 16  # in blocks


class DeviceLimits(NamedTuple):
    """The resources of a GPU, or of the part that a CUDA stream may use. Memory is in bytes."""

    sm_count: int
    threads_per_sm: int
    blocks_per_sm: int
    shared_per_sm: int
    shared_per_block: int
    shared_reserved: int  # the shared memory that the system adds to each block's
    l2_bytes: int
    cluster_size: int  # the largest; 1 without clusters
    cooperative: bool
    megahertz: int  # the SMs' top clock
    bytes_per_microsecond: int  # the memory's peak bandwidth

    @property
    def sm_bytes_per_cycle(self) -> float:
        """One SM's share of the bandwidth."""
        return self.bytes_per_microsecond / (self.megahertz * self.sm_count)
