"""What the planner is given: a problem, and the limits of a device."""

import enum
import math
from typing import NamedTuple

from .constants import VECTOR_BYTES


class Scalar(NamedTuple):
    """An element type, by its name in the kernel source."""

    name: str
    size: int


HALF = Scalar("Half", 2)
BFLOAT16 = Scalar("BFloat16", 2)
FLOAT = Scalar("float", 4)
DOUBLE = Scalar("double", 8)
ABSENT = Scalar("Absent", 0)

SECTOR_BYTES = 32  # the least that memory moves
MAX_BLOCKS = 2**31 - 1
MAX_STEPS = 2**30
MAX_ELEMENTS = 2**40  # several times the largest GPU, and few enough for the two limits above
MAX_CHANNELS = 2**31 - 2**16  # channel indices, padding included, stay under 2^31


class Gradient(enum.IntEnum):
    """Whether the gradients of a small operand are wanted, and in which shape."""

    NONE = 0
    SHARED = 1  # one for each channel
    PER_SAMPLE = 2


class SmallGradients(NamedTuple):
    """Has a field for each family of spec/operands.py."""

    affine: Gradient = Gradient.NONE
    add: Gradient = Gradient.NONE
    modulation: Gradient = Gradient.NONE


class Stage(enum.Enum):
    """A shard of a tensor takes a pass in two stages, with the shards' totals merged between."""

    WHOLE = enum.auto()
    REDUCE = enum.auto()
    APPLY = enum.auto()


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
    gradients: SmallGradients = SmallGradients()
    has_output: bool = True  # false in a backward pass that is wanted only for small gradients
    activation: str = "SiLU"  # a struct of kernels/activation.cuh
    add: Scalar = ABSENT
    modulation: Scalar = ABSENT  # of scale and shift
    stage: Stage = Stage.WHOLE
    packed_rows: int = 1  # of the tensor, in each row of the problem

    def row_packings(self) -> list["Problem"]:
        """The ways to join channels-last rows that are not whole vectors, the fewest rows first.

        Only for forward: backward would have to unfold its channel sums.
        """
        if not self.channels_last or self.backward:
            return []
        most = math.gcd(self.widest // math.gcd(self.widest, self.channels), self.spatial)
        return [
            self._replace(channels=channels, spatial=self.spatial // rows, packed_rows=rows)
            for rows in (2, 4, 8)
            if rows <= most and (channels := self.channels * rows) <= MAX_CHANNELS
        ]

    @property
    def groups_interleave(self) -> bool:
        """Whether a row holds each group in several pieces. A group_set must then be the whole row."""
        return self.packed_rows > 1 and self.groups > 1

    @property
    def adjacent_group_channels(self) -> int:
        return self.group_channels // (self.packed_rows if self.groups_interleave else 1)

    @property
    def widest(self) -> int:
        """The most elements of a vector that the alignment allows."""
        return max(self.alignment // max(self.input.size, self.result.size), 1)

    @property
    def operand_channels(self) -> int:
        return self.channels // self.packed_rows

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
    def spare_bytes(self) -> int:
        """What teams may use to swap results: well under 1% of the input plus 1 MB."""
        return self.elements * self.input.size // 128 + 2**19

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
