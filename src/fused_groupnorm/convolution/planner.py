"""Chooses a layer's tiling, and which work is worth giving to our kernel."""

from collections.abc import Iterator

from ..jit.limits import DeviceLimits
from . import cost
from .layer import FEW_OUTPUTS, Layer
from .plan import Fusion, Plan, Tiling

# For each width of a part, as many squares as the registers hold sums for, or fewer.
_SQUARES = {128: (2,), 96: (3, 2), 64: (4, 2), 32: (4,), FEW_OUTPUTS: (4,)}
_FEWEST_WEIGHT_SLOTS, _MOST_WEIGHT_SLOTS = 3, 6
_SHORTEST = 40.0  # microseconds. Below it the host sets the pace, and a kernel's build is wasted
# A norm between two of our convolutions saves its pass, less what it costs inside them.
_SHARE_OF_SAVED_PASS = 0.4
_PLAIN = Fusion()


def tilings(layer: Layer, fusion: Fusion, limits: DeviceLimits) -> Iterator[Tiling]:
    # Normalising needs a slot of its own, between the two that load and the one that is multiplied.
    choices_of_slots = (4,) if fusion.normalises_input else (4, 3)
    for outputs, choices in _SQUARES.items():
        if outputs == FEW_OUTPUTS:
            fits = layer.outputs <= outputs and not fusion.normalises_result
        else:
            fits = layer.outputs % outputs == 0
            fits = fits and (layer.outputs == outputs or not fusion.normalises_result)
        loading = (6 if outputs == FEW_OUTPUTS else 4) if fusion.normalises_input else 3
        for squares in choices if fits else ():
            options = (
                Tiling(outputs, squares, loading, input_slots, weight_slots, layer.side)
                for input_slots in choices_of_slots
                for weight_slots in range(_MOST_WEIGHT_SLOTS, _FEWEST_WEIGHT_SLOTS - 1, -1)
            )
            yield from [t for t in options if t.shared_bytes <= limits.shared_per_block][:1]


def best_plan(layer: Layer, fusion: Fusion, limits: DeviceLimits) -> Plan:
    plans = (Plan(layer, tiling, limits.sm_count) for tiling in tilings(layer, fusion, limits))
    return min(plans, key=lambda plan: cost.ours(plan, fusion, limits))


def pays(layer: Layer, norm_before: bool, norm_after: bool, limits: DeviceLimits) -> bool:
    """Whether our kernel beats cuDNN, given the norms that it might take on."""
    theirs = cost.cudnn(layer, limits)
    beside = norm_before * layer.input_elements + norm_after * layer.result_elements
    saved = _SHARE_OF_SAVED_PASS * cost.norm(beside, limits)
    return theirs >= _SHORTEST and _time(layer, _PLAIN, limits) < theirs + saved


def pays_on_load(layer: Layer, limits: DeviceLimits) -> bool:
    """Whether GroupNorm costs less inside the convolution after it than in its own kernel."""
    extra = _time(layer, Fusion(normalises_input=True), limits) - _time(layer, _PLAIN, limits)
    return extra < cost.norm(layer.input_elements, limits)


def pays_in_store(layer: Layer, limits: DeviceLimits) -> bool:
    """The same for the RMS norm and the convolution before it, whose block needs all channels."""
    fusion = Fusion(normalises_result=True)
    if not any(tilings(layer, fusion, limits)):
        return False
    extra = _time(layer, fusion, limits) - _time(layer, _PLAIN, limits)
    return extra < cost.norm(layer.result_elements, limits)


def _time(layer: Layer, fusion: Fusion, limits: DeviceLimits) -> float:
    return cost.ours(best_plan(layer, fusion, limits), fusion, limits)
