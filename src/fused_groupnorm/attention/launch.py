"""Launches the softmax between attention's two products."""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ..jit import devices
from ..jit.elements import ELEMENTS
from ..jit.kernel import KernelLaunch
from ..jit.library import ENTRY_POINT, Library, ParameterBuffer
from ..jit.limits import WARP_SIZE
from ..jit.structs import FLOAT, READ, U32, WRITTEN, Struct

_THREADS = 512
_TABLE_BYTES = 2 * 4 * _THREADS // WARP_SIZE  # two floats for each warp
_PARAMETERS = Struct(
    "Parameters", scores=READ, weights=WRITTEN, shares=WRITTEN, columns=U32, pitch=U32, scale=FLOAT
)
_LIBRARY = Library(Path(__file__).parent / "kernels", _PARAMETERS, {"BLOCK_THREADS": _THREADS})
_buffer = ParameterBuffer(_PARAMETERS)


class _Variant(NamedTuple):
    dtype: torch.dtype

    def library(self) -> Library:
        return _LIBRARY

    def source(self) -> str:
        return (
            '#include "weights_kernel.cuh"\n'
            f"FG_KERNEL({ENTRY_POINT}, Parameters, {_THREADS}, 2) "
            f"{{ weights_kernel<{ELEMENTS[self.dtype]}>(parameters); }}\n"
        )


def launch_for(dtype: torch.dtype, rows: int = 1) -> KernelLaunch:
    return KernelLaunch(_Variant(dtype), rows, _THREADS, _TABLE_BYTES)


def weights_of(
    scores: Tensor, columns: int, scale: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Two factors of ``softmax(scale * scores)``: weights of at most 1, and a share for each row.

    The scores are contiguous floats, in rows of whole vectors. Those past ``columns`` get weight 0.
    """
    weights = torch.empty_like(scores, dtype=dtype)
    shares = scores.new_empty((*scores.shape[:-1], 1))
    start = devices.open_device(scores.device).bind(launch_for(dtype, shares.numel()), scores.shape)
    memory, pointers = _buffer.memory_and_pointers
    memory.raw = _PARAMETERS(
        scores=scores.data_ptr(),
        weights=weights.data_ptr(),
        shares=shares.data_ptr(),
        columns=columns,
        pitch=scores.shape[-1],
        scale=scale,
    )
    start(pointers)
    return weights, shares
