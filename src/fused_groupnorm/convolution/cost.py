"""Estimates, in microseconds, for our convolution and for what it replaces.

The rates were measured on an H100 and an H200, with tools/convolution_bench.py. Those of cuDNN are
near its best for a width, so that a wrong estimate leaves a layer with it.
"""

from ..jit.limits import DeviceLimits
from .layer import CHUNK_CHANNELS, Layer
from .plan import TILE_HEIGHT, Plan

_CLOCK_UNDER_LOAD = 0.82  # of the top clock, once the tensor cores meet the power limit
_FLOPS_PER_CYCLE = 4096  # of one SM
_SHARED_BYTES_PER_CYCLE = 116
_BANDWIDTH_REACHED = 0.6  # by the norm's kernel, counting one read and one write

# Power sets the pace, so what overlaps still adds up. These are its costs in cycles.
_PER_TENSOR_CYCLE, _PER_SHARED_BYTE, _PER_L2_BYTE = 0.66, 0.0028, 0.0085
_SHARE_FOR_FUSION = 0.04  # of a norm, even where it is hidden
# Cycles that a warp takes for one vector, beside the tensor cores.
_TO_NORMALISE_INPUT = 205
_TO_STORE, _TO_GATHER, _TO_NORMALISE_RESULT = 130, 130, 360
_CYCLES_FOR_A_STEP, _CYCLES_BETWEEN_TILES = 1500, 500
_TO_START, _TO_START_CUDNN = 10.0, 18.0  # with packing or reordering the weights

_CUDNN_SHARE_OF_PEAK = 0.89
_CUDNN_NARROWEST, _CUDNN_WIDTH_STEP, _CUDNN_EXTRA_WIDTH = 105, 64, 14  # in output channels
_CUDNN_WIDTH_FOR_VOLUMES, _CUDNN_SLOWDOWN_OF_OTHER_VOLUMES = 256, 1.1
_CUDNN_SLOWDOWN_TRANSPOSED, _TO_FOLD = 1.12, 70.0


def ours(plan: Plan, limits: DeviceLimits) -> float:
    tiling, fusion = plan.tiling, plan.tiling.fusion
    multiplying = plan.steps * _cycles_of_step(plan) + _CYCLES_BETWEEN_TILES
    multiplying *= 1 + _SHARE_FOR_FUSION * (fusion.normalises_input + fusion.normalises_result)
    loads = -(-tiling.halo_pixels // (8 * tiling.loading_warps))
    loading = (
        plan.steps * (_CYCLES_FOR_A_STEP + loads * _TO_NORMALISE_INPUT) * fusion.normalises_input
    )
    stores = -(-TILE_HEIGHT // tiling.storing_warps) * tiling.width * tiling.lanes_per_pixel / 32
    extra = _TO_GATHER * fusion.gathers_moments + _TO_NORMALISE_RESULT * fusion.normalises_result
    storing = stores * (_TO_STORE + extra)
    rounds = -(-plan.tiles // plan.blocks_per_part)
    cycles = rounds * max(multiplying, loading, storing) + storing / 2  # the last store runs alone
    elements = plan.layer.input_elements + plan.layer.result_elements
    moving = 2 * elements / limits.bytes_per_microsecond
    return _TO_START + max(cycles / (_CLOCK_UNDER_LOAD * limits.megahertz), moving)


def _cycles_of_step(plan: Plan) -> float:
    tiling, depth = plan.tiling, plan.layer.taps * CHUNK_CHANNELS
    pixels = TILE_HEIGHT * tiling.width
    tensor_cycles = 2 * pixels * tiling.outputs * depth / _FLOPS_PER_CYCLE
    shared_bytes = 2 * depth * (pixels + pixels // 64 * tiling.outputs)  # a product has 64 pixels
    l2_bytes = 2 * (depth * tiling.outputs + tiling.halo_pixels * CHUNK_CHANNELS)
    power = _PER_TENSOR_CYCLE * tensor_cycles + _PER_SHARED_BYTE * shared_bytes
    return max(power + _PER_L2_BYTE * l2_bytes, shared_bytes / _SHARED_BYTES_PER_CYCLE)


def cudnn(layer: Layer, limits: DeviceLimits) -> float:
    peak = _FLOPS_PER_CYCLE * limits.sm_count * _CLOCK_UNDER_LOAD * limits.megahertz
    width = max(-(-layer.outputs // _CUDNN_WIDTH_STEP) * _CUDNN_WIDTH_STEP, _CUDNN_NARROWEST)
    time = (
        layer.flops * (width + _CUDNN_EXTRA_WIDTH) / (peak * _CUDNN_SHARE_OF_PEAK * layer.outputs)
    )
    if layer.upsamples:
        return _TO_FOLD + _CUDNN_SLOWDOWN_TRANSPOSED * time
    is_slower = layer.time_taps > 1 and layer.outputs % _CUDNN_WIDTH_FOR_VOLUMES
    return _TO_START_CUDNN + time * (_CUDNN_SLOWDOWN_OF_OTHER_VOLUMES if is_slower else 1)


def norm(elements: int, limits: DeviceLimits) -> float:
    """The norm's own kernel."""
    return 4 * elements / (_BANDWIDTH_REACHED * limits.bytes_per_microsecond)
