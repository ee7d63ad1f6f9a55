"""From tensors to the two launches of a convolution."""

import functools
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from ..jit import devices
from ..jit.allocation import allocator
from ..jit.kernel import KernelLaunch, Start
from ..jit.library import ParameterBuffer
from ..jit.limits import WARP_SIZE
from ..norm.spec.form import PAD_MODES
from ..norm.spec.layout import CHANNELS_LAST
from . import variant
from .layer import FEW_OUTPUTS, SIDE, Axis, Layer
from .operands import Load, Results, Store
from .plan import BLOCK_THREADS, SLICE_CHANNELS, VECTOR_BYTES, Fusion, Plan
from .variant import OPERAND_DTYPES, PREPARING_THREADS

_FLOAT_BYTES = 4
_NUMBERS_IN_MOMENTS, _COEFFICIENTS, _BYTES_FOR_A_WARPS_SUMS = 4, 3, 24
_SMALLEST_FLOAT = 2.0**-126
_LAUNCHERS_REMEMBERED = 1024
_ABSENT = variant.PerChannel(data=0, sample_stride=0, channel_stride=0, dtype=0)
_NO_FRAMES = variant.Frames(data=0, sample_stride=0, frame_stride=0)

_preparation_buffer = ParameterBuffer(variant.Preparation)
_convolution_buffer = ParameterBuffer(variant.Parameters)


def convolve(plan: Plan, load: Load, weight: Tensor, bias: Tensor | None, store: Store) -> Results:
    """Runs the formula of operands.py, with a plan for ``fusion_of`` these operands.

    Raises KernelError if a kernel cannot be compiled.
    """
    assert plan.layer.outputs > FEW_OUTPUTS or store.residual is None
    input, groups = load.input, load.norm.groups if load.norm else 0
    launcher = _launcher(plan, input.dtype, input.device, groups)
    return launcher.run(load, weight, bias, store)


def fusion_of(load: Load, store: Store) -> Fusion:
    before, after = load.norm, store.norm
    return Fusion(
        before is not None,
        before.activation.name if before else None,
        store.gathers_moments,
        after is not None,
        after.activation.name if after else None,
    )


