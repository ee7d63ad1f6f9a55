"""The RMS norm over each position's channels, in PyTorch's ops."""

import torch
from torch import Tensor

from ..spec.activations import DEFAULT_NEGATIVE_SLOPE, Activation, activate
from ..spec.dtypes import real_dtype
from ..spec.form import CLAMPED_RMS
from ..spec.layout import output_format
from ..spec.operands import BEFORE_NORM, Gradients, Needs, Operands, Summed, replaced
from .padding import padded
from .whole import affine, first_sweep, in_format, modulated, second_sweep, with_gradient_in_format


def standard_ops(
    input: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-8,
    activation: str | None = None,
    negative_slope: float = DEFAULT_NEGATIVE_SLOPE,
    clamp: bool = False,
    add: Tensor | None = None,
    pad: list[int] | None = None,
    pad_mode: str = "constant",
    out_dtype: torch.dtype | None = None,
    shift: Tensor | None = None,
) -> Tensor:
    """``channel_rms_norm`` in standard ops. TorchScript must be able to compile it."""
    values = _values(input, add)
    z = affine(values * _inverse(values, clamp, eps)[0], weight, bias)
    output = activate(modulated(z, None, shift, None), activation, negative_slope)
    output = output.to(input.dtype if out_dtype is None else out_dtype)
    return output if pad is None else padded(output, pad, pad_mode)


def in_standard_ops(
    operands: Operands, norm: str, eps: float, activation: Activation, out_dtype: torch.dtype
) -> Tensor:
    input, weight, bias = operands.input, operands.weight, operands.bias
    options = eps, *activation, norm == CLAMPED_RMS, operands.add
    return standard_ops(input, weight, bias, *options, out_dtype=out_dtype, shift=operands.shift)


def forward(
    operands: Operands, norm: str, eps: float, activation: Activation, out_dtype: torch.dtype
) -> Tensor:
    watched = replaced(operands, input=with_gradient_in_format(operands.input))
    output = in_standard_ops(watched, norm, eps, activation, out_dtype)
    return in_format(output, output_format(operands.input))


def statistics(operands: Operands, norm: str, eps: float) -> Tensor:
    """Returns each position's inverse RMS, negated if clamped, as the forward kernel saves it."""
    inverse, is_clamped = _inverse(_values(operands.input, operands.add), norm == CLAMPED_RMS, eps)
    return torch.where(is_clamped, -inverse, inverse).reshape(operands.input.shape[0], -1)


def backward(
    grad_output: Tensor,
    operands: Operands,
    norm: str,
    eps: float,
    activation: Activation,
    needs: Needs,
    summed: Summed | None,
) -> Gradients:
    values = _values(operands.input, operands.add if summed is None else None)
    inverse, is_clamped = _inverse(values, norm == CLAMPED_RMS, eps)
    normalised = values * inverse
    weighted, gradients = first_sweep(grad_output, operands, normalised, activation, needs)
    if not needs & BEFORE_NORM:
        return gradients
    projection = (weighted * normalised).mean(1, keepdim=True).masked_fill(is_clamped, 0)
    dx = inverse * (weighted - normalised * projection)
    return gradients | second_sweep(dx, operands, needs, summed)


def _values(input: Tensor, add: Tensor | None) -> Tensor:
    values = input.to(real_dtype(input))
    return values if add is None else values + add.to(values.dtype)


def _inverse(values: Tensor, clamp: bool, eps: float) -> tuple[Tensor, Tensor]:
    """Returns each position's inverse RMS, and whether the clamp at ``eps`` decided it."""
    squares = values.square().mean(1, keepdim=True)
    if not clamp:
        return (squares + eps).rsqrt(), torch.zeros_like(squares, dtype=torch.bool)
    tiny = 2.0**-1022 if values.dtype == torch.float64 else 2.0**-126  # if eps squared underflows
    least = max(eps, 0.0) ** 2 / max(values.shape[1], 1) + tiny
    is_clamped = squares < least
    # Under ``torch.jit.trace``, ``least`` is a tensor on the CPU, which ``clamp`` would refuse.
    return squares.masked_fill(is_clamped, least).rsqrt(), is_clamped
