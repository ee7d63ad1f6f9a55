"""The norm's kernels, as a rewritten graph calls them."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import functional
from ...context import is_autocast, is_plain_eager
from ...jit.errors import KernelError
from ...norm.execution.dispatch import look_up
from ...norm.execution.forms import run_form, run_on_sum
from ...norm.spec.activations import DEFAULT_NEGATIVE_SLOPE, Activation
from ...norm.spec.dtypes import real_dtype, sum_dtype
from ...norm.spec.form import GROUP, PLAIN, UNSET, Form
from ...norm.spec.operands import TERMS, Operands, given
from ...strided.launch import has_written
from . import coarse_terms
from .autograd_ops import reordered
from .copies import cloned
from .orders import channels_last, strides_in

FEWEST_TO_SUM = 2**23  # elements. Below it, our call's host time outweighs the gain
_VOLUMES = channels_last(5)


def norm(
    *,
    input: Tensor,
    eps: float,
    out_dtype: torch.dtype,
    kind: str = GROUP,
    num_groups: int | None = None,
    length: float | None = None,
    residual: Tensor | None = None,
    add: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    factor: Tensor | None = None,
    shift: Tensor | None = None,
    term_upsampling: str | None = None,
    activation: str | None = None,
    negative_slope: float = DEFAULT_NEGATIVE_SLOPE,
    slope: Tensor | None = None,
    front: Tensor | None = None,
    pad: Sequence[int] = (),
    pad_mode: str = "constant",
    returns_sum: bool = False,
    kept_frames: int = 0,
    may_keep_padding: bool = False,
    summed_term: Tensor | None = None,
) -> Any:
    """Runs a ``NormCall``, which has the formula."""
    operands = input, weight, bias, add, scale, shift, factor, residual, slope
    groups = input.shape[1] if num_groups is None else num_groups
    options = groups, eps, (activation, negative_slope), out_dtype
    is_sequence = input.dim() == 3
    is_plain = not (pad or is_sequence or kept_frames or returns_sum or term_upsampling)
    if is_plain and residual is None and kind == GROUP:
        return functional.run(operands, *options)

    named, form = Operands(*operands), PLAIN
    if pad or is_sequence or kind != GROUP:
        named, form = kernel_arguments(named, kind, length, pad, pad_mode, front)
    results: tuple[Tensor, Tensor | None, Tensor | None] | None = None
    if term_upsampling:
        results = _with_coarse_terms(named, options, form, term_upsampling)
    elif returns_sum and residual is None:
        results = *run_on_sum(functional.run, named, *options, form, summed_term), None
    elif kept_frames and (kept_frames < input.shape[2] or pad):
        results = _keeping_frames(named, options, form, returns_sum, kept_frames, may_keep_padding)
    output, total, kept = results or (
        *run_form(functional.run, named, *options, form, returns_sum),
        None,
    )
    if is_sequence and output.dim() > input.dim():
        output, total = output.squeeze(-1), None if total is None else total.squeeze(-1)
    if front is not None:
        zeros = pad[-2]
        cached = front[:, :, -zeros:] if zeros < 0 else front
        output.narrow(2, max(zeros, 0), cached.shape[2]).copy_(cached)
    if not kept_frames:
        return (output, total) if returns_sum else output
    if kept is None:
        count = min(kept_frames, (output if may_keep_padding else input).shape[2])
        is_whole = count == output.shape[2]  # as for a single image, which then copies nothing
        kept = reordered(output, _VOLUMES) if is_whole else cloned(output[:, :, -count:], _VOLUMES)
    return output, total, kept


def _with_coarse_terms(
    operands: Operands, options: Any, form: Form, upsampling: str
) -> tuple[Tensor, Tensor | None, None]:
    groups, eps, asked, dtype = options
    activation, total = Activation(*asked), None
    if repeats := coarse_terms.repeats_for(operands, activation, form):
        if (residual := operands.residual) is not None:
            total = summed(operands.input, operands.add, residual)
            operands = operands._replace(input=total, residual=None, add=None)
        arguments = operands, repeats, groups, eps, activation, dtype, form
        if (output := coarse_terms.modulated_norm(*arguments)) is not None:
            return output, total, None
    operands = coarse_terms.at_full_size(operands, upsampling)
    output, own = run_form(functional.run, operands, groups, eps, asked, dtype, form)
    return output, own if total is None else total, None


def _keeping_frames(
    operands: Operands,
    options: Any,
    form: Form,
    keeps_sum: bool,
    frames: int,
    may_keep_padding: bool,
) -> tuple[Tensor, Tensor | None, Tensor] | None:
    """The output, the sum and the last frames, if one kernel can write them all."""
    input, (groups, eps, activation, dtype) = operands.input, options
    if not is_plain_eager() or (may_keep_padding and frames > input.shape[2]):
        return None
    call = look_up(operands, groups, activation, dtype, is_autocast(input), form_that_keeps(form))
    if call is None or call.kernels is None or not call.kernels.problem.channels_last:
        return None
    shape = *input.shape[:2], min(frames, input.shape[2]), *input.shape[3:]
    kept = input.new_empty_strided(shape, strides_in(_VOLUMES, shape), dtype=dtype)
    total = call.new_sum() if keeps_sum else None
    try:
        return call.kernels.forward(operands, float(eps), None, None, total, kept), total, kept
    except KernelError as error:
        call.give_up(error)
        return None


def form_that_keeps(form: Form) -> Form:
    """Only a padded store can keep frames, so this pads by nothing if it has to."""
    return form if any(form.pad) else Form((0,) * 6, UNSET, form.norm)


def kernel_arguments(
    operands: Operands,
    kind: str,
    length: float | None,
    pad: Sequence[int],
    pad_mode: str,
    front: Tensor | None,
) -> tuple[Operands, Form]:
    input = operands.input
    if kind != GROUP:
        operands = _with_rms_parameters(operands, length)
    if front is not None:
        pad_mode = pad_mode if pad[-2] > 0 else UNSET
        pad = *pad[:-2], pad[-2] + front.shape[2], 0
    if input.dim() == 3 and input.stride(1) == 1:  # channels-last, which needs a fourth dimension
        large = given(operands, ("input", "residual", *TERMS))
        operands = operands._replace(**{name: t.unsqueeze(-1) for name, t in large.items()})
        pad = (0, 0, *pad) if pad else pad
    return operands, Form(tuple(pad), pad_mode, kind)


def _with_rms_parameters(operands: Operands, length: float | None) -> Operands:
    """Flattens and casts an RMS norm's weight and bias, and folds ``length`` into the weight."""
    input, residual, weight, bias = (
        operands.input,
        operands.residual,
        operands.weight,
        operands.bias,
    )
    dtype = input.dtype if residual is None else sum_dtype(input, residual)
    channels = input.shape[1]
    if length is not None and not math.isclose(length, math.sqrt(channels)):
        weight = input.new_ones(channels) if weight is None else weight
        weight = weight.to(real_dtype(input)) * (length / math.sqrt(channels))
    if any(tensor is not None and tensor.dtype != dtype for tensor in (weight, bias)):
        dtype = torch.promote_types(dtype, torch.float32)
    weight, bias = (None if t is None else t.flatten().to(dtype) for t in (weight, bias))
    return operands._replace(weight=weight, bias=bias)


def summed(input: Tensor, add: Tensor | None, residual: Tensor | None = None) -> Tensor:
    """``input + residual + add`` in the dtype of the first two, where no gradient is needed."""
    if add is None:
        return input if residual is None else input + residual
    if input.numel() >= FEWEST_TO_SUM:
        dtype = input.dtype if residual is None else sum_dtype(input, residual)
        total = torch.empty_like(input, dtype=dtype)
        if has_written(total, (input, add) if residual is None else (input, residual, add)):
            return total
    total = input if residual is None else input + residual
    return (total + add).to(total.dtype)
