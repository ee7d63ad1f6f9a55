"""The two kernels' parameters, and the C++ that instantiates them."""

from pathlib import Path
from typing import NamedTuple

import torch

from ..jit.elements import ELEMENTS
from ..jit.library import ENTRY_POINT, Library
from ..jit.structs import DOUBLE, FLOAT, I64, READ, U32, WRITTEN, Struct
from ..norm.spec.activations import DEFINITIONS
from ..norm.spec.form import PAD_MODES
from .layer import CHUNK_CHANNELS, FEW_OUTPUTS
from .plan import (
    BLOCK_THREADS,
    EVEN_REGISTERS,
    INPUT_SLOTS,
    MULTIPLYING_WARPS,
    TILE_HEIGHT,
    Tiling,
)

CAPABILITY = 90
PREPARING_THREADS = 256
OPERAND_DTYPES = {torch.float16: 0, torch.bfloat16: 1, torch.float32: 2}

# ``start`` is the input's index at the first padded place, in two's complement.
Axis = Struct("Axis", size=U32, start=U32, results=U32, pad_mode=U32)
Geometry = Struct(
    "Geometry",
    **dict.fromkeys(("frames", "rows", "columns"), Axis),
    **dict.fromkeys(("channels", "outputs", "time_taps", "front_frames", "kept_frames"), U32),
    **dict.fromkeys(("parts", "steps", "tiles", "tiles_in_sample"), U32),
    **dict.fromkeys(("tiles_down", "tiles_across"), U32),
)
Frames = Struct("Frames", data=READ, sample_stride=I64, frame_stride=I64)
Parameters = Struct(
    "Parameters",
    geometry=Geometry,
    **dict.fromkeys(("input", "front"), Frames),
    **dict.fromkeys(("weights", "coefficients", "terms", "affine", "residual"), READ),
    **dict.fromkeys(("sum", "moments", "normalised", "kept"), WRITTEN),
    # The RMS norm adds ``eps`` to its mean square, and then raises that to ``least``.
    **dict.fromkeys(("load_slope", "store_slope", "eps", "least"), FLOAT),
)

PerChannel = Struct("PerChannel", data=READ, sample_stride=I64, channel_stride=I64, dtype=U32)
Weight = Struct(
    "Weight",
    data=READ,
    **{f"{name}_stride": I64 for name in ("output", "channel", "time", "row", "column")},
    dtype=U32,
)
Sizes = Struct(
    "Sizes",
    **dict.fromkeys(("samples", "channels", "outputs", "time_taps", "upsamples"), U32),
    **dict.fromkeys(("parts", "outputs_in_part", "term_blocks", "groups", "moment_rows"), U32),
)
Preparation = Struct(
    "Preparation",
    sizes=Sizes,
    weight=Weight,
    **dict.fromkeys(("bias", "add", "rms_weight", "rms_bias"), PerChannel),
    **dict.fromkeys(
        ("norm_add", "norm_weight", "norm_bias", "scale", "factor", "shift"), PerChannel
    ),
    moments=READ,
    eps=DOUBLE,
    rms_gain=FLOAT,
    **dict.fromkeys(("packed", "coefficients", "terms", "affine"), WRITTEN),
)

_CONSTANTS = {
    "CHUNK_CHANNELS": CHUNK_CHANNELS,
    "FEW_OUTPUTS": FEW_OUTPUTS,
    "TILE_HEIGHT": TILE_HEIGHT,
    "INPUT_SLOTS": INPUT_SLOTS,
    "EVEN_REGISTERS": EVEN_REGISTERS,
    "MULTIPLYING_WARPS": MULTIPLYING_WARPS,
    "PREPARING_THREADS": PREPARING_THREADS,
    "DTYPE_HALF": OPERAND_DTYPES[torch.float16],
    "DTYPE_BFLOAT": OPERAND_DTYPES[torch.bfloat16],
    "DTYPE_FLOAT": OPERAND_DTYPES[torch.float32],
    **{f"PAD_{mode}": number for number, mode in enumerate(PAD_MODES)},
}
_COMPILED_IN = (
    *("outputs", "upsamples", "squares", "lanes_per_pixel", "weight_slots", "shared_bytes"),
    *("loading_warps", "storing_warps"),
    *("multiplying_registers", "loading_registers", "storing_registers"),
)
_KERNELS = Path(__file__).parent / "kernels"
_CONVOLUTION = Library(_KERNELS, Parameters, _CONSTANTS, CAPABILITY, f"{ENTRY_POINT}_convolution")
_PREPARATION = Library(_KERNELS, Preparation, _CONSTANTS, CAPABILITY)


class ConvolutionVariant(NamedTuple):
    dtype: torch.dtype
    tiling: Tiling

    def library(self) -> Library:
        return _CONVOLUTION

    def source(self) -> str:
        fusion = self.tiling.fusion
        numbers = {name: getattr(self.tiling, name) for name in _COMPILED_IN}
        numbers["gathers_moments"] = fusion.gathers_moments
        constants = "".join(
            f"  static constexpr u32 k{name.title().replace('_', '')} = {value:d};\n"
            for name, value in numbers.items()
        )
        load = _struct(fusion.normalises_input, fusion.load_activation)
        store = _struct(fusion.normalises_result, fusion.store_activation)
        return (
            '#include "convolution_kernel.cuh"\n'
            "struct V {\n"
            f"  using Element = {ELEMENTS[self.dtype]};\n"
            f"  using LoadActivation = {load};\n"
            f"  using StoreActivation = {store};\n"
            f"{constants}}};\n"
            f"FG_KERNEL({_CONVOLUTION.entry_point}, Parameters, {BLOCK_THREADS}, 1) "
            "{ convolution_kernel<V>(parameters); }\n"
        )


class PreparationVariant(NamedTuple):
    dtype: torch.dtype

    def library(self) -> Library:
        return _PREPARATION

    def source(self) -> str:
        return (
            '#include "preparation_kernel.cuh"\n'
            f"FG_KERNEL({ENTRY_POINT}, Preparation, {PREPARING_THREADS}) "
            f"{{ preparation_kernel<{ELEMENTS[self.dtype]}>(parameters); }}\n"
        )


def _struct(has_norm: bool, activation: str | None) -> str:
    return f"{DEFINITIONS[activation].struct}<float>" if has_norm else "Absent"
