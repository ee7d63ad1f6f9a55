"""Runs a call that has a residual, padding or the RMS norm: in one kernel, or else in steps."""

import torch
from torch import Tensor

from ... import context
from ...compat import is_exporting, may_autocast
from .. import reference
from ..spec.activations import Activation, checked_activation
from ..spec.dtypes import default_out_dtype, sum_dtype
from ..spec.form import GROUP, Form
from ..spec.layout import output_format
from ..spec.operands import Operands, given
from ..spec.sizes import is_surely
from ..spec.validation import checked_out_dtype, plain_numbers
from . import autograd
from .dispatch import is_for_kernels, look_up
from .ops import ForwardArguments
from .spatial_terms import Run

Results = tuple[Tensor, Tensor | None]  # the output, and the sum if there is one to keep


def run_form(
    run: Run,
    operands: Operands,
    num_groups: int,
    eps: float,
    asked: tuple[str | None, float],
    out_dtype: torch.dtype | None,
    form: Form,
    keeps_sum: bool = True,
) -> Results:
    """Returns the output, and the sum or None. ``run`` is GroupNorm with no residual or padding."""
    input, residual = operands.input, operands.residual
    if type(num_groups) is not int or type(eps) is not float:
        num_groups, eps = plain_numbers(num_groups, eps)
    call = None
    if context.is_plain_eager() and type(input) in context.PLAIN_TYPES:
        autocast = may_autocast() and context.is_autocast(input)
        call = look_up(operands, num_groups, asked, out_dtype, autocast, form)
    if call is not None and call.is_for_kernels:
        if call.requires_grad and torch.is_grad_enabled():
            return autograd.apply_any_eagerly(call, eps, *operands)
        total = call.new_sum() if keeps_sum and residual is not None else None
        return call.forward(operands, eps, None, total), total
    if call is not None:
        return _in_steps(run, operands, num_groups, eps, call.activation, call.out_dtype, form)

    activation, autocast = checked_activation(*asked), context.is_autocast(input)
    if context.is_jit_tracing():  # sizes are tensors here, so the checks are left to PyTorch
        dtype = input.dtype if residual is None else sum_dtype(input, residual)
        out_dtype = out_dtype or default_out_dtype(dtype, autocast)
        return _as_scripted(operands, num_groups, eps, activation, out_dtype, form)
    out_dtype = checked_out_dtype(operands, num_groups, out_dtype, autocast, form=form)
    options = num_groups, eps, activation, out_dtype, form
    is_sharded = any(hasattr(operand, "device_mesh") for operand in given(operands).values())
    needs_ops = is_exporting() or context.is_transforming() or is_sharded
    if needs_ops or is_surely(input.numel() == 0) or not is_for_kernels(operands, form):
        return _in_steps(run, operands, *options)
    return autograd.apply_registered(ForwardArguments(*options, operands), keeps_sum)


def run_on_sum(
    run: Run,
    operands: Operands,
    num_groups: int,
    eps: float,
    asked: tuple[str | None, float],
    out_dtype: torch.dtype,
    form: Form,
    term: Tensor | None,
) -> Results:
    """Returns the output and the input, whose gradient from other ops backward then adds.

    ``term`` is taken to be in the input already. It only gets its gradient.
    """
    input = operands.input
    if context.is_plain_eager() and type(input) in context.PLAIN_TYPES:
        autocast = may_autocast() and context.is_autocast(input)
        call = look_up(operands, num_groups, asked, out_dtype, autocast, form)
        if call is not None and call.is_for_kernels:
            return autograd.apply_to_sum(call, float(eps), *operands._replace(add=term))
    return run_form(run, operands, num_groups, eps, asked, out_dtype, form)[0], input


def _in_steps(
    run: Run,
    operands: Operands,
    num_groups: int,
    eps: float,
    activation: Activation,
    out_dtype: torch.dtype,
    form: Form,
) -> Results:
    """Leaves the outermost step to PyTorch's ops, and tries the rest as one kernel again."""
    options = num_groups, eps, activation, out_dtype
    # Gradients summed in a 16-bit tensor would be rounded twice, so training keeps it in float32.
    trains = context.needs_autograd(operands)
    if form.pad:
        adds_up = trains and form.pad_mode in ("replicate", "reflect")
        dtype = torch.promote_types(out_dtype, torch.float32) if adds_up else out_dtype
        output, total = run_form(run, operands, *options[:-1], dtype, form.without_padding())
        padded = reference.padded(output, list(form.pad), form.pad_mode).to(out_dtype)
        return reference.in_format(padded, output_format(operands.input)), total
    if operands.residual is not None:
        dtype = sum_dtype(operands.input, operands.residual)
        operands = reference.after_sum(operands, stays_wide=trains and dtype.itemsize == 2)
        return run_form(run, operands, *options, form)[0], operands.input.to(dtype)
    if form.norm == GROUP:
        return run(operands, *options), None
    return reference.positions.forward(operands, form.norm, eps, activation, out_dtype), None


def _as_scripted(
    operands: Operands,
    num_groups: int,
    eps: float,
    activation: Activation,
    out_dtype: torch.dtype,
    form: Form,
) -> Results:
    """For ``torch.jit.trace``, whose one record must serve any layout, with gradients or not."""
    total = None
    if operands.residual is not None:
        total = reference.rounded_sum(operands.input, operands.residual, operands.add)
        operands = operands._replace(input=total, residual=None, add=None)
    if form.norm == GROUP:
        output = reference.in_standard_ops(operands, num_groups, eps, activation, out_dtype)
    else:
        output = reference.positions.in_standard_ops(
            operands, form.norm, eps, activation, out_dtype
        )
    return reference.padded(output, list(form.pad), form.pad_mode) if form.pad else output, total
