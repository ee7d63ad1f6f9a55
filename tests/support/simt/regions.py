"""The memory that a launch may touch: the start, end and writability of each tensor."""

import math

from fused_groupnorm.convolution.variant import OPERAND_DTYPES
from fused_groupnorm.norm.launching.parameters import STREAMS
from fused_groupnorm.norm.planner.constants import STATISTICS_NUMBERS
from fused_groupnorm.norm.planner.plan import partial_bytes
from fused_groupnorm.norm.planner.problem import Gradient, Norm, Stage
from fused_groupnorm.norm.spec.operands import FAMILIES


def of_launch(struct, address, plan):
    """`struct` describes the parameters at `address`. The plan defines the tensors' sizes."""
    parameters = struct.c_type.from_address(address)
    by_first_field = {"sizes": _of_preparation, "scores": _of_weights, "target": _of_strided}
    by_first_field["source"] = _of_doubling
    if hasattr(parameters, "tensors"):
        return _of_norm(parameters, plan)
    extents = by_first_field.get(next(iter(struct.fields)), _of_convolution)(parameters, plan)
    return [(start, start + size, writable) for start, size, writable in extents if start]


def _of_norm(parameters, plan):
    p = plan.problem
    groups, streams = p.samples * p.groups, p.streams
    shards = parameters.tensors.shards if p.stage is Stage.APPLY else 1
    statistics = groups * (STATISTICS_NUMBERS if p.norm is Norm.GROUP else p.spatial)
    sizes = zip(p.padding.sizes, p.padding.margins, strict=True)
    positions = math.prod(size + sum(margins) for size, margins in sizes)
    outputs = p.samples * p.channels * positions if p.is_padded else p.elements
    read = {"input": p.input, "grad_output": p.result, "grad_sum": streams.sum_gradient}
    written = {"grad_input": p.input, "sum": p.input, "grad_residual": streams.residual_gradient}
    read |= {name: getattr(streams, name) for name in STREAMS}
    written |= {"grad_full_scale": streams.full_scale, "grad_full_shift": streams.full_shift}
    extents = {
        **{name: (p.elements * scalar.size, False) for name, scalar in read.items()},
        **{name: (p.elements * scalar.size, True) for name, scalar in written.items()},
        "output": (outputs * p.result.size, True),
        "statistics": (statistics * p.real.size, not p.backward),
        "kept": (p.samples * parameters.tensors.kept_positions * p.channels * p.result.size, True),
        "scratch": (plan.scratch_bytes, True),
        "totals": (shards * groups * partial_bytes(p), p.stage is Stage.REDUCE),
    }
    for family, names in FAMILIES.items():
        size = getattr(p, family).size
        rows = {Gradient.NONE: 0, Gradient.SHARED: 1}.get(getattr(p.gradients, family), p.samples)
        for name in names:
            last_row = (p.samples - 1) * getattr(parameters.geometry, f"{name}_stride", 0)
            extents[name] = (last_row + p.operand_channels) * size, False
            extents[f"grad_{name}"] = rows * p.channels * size, True
    return [
        (start, start + size, writable)
        for name, (size, writable) in extents.items()
        if (start := getattr(parameters.tensors, name))
    ]


def _tables(parameters, packed, plan, writable):
    layer, width = plan.layer, plan.parts * plan.tiling.outputs
    yield packed, 2 * layer.weight_elements // layer.outputs * width, writable
    if parameters.coefficients != parameters.terms:
        yield parameters.coefficients, 12 * layer.samples * layer.channels, writable
    yield parameters.terms, 2 * layer.samples * width, writable
    yield parameters.affine, 8 * width, writable


def _of_preparation(task, plan):
    layer, weight = plan.layer, task.weight
    size_of = {code: dtype.itemsize for dtype, code in OPERAND_DTYPES.items()}
    yield from _tables(task, task.packed, plan, True)
    yield task.moments, 16 * layer.samples * task.sizes.moment_rows * layer.channels, False
    last = (layer.outputs - 1) * weight.output_stride + (layer.channels - 1) * weight.channel_stride
    last += (layer.time_taps - 1) * weight.time_stride + 2 * (
        weight.row_stride + weight.column_stride
    )
    yield weight.data, (last + 1) * size_of[weight.dtype], False
    widths = dict.fromkeys(("bias", "add", "rms_weight", "rms_bias"), layer.outputs)
    widths |= dict.fromkeys(
        ("norm_add", "norm_weight", "norm_bias", "scale", "factor", "shift"), layer.channels
    )
    for name, width in widths.items():
        term = getattr(task, name)
        last = (layer.samples - 1) * term.sample_stride + (width - 1) * term.channel_stride
        yield term.data, (last + 1) * size_of[term.dtype], False


def _of_convolution(parameters, plan):
    layer, geometry = plan.layer, parameters.geometry
    yield from _tables(parameters, parameters.weights, plan, False)
    cached = geometry.front_frames
    for frames, count in (parameters.front, cached), (parameters.input, layer.frames.size - cached):
        last = (layer.samples - 1) * frames.sample_stride + (count - 1) * frames.frame_stride
        yield frames.data, 2 * (last + layer.rows.size * layer.columns.size * layer.channels), False
    size = 2 * layer.result_elements
    yield parameters.residual, size, False
    yield from ((parameters.sum, size, True), (parameters.normalised, size, True))
    yield parameters.kept, size // layer.grid[0] * geometry.kept_frames, True
    yield parameters.moments, 16 * layer.samples * plan.moment_rows * layer.outputs, True


def _of_weights(parameters, shape):
    rows, pitch = math.prod(shape[:-1]), shape[-1]
    yield parameters.scores, 4 * rows * pitch, False
    yield from ((parameters.weights, 2 * rows * pitch, True), (parameters.shares, 4 * rows, True))


def _of_strided(parameters, signatures):
    addresses = parameters.target, *parameters.sources
    for place, (shape, strides, dtype, *_) in enumerate(signatures):
        last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        yield addresses[place], (last + 1) * dtype.itemsize, place == 0


def _of_doubling(parameters, sizes):
    return (parameters.source, sizes[0], False), (parameters.target, sizes[1], True)
