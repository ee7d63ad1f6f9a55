"""Convolutions and norms that hand their work on, so that one kernel can do that of several.

Where a call is too small for our convolution, each of these returns a tensor and does just what the
op that it replaces does. Otherwise a convolution may return a ``Deferred``, which the norm or sum
after it runs with its own terms, and a norm may return a ``Prepared`` for the convolution after it.

``reads`` lists the tensors that an op reads through such an object, for the graph's analyses.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...context import may_launch
from ...convolution import launch
from ...convolution.layer import Layer
from ...convolution.operands import GroupNorm, Load, Results, RmsNorm, Store
from ...jit.errors import KernelError, recover
from ...norm.spec.activations import DEFAULT_NEGATIVE_SLOPE, Activation
from ...norm.spec.form import CLAMPED_RMS, GROUP
from . import conv_ops, copies, norm_ops
from .routes import Geometry, Route, layer_for, plan_for, route_of_norm

_NO_STORE = Store()


class Prepared(NamedTuple):
    """The input of a convolution that our kernel will run."""

    layer: Layer
    load: Load
    as_tensor: Callable[[], Tensor]  # in case that kernel cannot be compiled


class Deferred:
    """A convolution that our kernel will run, once it is known what else to do in its store."""

    def __init__(
        self, input: Prepared, weight: Tensor, bias: Tensor | None, geometry: Geometry
    ) -> None:
        self._operands: Any = input, weight, bias, geometry
        self.layer, tensor = input.layer, input.load.input
        sizes = self.layer.result_sizes[5 - tensor.dim() :]
        self.shape = torch.Size((self.layer.samples, self.layer.outputs, *sizes))
        self.device = tensor.device
        self.result: Tensor | None = None

    def run(self, store: Store, may_overwrite: bool = False) -> Results:
        """If the kernel cannot be compiled, only the sum is returned."""
        if (
            may_overwrite
            and (not store.norm or store.norm.keeps_sum)
            and launch.is_dense(store.residual)
        ):
            store = Store(*store[:4], store.residual)
        (input, weight, bias, geometry), self._operands = self._operands, None  # to free the input
        try:
            plan = plan_for(self.layer, launch.fusion_of(input.load, store), self.device)
            results = launch.convolve(plan, input.load, weight, bias, store)
        except KernelError as error:
            recover(error)
            total = by_pytorch(input.as_tensor(), weight, bias, geometry)
            for term in (store.residual, store.add):
                total = total if term is None else total.add_(term)
            results = Results(total, None, None, None)
        self.result = results.sum
        return results


def convolution(
    input: Tensor | Prepared,
    weight: Tensor,
    bias: Tensor | None,
    geometry: Geometry,
    *,
    pad: tuple[int, ...] = (),
    pad_mode: str = "constant",
    may_defer: bool = False,
    reads: object = None,
) -> Any:
    if not isinstance(input, Prepared):
        layer = layer_for(input.shape, input.device, geometry, pad, pad_mode)
        if not (layer and may_launch()):
            return by_pytorch(_padded(input, pad, pad_mode), weight, bias, geometry)
        input = Prepared(layer, Load(input), functools.partial(_padded, input, pad, pad_mode))
    deferred = Deferred(input, weight, bias, geometry)
    return deferred if may_defer else deferred.run(_NO_STORE).sum


def result_of(convolved: Tensor | Deferred) -> Any:
    """For the other readers of a convolution, after the norm that has run it."""
    return convolved.result if isinstance(convolved, Deferred) else convolved


def summed(
    *,
    input: Any,
    add: Any = None,
    residual: Any = None,
    may_overwrite: bool = False,
    reads: object = None,
) -> Any:
    """``input + residual + add``, where the input may be deferred."""
    if isinstance(input, Deferred):
        return input.run(Store(add, residual), may_overwrite).sum
    return norm_ops.summed(input, add, residual)


def norm(
    *,
    input: Tensor | Deferred,
    reader: Geometry | None = None,
    has_small_terms: bool = True,
    owns_input: bool = True,
    may_overwrite: bool = False,
    reads: object = (),
    **call: Any,
) -> Any:
    """``norm_ops.norm``, whose input may be deferred. Only the ``reader`` takes its output."""
    layer = _layer_of_reader(input, reader, call) if reader else None
    layer = layer if layer and may_launch() else None
    if not isinstance(input, Deferred):
        return _alone(input, layer, call) if layer else norm_ops.norm(input=input, **call)

    kind, wants_sum = call.get("kind", GROUP), call.pop("returns_sum", False)
    options = bool(call.get("pad")), has_small_terms, owns_input
    route = route_of_norm(kind, input.layer, layer, *options, input.device)
    # A norm takes a term without rounding, so the store adds it only where it must.
    is_summed = route is Route.IN_STORE or call.get("residual") is not None
    add, residual = (call.pop(name, None) if is_summed else None for name in ("add", "residual"))
    rms = _rms_norm(call, input.shape[1], wants_sum) if route is Route.IN_STORE else None
    total, moments, output, kept = input.run(
        Store(add, residual, route is Route.ON_LOAD, rms), may_overwrite
    )
    result: Any
    if layer and total is not None and moments is not None:
        load = Load(total, call.get("front"), group_norm_of(call, input.shape[1], moments))
        result = Prepared(layer, load, functools.partial(norm_ops.norm, input=total, **call))
    elif output is not None:
        result = _prepared(output, layer, call) if layer else output
    else:
        assert total is not None
        result = _alone(total, layer, call) if layer else norm_ops.norm(input=total, **call)
        result, _, kept = result if call.get("kept_frames") else (result, None, None)
    if call.get("kept_frames"):
        return result, total if wants_sum else None, kept
    return (result, total) if wants_sum else result


def _layer_of_reader(input: Tensor | Deferred, reader: Geometry, call: Any) -> Layer | None:
    front, shape = call.get("front"), input.shape
    if call.get("may_keep_padding") and call.get("pad") and shape[2] < call["kept_frames"]:
        return None
    padding = call.get("pad", ()), call.get("pad_mode", "constant")
    return layer_for(shape, input.device, reader, *padding, 0 if front is None else front.shape[2])


def _alone(input: Tensor, layer: Layer, call: Any) -> Any:
    """Runs the norm's own kernel, and leaves its padding and cached frames to the reader."""
    unpadded: Any = {**call, "pad": (), "front": None}
    results = norm_ops.norm(input=input, **unpadded)
    if isinstance(results, Tensor):
        return _prepared(results, layer, call)
    return _prepared(results[0], layer, call), *results[1:]


