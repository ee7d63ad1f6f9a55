"""Has our convolution kernel compute a strip, with the norm before it and the sum after it."""

import functools
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Node

from ...convolution import launch
from ...convolution.layer import FEW_OUTPUTS, SIDE, Axis, Layer
from ...convolution.operands import GroupNorm, Load, Store
from ...convolution.plan import Fusion, Plan
from ...jit import devices
from ...jit.errors import KernelError, recover
from ...jit.precompile import load_kernels
from ..analysis.calls import name_of
from ..analysis.norm_call import NormCall
from ..analysis.sums import is_residual_sum, sides_of
from ..analysis.values import known
from ..ops import routes
from ..ops.chained_ops import group_norm_of
from ..ops.routes import Route
from ..own_convolutions import OwnConvolution, own_convolution, takes_terms_of
from ..program import only_reader
from .examples import Examples
from .locality import Local, Window, is_group_norm

_STRIPS_REMEMBERED = 4096


class Fused(NamedTuple):
    """Stands for a convolution, or for the sum that it is the last side of."""

    own: OwnConvolution
    plan: Plan  # of the whole layer
    input: Node  # the norm's, if there is one
    norm: Node | None
    residual: Node | None

    @property
    def operands(self) -> list[Node]:
        """What it reads whole."""
        of_norm = self.norm.all_input_nodes if self.norm else []
        return [x for x in (self.own.weight, self.own.bias, *of_norm) if x and x is not self.input]

    def can_write_in_place(self, height: int) -> bool:
        """Whether strips of this height are dense parts of a channels-last tensor."""
        layer = self.plan.layer
        is_one_frame = layer.samples == layer.grid[0] == 1 and not (layer.upsamples and height % 2)
        return layer.outputs > FEW_OUTPUTS and (is_one_frame or height >= layer.result_sizes[1])

    def rows_of_input(self, start: int, end: int) -> tuple[int, int]:
        return _strip_of(self.plan, start, end)[1]

    def run(
        self, start: int, end: int, load: Load, weight: Tensor, bias: Any, store: Store
    ) -> Tensor:
        """The input has the rows that ``rows_of_input`` names."""
        plan = _strip_of(self.plan, start, end)[0]
        result = launch.convolve(plan, load, weight, bias, store).sum
        assert result is not None
        return result.narrow(-2, start % 2, end - start) if plan.layer.upsamples else result


@functools.lru_cache(_STRIPS_REMEMBERED)
def _strip_of(whole: Plan, start: int, end: int) -> tuple[Plan, tuple[int, int]]:
    """The plan for these rows of the result, and the rows of the input that it takes."""
    layer, shift = whole.layer, whole.layer.upsamples
    top, bottom, padding = start >> shift, -(-end >> shift), layer.rows.before
    first, last = Window(before=padding, after=max(2 - padding, 0)).around(
        top, bottom, layer.rows.size
    )
    before = first - top + padding
    rows = Axis(last - first, before, bottom - top + SIDE - 1 - (last - first) - before)
    return whole._replace(layer=layer._replace(rows=rows)), (first, last)


def fused_forms(
    local: dict[Node, Local], examples: Examples, whole: set[Node]
) -> dict[Node, Fused]:
    """By the node whose result they give. The nodes in ``whole`` must be computed as they are."""
    found: dict[Node, Fused] = {}
    for conv, form in local.items():
        own = own_convolution(conv) if name_of(conv).startswith("conv") else None
        if own is None or form.dim != examples[conv].dim() - 2:
            continue
        input, geometry = examples[own.input], own.geometry(True, True)
        if (layer := routes.layer_for(input.shape, input.device, geometry)) is None:
            continue
        norm = (
            own.input if own.input in local and _may_load(own.input, conv, layer, local) else None
        )
        norm = None if norm in whole else norm
        fusion = Fusion(True, NormCall.of(norm).activation) if norm else Fusion()
        source = NormCall.of(norm).input if norm else own.input
        fused = Fused(own, routes.plan_for(layer, fusion, input.device), source, norm, None)
        total = only_reader(conv)
        if (
            total
            and total not in found
            and _may_store(total, conv, layer, local)
            and conv not in whole
        ):
            (residual,) = (side for side in sides_of(total) if side is not conv)
            found[total] = fused._replace(residual=residual)
        else:
            found[conv] = fused
    return found if _compile(found, examples) else {}


def _may_load(norm: Node, conv: Node, layer: Layer, local: dict[Node, Local]) -> bool:
    if (
        not is_group_norm(norm)
        or only_reader(norm) is not conv
        or local[norm].dim != local[conv].dim
    ):
        return False
    call = NormCall.of(norm)
    options = False, takes_terms_of(call), True, known(call.input).device
    return routes.route_of_norm(call.kind, layer, layer, *options) is Route.ON_LOAD


def _may_store(total: Node, conv: Node, layer: Layer, local: dict[Node, Local]) -> bool:
    fits = total in local and is_residual_sum(total) and local[total].dim == local[conv].dim
    has_one_dtype = fits and len({known(side).dtype for side in sides_of(total)}) == 1
    return has_one_dtype and layer.outputs > FEW_OUTPUTS and not layer.upsamples


def _compile(found: dict[Node, Fused], examples: Examples) -> bool:
    kinds = {
        (fused.plan, examples[node].dtype, examples[node].device) for node, fused in found.items()
    }
    try:
        for device in {device for *_, device in kinds}:
            launches = (each for plan, dtype, _ in kinds for each in launch.launches(plan, dtype))
            load_kernels(launches, devices.open_device(device))
    except KernelError as error:
        recover(error)
        return False
    return True


def norm_on_load(call: dict[str, Any], group_moments: Tensor, channels: int) -> GroupNorm:
    """Takes the norm's keywords, and its strips' moments as ``[strips, N, groups, 4]``."""
    groups = group_moments.shape[2]
    # Giving each channel its whole group's moments scales all sums alike.
    moments = group_moments.transpose(0, 1).repeat_interleave(channels // groups, 2)
    moments[..., 2].mul_(moments[..., 0])
    return group_norm_of(call, channels, moments.contiguous())
