"""What the planner is given: a problem, and the limits of a device."""

from typing import NamedTuple


class Scalar(NamedTuple):
    """An element type, by its name in the kernel source."""

    name: str
    size: int


HALF = Scalar("Half", 2)
BFLOAT16 = Scalar("BFloat16", 2)
FLOAT = Scalar("float", 4)
DOUBLE = Scalar("double", 8)

WARP = 32
VECTOR_BYTES = 16
SECTOR_BYTES = 32  # the least that memory moves
MAX_BLOCKS = 2**31 - 1
MAX_CHANNELS = 2**31 - 2**16  # channel indices, padding included, stay under 2^31


class Problem(NamedTuple):
    """One pass over a dense ``[samples, channels, spatial]`` tensor, or its channels-last form."""

    samples: int
    channels: int
    spatial: int
    groups: int
    channels_last: bool
    input: Scalar
    result: Scalar
    affine: Scalar
    alignment: int = VECTOR_BYTES  # bytes; divides the address of each full-size tensor
    backward: bool = False
    affine_gradients: bool = False

    @property
    def real(self) -> Scalar:
        """The type of the arithmetic and of the statistics."""
        return DOUBLE if self.input == DOUBLE else FLOAT

    @property
    def group_channels(self) -> int:
        return self.channels // self.groups

    @property
    def elements(self) -> int:
        return self.samples * self.channels * self.spatial

    @property
    def read_size(self) -> int:
        """Bytes that one sweep reads per element."""
        return self.input.size + self.result.size * self.backward

    @property
    def write_size(self) -> int:
        return self.input.size if self.backward else self.result.size


class DeviceLimits(NamedTuple):
    sm_count: int
    threads_per_sm: int
    blocks_per_sm: int
    shared_per_sm: int
    shared_per_block: int
    shared_reserved: int  # what the system adds to each block
    l2_bytes: int
    cluster_size: int  # the largest; 1 without clusters
    cooperative: bool


def ceil_div(number: int, divisor: int) -> int:
    return -(-number // divisor)


def round_up(number: int, multiple: int) -> int:
    return ceil_div(number, multiple) * multiple
