"""Chooses a layer's tiling, and whether our kernel beats cuDNN at it. It imports no PyTorch."""

from collections.abc import Iterator

from ..jit.limits import DeviceLimits
from .layer import FEW_OUTPUTS, Layer
from .plan import Fusion, Plan, Tiling

_SQUARES = {128: (2,), 96: (3, 2), 64: (4,), 32: (4,), FEW_OUTPUTS: (4,)}  # by a part's outputs
_INPUT_SLOTS, _MOST_WEIGHT_SLOTS = 3, 12


def tilings(layer: Layer, fusion: Fusion, limits: DeviceLimits) -> Iterator[Tiling]:
    for outputs, choices in _SQUARES.items():
        if outputs == FEW_OUTPUTS:
            fits = layer.outputs <= outputs and not fusion.normalises_result
        else:
            fits = layer.outputs % outputs == 0
            fits = fits and (layer.outputs == outputs or not fusion.normalises_result)
        for squares in choices if fits else ():
            loading = 6 if outputs == FEW_OUTPUTS else 4 if fusion.normalises_input else 3
            for taps in (2 if layer.upsamples else 3, 1):
                for slots in range(_MOST_WEIGHT_SLOTS, 2, -1):
                    tiling = Tiling(outputs, squares, loading, _INPUT_SLOTS, slots, taps)
                    if tiling.shared_bytes <= limits.shared_per_block:
                        yield tiling
                        break


def best_plan(layer: Layer, fusion: Fusion, limits: DeviceLimits) -> Plan:
    return Plan(layer, next(tilings(layer, fusion, limits)), limits.sm_count)


def pays(layer: Layer, limits: DeviceLimits) -> bool:
    return layer.flops > 2e10 or layer.input_elements > 2**25


def pays_on_load(layer: Layer, limits: DeviceLimits) -> bool:
    return True


def pays_in_store(layer: Layer, limits: DeviceLimits) -> bool:
    return any(tilings(layer, Fusion(normalises_result=True), limits))