def _prepared(output: Tensor, layer: Layer, call: Any) -> Prepared:
    front, padding = call.get("front"), (call.get("pad", ()), call.get("pad_mode", "constant"))

    def as_tensor() -> Tensor:
        return _padded(output if front is None else copies.joined((front, output), 2), *padding)

    return Prepared(layer, Load(output, front), as_tensor)


def activation_of(call: Any) -> Activation:
    return Activation(call.get("activation"), call.get("negative_slope", DEFAULT_NEGATIVE_SLOPE))


def group_norm_of(call: Any, channels: int, moments: Tensor) -> GroupNorm:
    operands = map(call.get, ("weight", "bias", "scale", "factor", "shift", "add"))
    groups = call.get("num_groups") or channels
    return GroupNorm(moments, groups, float(call["eps"]), activation_of(call), *operands)


def _rms_norm(call: Any, channels: int, keeps_sum: bool) -> RmsNorm:
    weight, bias = (None if t is None else t.flatten() for t in map(call.get, ("weight", "bias")))
    gain = 1.0 if call.get("length") is None else call["length"] / math.sqrt(channels)
    options = float(call["eps"]), call["kind"] == CLAMPED_RMS, activation_of(call)
    return RmsNorm(*options, weight, bias, gain, keeps_sum, call.get("kept_frames", 0))


def _padded(input: Tensor, pad: tuple[int, ...], pad_mode: str) -> Tensor:
    return copies.padded(input, pad, pad_mode, None) if pad else input


def by_pytorch(input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    _, time_taps, upsamples, padding, _ = geometry
    if input.dim() == 4:
        if upsamples:
            return conv_ops.upsampling_convolution(input, weight, bias)
        return torch.conv2d(input, conv_ops.laid_out_weight(weight, input), bias, 1, padding[1:])
    if upsamples:
        crop = 2 - padding[0], 3 - 2 * padding[1], 3 - 2 * padding[2]
        folded = conv_ops.upsampling_weight(weight)
        return torch.conv_transpose3d(input, folded, bias, (1, 2, 2), crop)
    if time_taps == 1 and padding[0] == 0 and input.shape[2] == 1:
        return conv_ops.frame_convolution(input, weight, bias, padding=padding)
    return torch.conv3d(input, conv_ops.laid_out_weight(weight, input), bias, 1, padding)
