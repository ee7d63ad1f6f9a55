"""Launches the kernel that doubles a tensor's sides, or sends a gradient back through that."""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ..jit import devices
from ..jit.divisor import Divisor, divisor
from ..jit.elements import ELEMENTS
from ..jit.kernel import KernelLaunch
from ..jit.library import ENTRY_POINT, Library, ParameterBuffer
from ..jit.structs import FLOAT, READ, U32, WRITTEN, Struct
from ..norm.spec.layout import CHANNELS_LAST

WIDTH = 4  # channels in a thread's vector

_THREADS, _VECTOR_BYTES, _MOST_VECTORS = 256, 16, 2**31 - 1
# The large tensor's element i lies at ``ratio * i + start`` in the small one.
_Axis = Struct("Axis", target=Divisor, source=U32, small=U32, ratio=FLOAT, start=FLOAT)
_Parameters = Struct(
    "Parameters",
    source=READ,
    target=WRITTEN,
    vectors=U32,
    columns=Divisor,
    **dict.fromkeys(("depth", "height", "width"), _Axis),
)
_CONSTANTS = {"BLOCK_THREADS": _THREADS, "WIDTH": WIDTH}
_LIBRARY = Library(Path(__file__).parent / "kernels", _Parameters, _CONSTANTS)
_buffer = ParameterBuffer(_Parameters)


class DoublingVariant(NamedTuple):
    reads: torch.dtype
    writes: torch.dtype
    is_backward: bool

    def library(self) -> Library:
        return _LIBRARY

    def source(self) -> str:
        choices = f"{ELEMENTS[self.reads]}, {ELEMENTS[self.writes]}, {self.is_backward:d}"
        return (
            '#include "doubling_kernel.cuh"\n'
            f"FG_KERNEL({ENTRY_POINT}, Parameters, {_THREADS}) "
            f"{{ doubling_kernel<{choices}>(parameters); }}\n"
        )


def takes(small: Tensor, dtype: torch.dtype) -> bool:
    vectors = (small.numel() << (small.dim() - 2)) // WIDTH
    has_vectors = small.shape[1] % WIDTH == 0 and 0 < vectors <= _MOST_VECTORS
    return (
        has_vectors and {small.dtype, dtype} <= ELEMENTS.keys() and devices.is_usable(small.device)
    )


def resampled(
    source: Tensor, dtype: torch.dtype, aligns_corners: bool, is_backward: bool
) -> Tensor:
    """The source is dense in channels-last. Raises KernelError if there is no kernel."""
    source = source.clone() if source.data_ptr() % _VECTOR_BYTES else source
    sides = [side // 2 if is_backward else side * 2 for side in source.shape[2:]]
    target = torch.empty(
        (*source.shape[:2], *sides),
        dtype=dtype,
        device=source.device,
        memory_format=CHANNELS_LAST[source.dim()],
    )
    sizes = zip((1, *source.shape[2:])[-3:], (1, *sides)[-3:], strict=True)
    depth, height, width = (_axis(*pair, aligns_corners) for pair in sizes)
    vectors = target.numel() // WIDTH
    variant = DoublingVariant(source.dtype, dtype, is_backward)
    launch = KernelLaunch(variant, -(-vectors // _THREADS), _THREADS, 0)
    start = devices.open_device(source.device).bind(launch, (source.nbytes, target.nbytes))
    memory, pointers = _buffer.memory_and_pointers
    memory.raw = _Parameters(
        source=source.data_ptr(),
        target=target.data_ptr(),
        vectors=vectors,
        columns=divisor(source.shape[1] // WIDTH),
        depth=depth,
        height=height,
        width=width,
    )
    start(pointers)
    return target


def _axis(source: int, target: int, aligns_corners: bool) -> bytes:
    small = min(source, target)
    ratio, start = ((small - 1) / (2 * small - 1), 0.0) if aligns_corners else (0.5, -0.25)
    return _Axis(target=divisor(target), source=source, small=small, ratio=ratio, start=start)
