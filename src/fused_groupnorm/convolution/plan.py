"""How a layer is divided among blocks and warps.

- A *tile* is 16 rows of one frame of the grid, and some *squares* wide: a square is the 8 x 8
  pixels of one product. It reads a *halo*, which is one pixel larger on each side.
- A *part* is the output channels of one block.
- A *step* multiplies one *chunk* of 32 input channels of one frame's halo with all its taps.
- A *slice* is the 8 channels of a 16-byte vector.
"""

from typing import NamedTuple

from ..jit.limits import WARP_SIZE
from .layer import CHUNK_CHANNELS, Layer

TILE_HEIGHT = 16
BLOCK_THREADS = 512
EVEN_REGISTERS = 128  # of each thread, at launch
MULTIPLYING_WARPS = 8
HELPING_WARPS = 7  # they load or store. One more streams the weights

_SLICE_CHANNELS, _VECTOR_BYTES, _BARRIER_BYTES = 8, 16, 8
_REGISTERS_BESIDE_SUMS, _REGISTERS_TO_COPY, _REGISTERS_TO_NORMALISE = 32, 64, 80


class Fusion(NamedTuple):
    """What a kernel does beside the convolution. An activation is a key of ``DEFINITIONS``."""

    normalises_input: bool = False  # with GroupNorm
    load_activation: str | None = None
    gathers_moments: bool = False
    normalises_result: bool = False  # with the RMS norm
    store_activation: str | None = None


class Tiling(NamedTuple):
    """The part of a plan that is compiled in."""

    outputs: int  # in a part
    squares: int
    loading_warps: int
    input_slots: int
    weight_slots: int
    taps_in_slot: int
    trial: int = 0

    @property
    def width(self) -> int:
        return 8 * self.squares

    @property
    def halo_pixels(self) -> int:
        return (self.width + 2) * (TILE_HEIGHT + 2)

    @property
    def storing_warps(self) -> int:
        return HELPING_WARPS - self.loading_warps

    @property
    def lanes_per_pixel(self) -> int:
        """Of a storing warp. A power of two, so that they can add up by shuffles."""
        return 1 << (self.outputs // _SLICE_CHANNELS - 1).bit_length()

    def registers(self, fusion: Fusion) -> tuple[int, int, int]:
        """Of a thread that multiplies, and of one in each of the other two warpgroups."""
        multiplying = max(self.squares * self.outputs // 2 + _REGISTERS_BESIDE_SUMS, EVEN_REGISTERS)
        rest = 4 * EVEN_REGISTERS - 2 * multiplying
        loading = _REGISTERS_TO_NORMALISE if fusion.normalises_input else _REGISTERS_TO_COPY
        if self.loading_warps > 4 or multiplying == EVEN_REGISTERS:
            loading = rest // 2
        if self.squares > 2 and fusion.normalises_input:
            loading = rest // 2
        return multiplying, loading, rest - loading

    @property
    def shared_bytes(self) -> int:
        """The size of ``Shared`` in kernels/tiles.cuh, which the kernel asserts."""
        slices = CHUNK_CHANNELS // _SLICE_CHANNELS
        inputs = self.input_slots * slices * (-(-self.halo_pixels // 8) * 8 + (self.trial & 16) // 2)
        weights = self.weight_slots * self.taps_in_slot * slices * self.outputs
        results = TILE_HEIGHT * self.width * (self.outputs // _SLICE_CHANNELS + 1)
        barriers = 2 * (self.input_slots + self.weight_slots + 1)
        return (inputs + weights + results) * _VECTOR_BYTES + barriers * _BARRIER_BYTES


class Plan(NamedTuple):
    layer: Layer
    tiling: Tiling
    sm_count: int

    @property
    def parts(self) -> int:
        return -(-self.layer.outputs // self.tiling.outputs)

    @property
    def tiles_down(self) -> int:
        return -(-self.layer.grid[1] // TILE_HEIGHT)

    @property
    def tiles_across(self) -> int:
        return -(-self.layer.grid[2] // self.tiling.width)

    @property
    def tiles_in_sample(self) -> int:
        """Each phase counts as a tile."""
        return self.layer.grid[0] * self.tiles_down * self.tiles_across * self.layer.phases

    @property
    def tiles(self) -> int:
        return self.layer.samples * self.tiles_in_sample

    @property
    def steps(self) -> int:
        """Of one tile."""
        return self.layer.time_taps * self.layer.channels // CHUNK_CHANNELS

    @property
    def blocks_per_part(self) -> int:
        return min(max(self.sm_count // self.parts, 1), self.tiles)

    @property
    def moment_rows(self) -> int:
        """How many threads gather moments of one channel of a sample."""
        in_block = self.tiling.storing_warps * WARP_SIZE // self.tiling.lanes_per_pixel
        return min(self.blocks_per_part, self.tiles_in_sample) * in_block
