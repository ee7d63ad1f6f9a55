"""How a layer is divided among blocks and warps.

- A *tile* is 16 rows of one frame of the grid, and some *squares* wide: a square is the 8 x 8
  pixels of one product. It reads a *halo*, which is one pixel larger on each side.
- A *part* is the output channels of one block.
- A *step* multiplies one *chunk* of 32 input channels of one frame's halo with all its taps.
- A *slice* is the 8 channels of a 16-byte vector.
"""

from typing import NamedTuple

from ..jit.limits import WARP_SIZE
from .layer import CHUNK_CHANNELS, FEW_OUTPUTS, Layer

TILE_HEIGHT = 16
SLICE_CHANNELS, VECTOR_BYTES = 8, 16
BLOCK_THREADS = 512
EVEN_REGISTERS = 128  # of each thread, at launch
MULTIPLYING_WARPS = 8
PART_WIDTHS = 128, 96, 64, 32, FEW_OUTPUTS
INPUT_SLOTS = 4  # two that are being copied, one that is normalised, and one that is multiplied

_HELPING_WARPS = 7  # they load or store. One more streams the weights
_SHARED_BYTES = 227 * 1024  # that a block can have on sm_90
_BARRIER_BYTES = 8
_CHUNK_SLICES = CHUNK_CHANNELS // SLICE_CHANNELS
_MOST_WEIGHT_SLOTS = 6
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

    outputs: int  # of a part
    upsamples: bool
    fusion: Fusion

    @property
    def squares(self) -> int:
        return 2 if self.outputs > 32 else 4

    @property
    def width(self) -> int:
        return 8 * self.squares

    @property
    def halo_pixels(self) -> int:
        return (self.width + 2) * (TILE_HEIGHT + 2)

    @property
    def loading_warps(self) -> int:
        return 4 if self.fusion.normalises_input else 3

    @property
    def storing_warps(self) -> int:
        return _HELPING_WARPS - self.loading_warps

    @property
    def lanes_per_pixel(self) -> int:
        """Of a storing warp. A power of two, so that they can add up by shuffles."""
        return 1 << (self.outputs // SLICE_CHANNELS - 1).bit_length()

    @property
    def multiplying_registers(self) -> int:
        return max(self.squares * self.outputs // 2 + _REGISTERS_BESIDE_SUMS, EVEN_REGISTERS)

    @property
    def loading_registers(self) -> int:
        if self.multiplying_registers == EVEN_REGISTERS:
            return EVEN_REGISTERS
        return _REGISTERS_TO_NORMALISE if self.fusion.normalises_input else _REGISTERS_TO_COPY

    @property
    def storing_registers(self) -> int:
        return 4 * EVEN_REGISTERS - 2 * self.multiplying_registers - self.loading_registers

    @property
    def weight_slots(self) -> int:
        slots = range(1, _MOST_WEIGHT_SLOTS + 1)
        return max(count for count in slots if self._bytes_with(count) <= _SHARED_BYTES)

    @property
    def shared_bytes(self) -> int:
        """The size of ``Shared`` in kernels/tiles.cuh, which the kernel asserts."""
        return self._bytes_with(self.weight_slots)

    def _bytes_with(self, weight_slots: int) -> int:
        inputs = INPUT_SLOTS * -(-self.halo_pixels // 8) * 8 * _CHUNK_SLICES
        weights = weight_slots * (2 if self.upsamples else 3) * _CHUNK_SLICES * self.outputs
        results = TILE_HEIGHT * self.width * (self.outputs // SLICE_CHANNELS + 1)
        barriers = 2 * (INPUT_SLOTS + weight_slots + 1)
        return (inputs + weights + results) * VECTOR_BYTES + barriers * _BARRIER_BYTES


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
