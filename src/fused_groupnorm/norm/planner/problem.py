"""The planner's input: one pass of a norm, as the kernels see it."""

import enum
import functools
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
LINE_BYTES = 128  # the unit in which caches hold data
_WIDEST_PADDED = 4  # elements. It is 10 to 20% faster than 8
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
    """Which gradients are wanted, for each family of small operands in spec/operands.py."""

    affine: Gradient = Gradient.NONE
    add: Gradient = Gradient.NONE
    modulation: Gradient = Gradient.NONE


class Streams(NamedTuple):
    """The element types of a pass's full-size tensors other than x, y and their gradients."""

    residual: Scalar = ABSENT  # or a full-size add
    full_scale: Scalar = ABSENT
    full_shift: Scalar = ABSENT
    sum_gradient: Scalar = ABSENT
    residual_gradient: Scalar = ABSENT  # the input's gradient, written again in another type
    rounds_sum: bool = False  # true for a residual, whose sum with the input is also written
    full_scale_is_factor: bool = False

    @property
    def scalars(self) -> dict[str, Scalar]:
        return {name: s for name, s in self._asdict().items() if isinstance(s, Scalar)}


class Border(enum.Enum):
    """What the output's padding holds. Each value names it in the kernel source."""

    NONE = "kNone"
    UNSET = "kUnset"
    ZEROS = "kZeros"
    REPLICATE = "kReplicate"
    REFLECT = "kReflect"


class Padding(NamedTuple):
    border: Border = Border.NONE
    sizes: tuple[int, int, int] = 1, 1, 1  # the input's depth, height and width
    margins: tuple[tuple[int, int], ...] = ((0, 0),) * 3  # before and after each of those

    @property
    def positions(self) -> int:
        """The number of elements in one channel of the padded output."""
        return math.prod(n + sum(pair) for n, pair in zip(self.sizes, self.margins, strict=True))

    @property
    def changes_frames(self) -> bool:
        """Whether height or width is padded, so that a store's address needs a division."""
        return any(self.margins[1] + self.margins[2])


NO_STREAMS, NO_PADDING = Streams(), Padding()


class ElementBytes(NamedTuple):
    """The bytes that a pass reads and writes for each element of the input."""

    read: int  # of all streams
    first_sweep: int
    read_again: int  # by the second sweep, for an element that did not stay on chip
    written: int
    smallest: int  # the smallest element of any stream that is read
    largest: int  # the largest element of any full-size tensor


@functools.cache
def _element_bytes(input: Scalar, result: Scalar, backward: bool, streams: Streams) -> ElementBytes:
    modulation = streams.full_scale.size + streams.full_shift.size
    first = input.size + streams.residual.size + (result.size + modulation) * backward
    written = result.size + input.size * streams.rounds_sum
    if backward:
        written = input.size + streams.residual_gradient.size + modulation
    sizes = {scalar.size for scalar in (input, *streams.scalars.values())} - {0}
    return ElementBytes(
        read=first + (streams.sum_gradient.size if backward else modulation),
        first_sweep=first,
        read_again=input.size if streams.rounds_sum else first,
        written=written,
        smallest=min(sizes | {result.size} if backward else sizes),
        largest=max(*sizes, result.size),
    )


class Norm(enum.Enum):
    """The kind of norm. All but GROUP run in the position kernel, and have one group."""

    GROUP = enum.auto()
    RMS = enum.auto()
    CLAMPED_RMS = enum.auto()


class Stage(enum.Enum):
    """Which part of a pass to run. A shard runs REDUCE, then APPLY with all shards' totals."""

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
    streams: Streams = NO_STREAMS
    padding: Padding = NO_PADDING
    norm: Norm = Norm.GROUP

    def row_packings(self) -> list["Problem"]:
        """This problem with 2, 4 or 8 rows packed into one, wherever that allows wider vectors.

        It helps channels-last rows that are not whole vectors. The fewest rows come first.
        """
        if not self.channels_last or self.is_padded:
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
        width = max(self.alignment // self.element_bytes.largest, 1)
        if self.is_padded and not self.channels_last:
            # A vector must not span two rows. It is stored in pieces, so a short one is better.
            return math.gcd(width, self.padding.sizes[-1], _WIDEST_PADDED)
        return width

    @property
    def is_padded(self) -> bool:
        return self.padding.border is not Border.NONE

    @property
    def element_bytes(self) -> ElementBytes:
        return _element_bytes(self.input, self.result, self.backward, self.streams)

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
    def group_size(self) -> int:
        """How many elements are normalised together."""
        return self.group_channels * (self.spatial if self.norm is Norm.GROUP else 1)

    @property
    def elements(self) -> int:
        return self.samples * self.channels * self.spatial

    @property
    def spare_bytes(self) -> int:
        """The budget for teams' exchanges in scratch memory: under 1% of the input plus 1 MB."""
        return self.elements * self.input.size // 128 + 2**19

    @property
    def read_size(self) -> int:
        return self.element_bytes.read

    @property
    def write_size(self) -> int:
        return self.element_bytes.written


def ceil_div(number: int, divisor: int) -> int:
    return -(-number // divisor)


def round_up(number: int, multiple: int) -> int:
    return ceil_div(number, multiple) * multiple
