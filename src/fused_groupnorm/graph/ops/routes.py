"""Which convolutions of a call get our kernel, and where each norm between two of them runs.

One graph serves every size, so its ops ask here in each call. So does the warm-up.
"""

import enum
import functools
from collections.abc import Sequence

import torch

from ...convolution import planner
from ...convolution.layer import Axis, Layer
from ...convolution.plan import Fusion, Plan
from ...jit import devices
from ...norm.spec.form import GROUP

# Output channels, taps in time, whether it upsamples, its own zeros in time, height and width, and
# whether a norm comes before it and after it. It is a plain tuple, which costs a graph nothing.
Geometry = tuple[int, int, bool, tuple[int, int, int], tuple[bool, bool]]

_REMEMBERED = 4096


class Route(enum.Enum):
    ALONE = enum.auto()  # in the norm's own kernel
    ON_LOAD = enum.auto()  # of the convolution after it
    IN_STORE = enum.auto()  # of the convolution before it


@functools.lru_cache(_REMEMBERED)
def layer_for(
    shape: Sequence[int],
    device: torch.device,
    geometry: Geometry,
    pad: tuple[int, ...] = (),
    pad_mode: str = "constant",
    front_frames: int = 0,
) -> Layer | None:
    """The convolution of a tensor with these frames and padding, if our kernel should run it."""
    outputs, time_taps, upsamples, own, norms = geometry
    sizes = (shape[2] + front_frames if len(shape) == 5 else 1), *shape[-2:]
    amounts = *pad, *(0,) * (6 - len(pad))
    axes = []
    for size, zeros, before, after in zip(sizes, own, amounts[4::-2], amounts[5::-2], strict=True):
        is_padded = bool(before or after)
        if zeros and is_padded and (pad_mode != "constant" or min(before, after) < 0):
            return None
        axes.append(
            Axis(size, before + zeros, after + zeros, pad_mode if is_padded else "constant")
        )
    frames, rows, columns = axes
    layer = Layer(shape[0], shape[1], outputs, frames, rows, columns, time_taps, upsamples)
    limits = devices.open_device(device).limits
    return layer if layer.is_supported and planner.pays(layer, *norms, limits) else None


@functools.lru_cache(_REMEMBERED)
def route_of_norm(
    kind: str,
    writer: Layer | None,
    reader: Layer | None,
    is_padded: bool,
    has_small_terms: bool,
    owns_input: bool,
    device: torch.device,
) -> Route:
    """``owns_input`` says that nothing else reads what the writer computes."""
    if writer is None or not has_small_terms:
        return Route.ALONE
    limits = devices.open_device(device).limits
    if kind == GROUP:
        pays = reader is not None and planner.pays_on_load(reader, limits)
        return Route.ON_LOAD if pays else Route.ALONE
    fits = owns_input and (reader is not None or not is_padded)
    return Route.IN_STORE if fits and planner.pays_in_store(writer, limits) else Route.ALONE


@functools.lru_cache(_REMEMBERED)
def plan_for(layer: Layer, fusion: Fusion, device: torch.device) -> Plan:
    return planner.best_plan(layer, fusion, devices.open_device(device).limits)


def forget_routes() -> None:
    for cached in (layer_for, route_of_norm, plan_for):
        cached.cache_clear()
