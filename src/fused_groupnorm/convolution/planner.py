"""Chooses a layer's tiling, and which work is worth giving to our kernel."""

from ..jit.limits import DeviceLimits
from . import cost
from .layer import FEW_OUTPUTS, Layer
from .plan import PART_WIDTHS, Fusion, Plan, Tiling

_SHORTEST = 80.0  # microseconds. Below it the host sets the pace, and ours takes it longer
# A norm between two of our convolutions saves its pass, less what it costs inside them.
_SHARE_OF_SAVED_PASS = 0.4
_MARGIN = 0.8  # for the error of a difference between two estimates
_PLAIN = Fusion()


def plans(layer: Layer, fusion: Fusion, sm_count: int) -> list[Plan]:
    if layer.outputs <= FEW_OUTPUTS:
        widths = [] if fusion.gathers_moments or fusion.normalises_result else [FEW_OUTPUTS]
    else:
        widths = [width for width in PART_WIDTHS[:-1] if layer.outputs % width == 0]
    if fusion.normalises_result:  # which needs all channels of a pixel
        widths = [width for width in widths if width == layer.outputs]
    return [Plan(layer, Tiling(width, layer.upsamples, fusion), sm_count) for width in widths]


def best_plan(layer: Layer, fusion: Fusion, limits: DeviceLimits) -> Plan:
    return min(plans(layer, fusion, limits.sm_count), key=lambda plan: cost.ours(plan, limits))


def pays(layer: Layer, norm_before: bool, norm_after: bool, limits: DeviceLimits) -> bool:
    """Whether our kernel beats cuDNN, given the norms that it might take on."""
    theirs = cost.cudnn(layer, limits)
    beside = norm_before * layer.input_elements + norm_after * layer.result_elements
    saved = _SHARE_OF_SAVED_PASS * cost.norm(beside, limits)
    return theirs >= _SHORTEST and _time(layer, _PLAIN, limits) < theirs + saved


def pays_on_load(layer: Layer, limits: DeviceLimits) -> bool:
    """Whether GroupNorm costs less inside the convolution after it than in its own kernel."""
    extra = _time(layer, Fusion(normalises_input=True), limits) - _time(layer, _PLAIN, limits)
    return extra < _MARGIN * cost.norm(layer.input_elements, limits)


def pays_in_store(layer: Layer, limits: DeviceLimits) -> bool:
    """The same for the RMS norm and the convolution before it."""
    fusion = Fusion(normalises_result=True)
    if not plans(layer, fusion, limits.sm_count):
        return False
    extra = _time(layer, fusion, limits) - _time(layer, _PLAIN, limits)
    return extra < _MARGIN * cost.norm(layer.result_elements, limits)


def _time(layer: Layer, fusion: Fusion, limits: DeviceLimits) -> float:
    return cost.ours(best_plan(layer, fusion, limits), limits)
