"""The planner's inputs: a problem, and the limits of a device."""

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

SECTOR_BYTES = 32  # the smallest unit that the memory system transfers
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
    """Which part of a pass to run. A shard runs two, and all shards' totals are merged between."""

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
    activation: str = "SiLU"  # a struct of kernels/passes/activation.cuh
    add: Scalar = ABSENT
    modulation: Scalar = ABSENT  # of scale and shift
    stage: Stage = Stage.WHOLE
    packed_rows: int = 1  # how many of the tensor's rows make one row of this problem

    def row_packings(self) -> list["Problem"]:
        """This problem with 2, 4 or 8 rows packed into one, wherever that allows wider vectors.

        It helps channels-last rows that are not whole vectors. The fewest rows come first. Backward
        never packs, because it would have to unpack its channel sums.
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
        """Whether each group recurs along a packed row. A group set must then be the whole row."""
        return self.packed_rows > 1 and self.groups > 1

    @property
    def adjacent_group_channels(self) -> int:
        """How many channels of one group lie side by side in a row."""
        return self.group_channels // (self.packed_rows if self.groups_interleave else 1)

    @property
    def widest(self) -> int:
        """The largest vector width, in elements, that the alignment allows."""
        return max(self.alignment // max(self.input.size, self.result.size), 1)

    @property
    def operand_channels(self) -> int:
        """The channels of the tensor itself, and of its small operands, before rows are packed."""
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
        """The budget for teams' exchanges in scratch memory: under 1% of the input plus 1 MB."""
        return self.elements * self.input.size // 128 + 2**19

    @property
    def read_size(self) -> int:
        """Bytes that one sweep reads per element."""
        return self.input.size + self.result.size * self.backward

    @property
    def write_size(self) -> int:
        return self.input.size if self.backward else self.result.size


class DeviceLimits(NamedTuple):
    """What a GPU, or the part of it that a CUDA stream may use, offers. Memory is in bytes."""

    sm_count: int
    threads_per_sm: int
    blocks_per_sm: int
    shared_per_sm: int
    shared_per_block: int
    shared_reserved: int  # the shared memory that the system adds to each block's
    l2_bytes: int
    cluster_size: int  # the largest; 1 without clusters
    cooperative: bool


def ceil_div(number: int, divisor: int) -> int:
    return -(-number // divisor)


def round_up(number: int, multiple: int) -> int:
    return ceil_div(number, multiple) * multiple
