"""GroupNorm of a whole tensor in PyTorch's ops: for other devices, transforms and export."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..spec.activations import DEFAULT_NEGATIVE_SLOPE, Activation, activate, derivative
from ..spec.dtypes import real_dtype, sum_dtype
from ..spec.layout import gradient_format, output_format
from ..spec.operands import (
    BEFORE_NORM,
    PARAMETERS,
    Gradients,
    Needs,
    Operands,
    Summed,
    given,
    replaced,
)
from ..spec.sizes import is_surely
from .padding import padded


def standard_ops(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    activation: str | None = None,
    add: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    process_group: None = None,  # any other value fails to compile
    negative_slope: float = DEFAULT_NEGATIVE_SLOPE,
    factor: Tensor | None = None,
    pad: list[int] | None = None,
    pad_mode: str = "constant",
    slope: Tensor | None = None,
) -> Tensor:
    """``group_norm`` in standard ops, for export and for TorchScript, which must compile it."""
    real = real_dtype(input)
    if weight is not None:
        weight = weight.to(real)
    if bias is not None:
        bias = bias.to(real)
        if weight is None:  # some of PyTorch's backward formulas fail on a bias alone
            weight = torch.ones_like(bias)
    values = input.to(real) if add is None else input.to(real) + add.to(real)
    # Contiguous, as PyTorch's channels-last CPU kernel cancels at large means. Not F.group_norm,
    # which users may replace, even by our own function.
    z = torch.ops.aten.group_norm(values.contiguous(), num_groups, weight, bias, eps)
    z = modulated(z, scale, shift, factor)
    output = activate(z, activation, negative_slope)
    if slope is not None:
        output = torch.where(z > 0, z, z * slope.to(real))
    output = output.to(input.dtype if out_dtype is None else out_dtype)
    return output if pad is None else padded(output, pad, pad_mode)


def standard_add_ops(
    input: Tensor,
    residual: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    activation: str | None = None,
    add: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    process_group: None = None,
    negative_slope: float = DEFAULT_NEGATIVE_SLOPE,
    pad: list[int] | None = None,
    pad_mode: str = "constant",
) -> tuple[Tensor, Tensor]:
    total = rounded_sum(input, residual, add)
    output = standard_ops(
        total,
        num_groups,
        weight,
        bias,
        eps,
        activation,
        None,
        scale,
        shift,
        out_dtype,
        None,
        negative_slope,
    )
    return (output if pad is None else padded(output, pad, pad_mode)), total


def rounded_sum(input: Tensor, residual: Tensor, add: Tensor | None) -> Tensor:
    if add is None:
        return input + residual
    dtype = sum_dtype(input, residual)
    real = torch.float64 if dtype == torch.float64 else torch.float32
    return (input.to(real) + residual + add.to(real)).to(dtype)


def after_sum(operands: Operands, stays_wide: bool = False) -> Operands:
    """Adds the residual and ``add`` to the input, and returns the operands of the norm after that.

    With ``stays_wide`` a 16-bit sum is still rounded to 16 bits, but is stored as float32.
    """
    input, residual = with_gradient_in_format(operands.input), operands.residual
    assert residual is not None
    if stays_wide:
        total = rounded_sum(input.float(), residual, operands.add)
        total = total + (total.to(input.dtype) - total).detach()
        widened = {name: tensor.float() for name, tensor in given(operands, PARAMETERS).items()}
        operands = replaced(operands, **widened)
    else:
        total = rounded_sum(input, residual, operands.add)
    return replaced(operands, input=in_format(total, output_format(input)), residual=None, add=None)


def standard_silu_ops(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    out_dtype: torch.dtype | None = None,
    process_group: None = None,
) -> Tensor:
    return standard_ops(input, num_groups, weight, bias, eps, "silu", None, None, None, out_dtype)


def in_standard_ops(
    operands: Operands, num_groups: int, eps: float, activation: Activation, out_dtype: torch.dtype
) -> Tensor:
    tensors: dict[str, Any] = given(operands)
    return standard_ops(
        **tensors,
        num_groups=num_groups,
        eps=eps,
        activation=activation.name,
        negative_slope=activation.negative_slope,
        out_dtype=out_dtype,
    )


def modulated(
    z: Tensor, scale: Tensor | None, shift: Tensor | None, factor: Tensor | None
) -> Tensor:
    if factor is not None:
        z = z * factor.to(z.dtype)
    if scale is not None:
        z = z * (1 + scale.to(z.dtype))
    return z if shift is None else z + shift.to(z.dtype)


def forward(
    operands: Operands, num_groups: int, eps: float, activation: Activation, out_dtype: torch.dtype
) -> Tensor:
    input = operands.input
    if is_surely(input.numel() == 0):
        return _empty_output(operands, out_dtype)
    memory_format, input = output_format(input), with_gradient_in_format(input)
    # PyTorch folds the mean into a per-channel offset, whose rounding swamps a group with little
    # spread. Subtracting any constant from a group changes neither the result nor its derivatives.
    groups = grouped(replaced(operands, input=input), num_groups)
    centred = (groups - groups.detach().mean(-1, keepdim=True)).reshape(input.shape)
    operands = replaced(operands, input=centred, add=None)
    output = in_standard_ops(operands, num_groups, eps, activation, out_dtype)
    return in_format(output, memory_format)


def with_gradient_in_format(input: Tensor) -> Tensor:
    """Returns the input's values, through ops that keep a channels-last gradient in that layout."""
    if output_format(input) == torch.contiguous_format or not input.requires_grad:
        return input
    last = input.movedim(1, -1)
    return last.flatten().view(last.shape).movedim(-1, 1)


