"""Estimates, in microseconds, for our convolution and for what it replaces.

The rates were measured on an H100 under sustained load, with tools/convolution_bench.py. Those of
cuDNN are the best that it reached for a width, so that a wrong estimate leaves a layer with it.
"""

from ..jit.limits import DeviceLimits
from .layer import Layer
from .plan import TILE_HEIGHT, Fusion, Plan

_CLOCK_UNDER_LOAD = 0.82  # of the top clock, once the tensor cores meet the power limit
_FLOPS_PER_CYCLE = 4096  # of one SM
_SHARED_BYTES_PER_CYCLE = 128
_BANDWIDTH_REACHED = 0.6  # by the norm's kernel, counting one read and one write

# Cycles that a warp takes for one vector, beside the tensor cores.
_TO_COPY, _TO_NORMALISE_INPUT = 45, 290
_TO_STORE, _TO_GATHER, _TO_NORMALISE_RESULT = 130, 130, 330
_CYCLES_BETWEEN_TILES = 500
_TO_START = 8.0  # the preparation, and the first loads
_SHARE_FOR_FUSION = 0.04  # what each fused norm adds even where it is hidden, by the power it draws

_CUDNN_SHARE_OF_PEAK = 0.935
_CUDNN_NARROWEST, _CUDNN_WIDTH_STEP, _CUDNN_EXTRA_WIDTH = 105, 64, 14  # in output channels
_CUDNN_SLOWDOWN_TRANSPOSED, _TO_FOLD = 1.17, 60.0


def ours(plan: Plan, fusion: Fusion, limits: DeviceLimits) -> float:
    """It leaves out packing the weights, since PyTorch reorders them for cuDNN, too."""
    tiling = plan.tiling
    operand_bytes = 2 * 16 * (64 + tiling.outputs)
    product = max(2 * 64 * 16 * tiling.outputs / _FLOPS_PER_CYCLE, operand_bytes / _SHARED_BYTES_PER_CYCLE)
    multiplying = plan.steps * plan.layer.taps * 4 * tiling.squares * product + _CYCLES_BETWEEN_TILES
    multiplying *= 1 + _SHARE_FOR_FUSION * (fusion.normalises_input + fusion.normalises_result)
    loads = plan.steps * -(-tiling.halo_pixels // (8 * tiling.loading_warps))
    loading = loads * (_TO_NORMALISE_INPUT if fusion.normalises_input else _TO_COPY)
    stores = -(-TILE_HEIGHT // tiling.storing_warps) * tiling.width * tiling.lanes_per_pixel / 32
    extra = _TO_GATHER * fusion.gathers_moments + _TO_NORMALISE_RESULT * fusion.normalises_result
    storing = stores * (_TO_STORE + extra)
    rounds = -(-plan.tiles // plan.blocks_per_part)
    cycles = rounds * max(multiplying, loading, storing) + min(storing / 2, multiplying)
    elements = plan.layer.input_elements + plan.layer.result_elements
    moving = 2 * elements / limits.bytes_per_microsecond
    return _TO_START + max(cycles / (_CLOCK_UNDER_LOAD * limits.megahertz), moving)


def cudnn(layer: Layer, limits: DeviceLimits) -> float:
    peak = _FLOPS_PER_CYCLE * limits.sm_count * _CLOCK_UNDER_LOAD * limits.megahertz
    width = max(-(-layer.outputs // _CUDNN_WIDTH_STEP) * _CUDNN_WIDTH_STEP, _CUDNN_NARROWEST)
    rate = peak * _CUDNN_SHARE_OF_PEAK * layer.outputs / (width + _CUDNN_EXTRA_WIDTH)
    if layer.upsamples:
        return _TO_FOLD + _CUDNN_SLOWDOWN_TRANSPOSED * layer.flops / rate
    return layer.flops / rate


def norm(elements: int, limits: DeviceLimits) -> float:
    """The norm's own kernel."""
    return 4 * elements / (_BANDWIDTH_REACHED * limits.bytes_per_microsecond)
