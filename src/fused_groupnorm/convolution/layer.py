"""The sizes of one convolution, which is all that planning needs."""

import math
from typing import NamedTuple

CHUNK_CHANNELS = 32  # input channels that are multiplied in one step
FEW_OUTPUTS = 16  # up to so many output channels need not be a multiple of a chunk
SIDE = 3  # of the taps in a frame

_MOST_INDICES = 2**31 - 1


class Axis(NamedTuple):
    """Frames, rows or columns of the input, with their padding. Negative amounts crop."""

    size: int
    before: int = 0
    after: int = 0
    pad_mode: str = "constant"

    def results(self, taps: int) -> int:
        return self.before + self.size + self.after - taps + 1

    @property
    def is_valid(self) -> bool:
        """Whether ``F.pad`` takes it, and pads with what was there before any cropping."""
        most, least = max(self.before, self.after), min(self.before, self.after)
        if self.pad_mode == "constant":
            return self.size + min(self.before, 0) + min(self.after, 0) > 0
        return self.size > 0 and least >= 0 and (self.pad_mode != "reflect" or most < self.size)


class Layer(NamedTuple):
    samples: int
    channels: int
    outputs: int
    frames: Axis  # cached ones included
    rows: Axis
    columns: Axis
    time_taps: int = 1
    # Nearest 2x upsampling comes between the padding and the convolution, and its outermost
    # pixels are dropped. So padding of 1 is the usual padding of the upsampled frame.
    upsamples: bool = False

    @property
    def grid(self) -> tuple[int, int, int]:
        """The frames, rows and columns of the result, before upsampling."""
        frames = self.frames.results(self.time_taps)
        return frames, self.rows.results(SIDE), self.columns.results(SIDE)

    @property
    def result_sizes(self) -> tuple[int, int, int]:
        frames, rows, columns = self.grid
        return frames, rows << self.upsamples, columns << self.upsamples

    @property
    def taps(self) -> int:
        """How many input pixels of a frame one result reads."""
        return 4 if self.upsamples else SIDE * SIDE

    @property
    def phases(self) -> int:
        """How many results one pixel of the grid stands for. Each has weights of its own."""
        return 4 if self.upsamples else 1

    @property
    def input_elements(self) -> int:
        return self.samples * self.channels * self.frames.size * self.rows.size * self.columns.size

    @property
    def result_elements(self) -> int:
        return self.samples * self.outputs * math.prod(self.result_sizes)

    @property
    def weight_elements(self) -> int:
        return self.outputs * self.channels * self.time_taps * self.taps * self.phases

    @property
    def flops(self) -> int:
        return 2 * self.result_elements * self.channels * self.time_taps * self.taps

    @property
    def is_supported(self) -> bool:
        # The kernels count these in 32 bits.
        counts = (
            self.rows.size * self.columns.size,
            self.samples * math.prod(self.result_sizes),
            3 * self.samples * max(self.channels, self.outputs, FEW_OUTPUTS),
            self.weight_elements,
        )
        return (
            has_supported_widths(self.channels, self.outputs)
            and all(axis.is_valid for axis in (self.frames, self.rows, self.columns))
            and min(self.samples, *self.grid) > 0
            and max(counts) <= _MOST_INDICES
        )


def has_supported_widths(channels: int, outputs: int) -> bool:
    is_whole = outputs % CHUNK_CHANNELS == 0 or outputs <= FEW_OUTPUTS
    return min(channels, outputs) > 0 and channels % CHUNK_CHANNELS == 0 and is_whole
