"""The order in which the kernel's threads walk over a target and its sources."""

import enum
import math
from collections.abc import Sequence
from typing import NamedTuple

MOST_DIMENSIONS = 8
VECTOR_BYTES = 16

_MOST_VECTORS, _MOST_STRIDE = 2**31 - 1, 2**32 - 1
# With a transposed source, a block covers this many vectors of the target by elements of that one.
_TILE_VECTORS, _TILE_ELEMENTS, _LEAST_TILE_ELEMENTS = 4, 64, 16


class Access(enum.Enum):
    """How a source lies along the target's innermost dimension. The values are the kernel's."""

    VECTOR = "kVector"
    BROADCAST = "kBroadcast"
    GATHER = "kGather"


class Layout(NamedTuple):
    strides: tuple[int, ...]  # for the target's shape, so 0 where it is broadcast
    element_bytes: int
    misalignment: int  # its address, modulo VECTOR_BYTES


class Dimension(NamedTuple):
    size: int
    strides: tuple[int, ...]  # the target's, and then each source's

    def split(self, inner: int) -> tuple["Dimension", "Dimension"]:
        outer = Dimension(self.size // inner, tuple(stride * inner for stride in self.strides))
        return self._replace(size=inner), outer


class Walk(NamedTuple):
    width: int  # elements in a thread's vector
    steps: tuple[int, ...]  # each source's stride inside that vector
    accesses: tuple[Access, ...]
    dimensions: list[Dimension]  # of the threads, fastest first

    @property
    def vectors(self) -> int:
        return math.prod(dimension.size for dimension in self.dimensions)


def walk_over(shape: Sequence[int], layouts: Sequence[Layout]) -> Walk | None:
    """The first layout is the target's. None if it has no vectors, or is too large."""
    dimensions = _merged(shape, layouts)
    if not dimensions or dimensions[0].strides[0] != 1:
        return None
    widest = VECTOR_BYTES // min(layout.element_bytes for layout in layouts[:2])
    width = math.gcd(widest, _aligned_width(dimensions, layouts, 0, widest), dimensions[0].size)
    vector, dimensions[0] = dimensions[0].split(width)
    steps = vector.strides[1:]
    accesses = tuple(
        Access.VECTOR
        if step == 1 and _aligned_width([vector, *dimensions], layouts, place, width) == width
        else (Access.GATHER if step else Access.BROADCAST)
        for place, step in enumerate(steps, 1)
    )
    transposed = next((place for place, step in enumerate(steps, 1) if step > 1), None)
    dimensions = _tiled(dimensions, transposed, steps[transposed - 1]) if transposed else dimensions
    walk = Walk(width, steps, accesses, [each for each in dimensions if each.size > 1])
    strides = [*steps, *(stride for each in walk.dimensions for stride in each.strides)]
    fits = walk.vectors <= _MOST_VECTORS and max(strides) <= _MOST_STRIDE
    return walk if width > 1 and fits and len(walk.dimensions) <= MOST_DIMENSIONS else None


def _merged(shape: Sequence[int], layouts: Sequence[Layout]) -> list[Dimension]:
    """The dimensions in the target's order, innermost first, and as few as will do."""
    given = map(Dimension, shape, zip(*(layout.strides for layout in layouts), strict=True))
    merged: list[Dimension] = []
    for each in sorted((each for each in given if each.size > 1), key=lambda each: each.strides[0]):
        if merged and merged[-1].split(merged[-1].size)[1].strides == each.strides:
            merged[-1] = merged[-1]._replace(size=merged[-1].size * each.size)
        else:
            merged.append(each)
    return merged


def _aligned_width(
    dimensions: list[Dimension], layouts: Sequence[Layout], place: int, most: int
) -> int:
    """The widest vectors that one tensor has aligned in all rows of the first dimension."""
    _, element_bytes, misalignment = layouts[place]
    strides = (each.strides[place] for each in dimensions[1:])
    return math.gcd(most, misalignment // element_bytes, *strides)


def _tiled(dimensions: list[Dimension], place: int, step: int) -> list[Dimension]:
    """Moves ahead the dimensions in which the source at this place has its neighbours."""
    low, high = dimensions[0].split(math.gcd(dimensions[0].size, _TILE_VECTORS))
    tile, rest, elements = [low], [high, *dimensions[1:]], 1
    near = [each for each in rest if 0 < each.strides[place] < step]
    for each in sorted(near, key=lambda each: each.strides[place]):
        if elements >= _TILE_ELEMENTS:
            break
        part = math.gcd(each.size, _TILE_ELEMENTS)
        inner, rest[rest.index(each)] = each.split(
            part if part >= _LEAST_TILE_ELEMENTS else each.size
        )
        tile.append(inner)
        elements *= inner.size if inner == each else _TILE_ELEMENTS
    return tile + rest