def launches(plan: Plan, dtype: torch.dtype, groups: int = 0) -> tuple[KernelLaunch, KernelLaunch]:
    """The preparation and the convolution."""
    blocks = plan.layer.samples * groups + _term_blocks(plan)
    blocks += -(-_packed_elements(plan) // (SLICE_CHANNELS * PREPARING_THREADS))
    table_bytes = PREPARING_THREADS // WARP_SIZE * _BYTES_FOR_A_WARPS_SUMS
    preparation = variant.PreparationVariant(dtype), blocks, PREPARING_THREADS, table_bytes
    kernel = variant.ConvolutionVariant(dtype, plan.tiling)
    grid = plan.parts * plan.blocks_per_part, BLOCK_THREADS, plan.tiling.shared_bytes
    return KernelLaunch(*preparation, dependent=True), KernelLaunch(kernel, *grid, dependent=True)


class _Launcher:
    """All that calls of one plan have in common."""

    def __init__(self, plan: Plan, dtype: torch.dtype, device: torch.device, groups: int) -> None:
        self._plan, self._dtype, self._groups = plan, dtype, groups
        self._device, self._allocate = devices.open_device(device), allocator(device)
        self._launches = launches(plan, dtype, groups)
        self._starts: dict[Hashable, list[Start]] = {}  # by stream
        self._geometry = functools.cache(functools.partial(_geometry, plan))
        self._sizes = functools.cache(functools.partial(_sizes, plan, groups))
        layer, width = plan.layer, plan.parts * plan.tiling.outputs
        self._frames, self._layout = (
            layer.grid[0],
            functools.cache(functools.partial(_layout, layer)),
        )
        shape = layer.samples, plan.moment_rows, layer.outputs * _NUMBERS_IN_MOMENTS
        self._moments_layout = shape, (shape[1] * shape[2], shape[2], 1)
        # One allocation holds the packed weights, and then three small tables.
        self._coefficients = _packed_elements(plan) * dtype.itemsize
        coefficients = _COEFFICIENTS * layer.samples * layer.channels if groups else 0
        self._terms = self._coefficients + coefficients * _FLOAT_BYTES
        self._affine = self._terms + layer.samples * width * dtype.itemsize
        self._scratch_bytes = self._affine + 2 * width * _FLOAT_BYTES

    def run(self, load: Load, weight: Tensor, bias: Tensor | None, store: Store) -> Results:
        stream = self._device.current_stream()
        if stream not in self._starts:
            self._starts[stream] = [self._device.bind(each, self._plan) for each in self._launches]
        prepare, convolve = self._starts[stream]
        before, after, rank = load.norm, store.norm, load.input.dim()
        input = _with_dense_frames(load.input)
        front = None if load.front is None else _with_dense_frames(load.front)
        residual = None if store.residual is None else _dense(store.residual)
        scratch = self._allocate((self._scratch_bytes,), (1,), torch.uint8)
        tables = scratch.data_ptr()

        memory, pointers = _preparation_buffer.memory_and_pointers
        memory.raw = variant.Preparation(
            sizes=self._sizes(before.moments.shape[1] if before else 0),
            weight=_weight(weight),
            bias=_per_channel(bias),
            add=_term(store.add, rank),
            rms_weight=_per_channel(after.weight if after else None),
            rms_bias=_per_channel(after.bias if after else None),
            norm_add=_term(before.add if before else None, rank),
            norm_weight=_per_channel(before.weight if before else None),
            norm_bias=_per_channel(before.bias if before else None),
            scale=_term(before.scale if before else None, rank),
            factor=_term(before.factor if before else None, rank),
            shift=_term(before.shift if before else None, rank),
            moments=before.moments.data_ptr() if before else 0,
            eps=before.eps if before else 0.0,
            rms_gain=after.gain if after else 1.0,
            packed=tables,
            coefficients=tables + self._coefficients,
            terms=tables + self._terms,
            affine=tables + self._affine,
        )
        prepare(pointers)

        results = self._new_results(store, rank)
        kept = None if results.kept is results.normalised else results.kept
        eps, outputs = after.eps if after else 0.0, self._plan.layer.outputs
        clamps = bool(after and after.clamps)
        memory, pointers = _convolution_buffer.memory_and_pointers
        memory.raw = variant.Parameters(
            geometry=self._geometry(_frames_in(front), _frames_in(kept)),
            input=_frames(input),
            front=_frames(front),
            weights=tables,
            coefficients=tables + self._coefficients,
            terms=tables + self._terms,
            affine=tables + self._affine,
            residual=_address(residual),
            sum=_address(results.sum),
            moments=_address(results.moments),
            normalised=_address(results.normalised),
            kept=_address(kept),
            load_slope=before.activation.negative_slope if before else 0.0,
            store_slope=after.activation.negative_slope if after else 0.0,
            eps=0.0 if clamps else eps,
            least=max(eps, 0.0) ** 2 / outputs + _SMALLEST_FLOAT if clamps else -torch.inf,
        )
        convolve(pointers)
        return results

    def _new_results(self, store: Store, rank: int) -> Results:
        norm, frames, allocate = store.norm, self._frames, self._allocate
        total, moments, normalised, kept = store.target, None, None, None
        if total is None and (not norm or norm.keeps_sum):
            total = allocate(*self._layout(rank, frames), self._dtype)
        if store.gathers_moments:
            moments = allocate(*self._moments_layout, torch.float32)
        if norm:
            normalised = allocate(*self._layout(rank, frames), self._dtype)
            if norm.kept_frames >= frames:
                kept = normalised
            elif norm.kept_frames:
                kept = allocate(*self._layout(rank, norm.kept_frames), self._dtype)
        return Results(total, moments, normalised, kept)


_launcher = functools.lru_cache(_LAUNCHERS_REMEMBERED)(_Launcher)
forget_launchers = _launcher.cache_clear


def _layout(layer: Layer, rank: int, frames: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shape and strides of some frames of the result."""
    _, rows, columns = layer.result_sizes
    row, frame = columns * layer.outputs, rows * columns * layer.outputs
    shape = layer.samples, layer.outputs, *(frames, rows, columns)[5 - rank :]
    return shape, (frames * frame, 1, *(frame, row, layer.outputs)[5 - rank :])


def _packed_elements(plan: Plan) -> int:
    return plan.layer.weight_elements // plan.layer.outputs * plan.parts * plan.tiling.outputs


def _term_blocks(plan: Plan) -> int:
    return -(-plan.layer.samples * plan.parts * plan.tiling.outputs // PREPARING_THREADS)


def _geometry(plan: Plan, front_frames: int, kept_frames: int) -> bytes:
    def packed(axis: Axis, taps: int) -> bytes:
        start, mode = -axis.before % 2**32, PAD_MODES.index(axis.pad_mode)
        return variant.Axis(size=axis.size, start=start, results=axis.results(taps), pad_mode=mode)

    layer = plan.layer
    of_plan = "parts", "steps", "tiles", "tiles_in_sample", "tiles_down", "tiles_across"
    return variant.Geometry(
        frames=packed(layer.frames, layer.time_taps),
        rows=packed(layer.rows, SIDE),
        columns=packed(layer.columns, SIDE),
        front_frames=front_frames,
        kept_frames=kept_frames,
        **{name: getattr(layer, name) for name in ("channels", "outputs", "time_taps")},
        **{name: getattr(plan, name) for name in of_plan},
    )


def _sizes(plan: Plan, groups: int, moment_rows: int) -> bytes:
    of_layer = "samples", "channels", "outputs", "time_taps", "upsamples"
    return variant.Sizes(
        parts=plan.parts,
        outputs_in_part=plan.tiling.outputs,
        term_blocks=_term_blocks(plan),
        groups=groups,
        moment_rows=moment_rows,
        **{name: getattr(plan.layer, name) for name in of_layer},
    )


def is_dense(tensor: Any) -> bool:
    """Whether it is channels-last and aligned, as the kernel's residual and results are."""
    is_in_order = tensor.is_contiguous(memory_format=CHANNELS_LAST[tensor.dim()])
    return bool(is_in_order and tensor.data_ptr() % VECTOR_BYTES == 0 and not tensor.is_neg())


def _dense(tensor: Tensor) -> Tensor:
    return tensor if is_dense(tensor) else tensor.clone(memory_format=CHANNELS_LAST[tensor.dim()])


def _with_dense_frames(tensor: Tensor) -> Tensor:
    """Like ``_dense``, but frames and samples may lie anywhere, as in a slice of a video."""
    shape, strides = tensor.shape, tensor.stride()
    fits = (
        (strides[1], strides[-1], strides[-2]) == (1, shape[1], shape[-1] * shape[1])
        and (strides[0] | strides[2]) % SLICE_CHANNELS == 0
        and tensor.data_ptr() % VECTOR_BYTES == 0
        and not tensor.is_neg()
    )
    return tensor if fits else _dense(tensor)


def _frames(tensor: Tensor | None) -> bytes:
    if tensor is None:
        return _NO_FRAMES
    samples, _, frames, *_ = tensor.stride()  # an image's only frame is frame 0
    return variant.Frames.in_order(tensor.data_ptr(), samples, frames)


def _frames_in(volumes: Tensor | None) -> int:
    return 0 if volumes is None else volumes.shape[2]


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _weight(weight: Tensor) -> bytes:
    strides, dtype = weight.stride(), OPERAND_DTYPES[weight.dtype]
    return variant.Weight.in_order(weight.data_ptr(), *strides[:3], *strides[-2:], dtype)


def _per_channel(values: Tensor | None) -> bytes:
    """Describes a tensor of shape ``[C]``."""
    if values is None:
        return _ABSENT
    dtype = OPERAND_DTYPES[values.dtype]
    return variant.PerChannel.in_order(values.data_ptr(), 0, values.stride(0), dtype)


def _term(term: Tensor | None, rank: int) -> bytes:
    """Describes a tensor that broadcasts to ``[N, C, 1, ...]`` of this rank."""
    if term is None:
        return _ABSENT
    shape, strides, missing = term.shape, term.stride(), rank - term.dim()
    samples = strides[0] if not missing and shape[0] > 1 else 0
    channels = strides[1 - missing] if missing < 2 and shape[1 - missing] > 1 else 0
    return variant.PerChannel.in_order(
        term.data_ptr(), samples, channels, OPERAND_DTYPES[term.dtype]
    )