def statistics(operands: Operands, num_groups: int, eps: float) -> Tensor:
    """Returns what the forward kernel saves: ``Statistics`` in kernels/base/moments.cuh."""
    mean_hi, mean_lo, variance = mean_and_variance(grouped(operands, num_groups))
    return torch.stack([mean_hi, mean_lo, (variance + eps).rsqrt()], -1)


def mean_and_variance(groups: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the mean, as a high and a low part to keep a large one precise, and the variance."""
    mean_hi = groups.mean(-1)
    centred = groups - mean_hi.unsqueeze(-1)
    mean_lo = centred.mean(-1)
    return mean_hi, mean_lo, (centred - mean_lo.unsqueeze(-1)).square().mean(-1)


def backward(
    grad_output: Tensor,
    operands: Operands,
    num_groups: int,
    eps: float,
    activation: Activation,
    needs: Needs,
    summed: Summed | None = None,
) -> Gradients:
    """The formulas of kernels/passes/backward.cuh, in ops that can themselves be differentiated."""
    groups = grouped(operands if summed is None else replaced(operands, add=None), num_groups)
    groups = groups - groups.detach().mean(-1, keepdim=True)
    groups = groups - groups.mean(-1, keepdim=True)
    inverse_deviation = (groups.square().mean(-1, keepdim=True) + eps).rsqrt()
    groups = groups * inverse_deviation

    weighted, gradients = first_sweep(grad_output, operands, groups, activation, needs)
    if not needs & BEFORE_NORM:
        return gradients
    projection = (weighted * groups).mean(-1, keepdim=True)
    dx = inverse_deviation * (weighted - weighted.mean(-1, keepdim=True) - groups * projection)
    return gradients | second_sweep(dx, operands, needs, summed)


def first_sweep(
    grad_output: Tensor,
    operands: Operands,
    groups: Tensor,
    activation: Activation,
    needs: Needs,
) -> tuple[Tensor, Gradients]:
    """Returns the gradient of the normalised ``groups``, and those of operands after the norm."""
    normalised = groups.reshape(operands.input.shape)
    z = affine(normalised, operands.weight, operands.bias)
    preactivation = modulated(z, operands.scale, operands.shift, operands.factor)
    dy = grad_output.to(groups.dtype)
    dz = dy * derivative(preactivation, activation)
    if operands.slope is not None:
        dz = torch.where(z > 0, dy, dy * operands.slope.to(dy.dtype))
    d_affine = modulated(dz, operands.scale, None, operands.factor)

    def by_channels(values: Tensor) -> Tensor:
        return values.sum([0, *range(2, values.dim())])

    formulas: dict[str, Callable[[], Tensor]] = {
        "weight": lambda: by_channels(d_affine * normalised),
        "bias": lambda: by_channels(d_affine),
        "scale": lambda: dz * z,
        "shift": lambda: dz,
        "factor": lambda: dz * z,
        "slope": lambda: torch.where(z > 0, 0, dy * z),
    }
    gradients = {
        name: _summed(formula(), getattr(operands, name), operands.input)
        for name, formula in formulas.items()
        if name in needs
    }
    return affine(d_affine, operands.weight, None).reshape(groups.shape), gradients


def second_sweep(
    dx: Tensor, operands: Operands, needs: Needs, summed: Summed | None = None
) -> Gradients:
    """Returns the gradients of the input, the residual and add, given ``dx``, that of their sum."""
    input, gradients = operands.input, {}
    dx = dx.reshape(input.shape)
    if summed is not None and summed.gradient is not None:
        dx = dx + summed.gradient
    if summed is not None and "residual" in needs:
        gradients["residual"] = in_format(dx.to(summed.other_dtype), output_format(input))
    if "input" in needs:
        gradients["input"] = in_format(dx.to(input.dtype), output_format(input))
    if "add" in needs and operands.add is not None:
        gradients["add"] = _summed(dx, operands.add, input)
    return gradients


def affine(values: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    if weight is not None:
        values = values * _by_channel(weight, values)
    return values if bias is None else values + _by_channel(bias, values)


def _by_channel(parameter: Tensor, values: Tensor) -> Tensor:
    """ONNX's exporter would mistranslate a scripted reshape to ``[-1] + [1] * n``."""
    last = values.dim() - 1
    return parameter.to(values.dtype).expand_as(values.transpose(1, last)).transpose(1, last)


def in_format(tensor: Tensor, memory_format: torch.memory_format) -> Tensor:
    """``Tensor.contiguous``, in a form that ``vmap`` supports for channels-last too."""
    if memory_format == torch.contiguous_format:
        return tensor.contiguous()
    last = tensor.dim() - 1
    return tensor.permute(0, *range(2, last + 1), 1).contiguous().permute(0, last, *range(1, last))


def grouped(operands: Operands, num_groups: int) -> Tensor:
    """Returns ``input + add`` as ``[N, groups, elements]``, in the type of the arithmetic."""
    input = operands.input
    values = input.contiguous().to(real_dtype(input))
    if operands.add is not None:
        values = values + operands.add.to(values.dtype)
    return values.reshape(input.shape[0], num_groups, math.prod(input.shape[1:]) // num_groups)


def _summed(values: Tensor, like: Tensor, input: Tensor) -> Tensor:
    gradient = values.sum_to_size(like.shape).to(like.dtype)
    return in_format(gradient, gradient_format(like, input))


def _empty_output(operands: Operands, out_dtype: torch.dtype) -> Tensor:
    """Returns an empty output that depends on every operand, so that each gets a zero gradient."""
    output = operands.input
    for operand in given(operands).values():
        output = output + operand.sum()
    return in_format(output.to(out_dtype), output_format(operands.input))
