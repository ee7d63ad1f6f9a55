"""The same function in PyTorch's ops: for other devices, for transforms and for export."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..spec.activations import activate, slope
from ..spec.layout import output_format
from ..spec.operands import Gradients, Operands, real_dtype
from ..spec.sizes import is_surely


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
) -> Tensor:
    """What an exported graph holds. TorchScript compiles it, so it keeps to that subset."""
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
    z = modulated(z, scale, shift)
    return activate(z, activation).to(input.dtype if out_dtype is None else out_dtype)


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


def modulated(z: Tensor, scale: Tensor | None, shift: Tensor | None) -> Tensor:
    if scale is not None:
        z = z * (1 + scale.to(z.dtype))
    return z if shift is None else z + shift.to(z.dtype)


def forward(
    operands: Operands, num_groups: int, eps: float, activation: str | None, out_dtype: torch.dtype
) -> Tensor:
    input, weight, bias, add, scale, shift = operands
    if is_surely(input.numel() == 0):
        return _empty_output(operands, out_dtype)
    memory_format = output_format(input)
    if memory_format != torch.contiguous_format and input.requires_grad:
        # Changes nothing here, but the backward of this reshape makes the gradient channels-last.
        last = input.movedim(1, -1)
        input = last.flatten().view(last.shape).movedim(-1, 1)
    # PyTorch row_packings the mean into a per-channel offset, whose rounding swamps a group with little
    # spread. Subtracting any constant from a group changes neither the result nor its derivatives.
    groups = grouped(input, add, num_groups)
    centred = (groups - groups.detach().mean(-1, keepdim=True)).reshape(input.shape)
    output = standard_ops(
        centred, num_groups, weight, bias, eps, activation, None, scale, shift, out_dtype
    )
    return in_format(output, memory_format)


def statistics(operands: Operands, num_groups: int, eps: float) -> Tensor:
    """What the forward kernel saves: see ``Statistics`` in kernels/moments.cuh."""
    mean_hi, mean_lo, variance = mean_and_variance(grouped(operands[0], operands[3], num_groups))
    return torch.stack([mean_hi, mean_lo, (variance + eps).rsqrt()], -1)


def mean_and_variance(groups: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The mean comes as a mean_hi and a mean_lo: one float cannot hold a large one closely."""
    mean_hi = groups.mean(-1)
    centred = groups - mean_hi.unsqueeze(-1)
    mean_lo = centred.mean(-1)
    return mean_hi, mean_lo, (centred - mean_lo.unsqueeze(-1)).square().mean(-1)


def backward(
    grad_output: Tensor,
    operands: Operands,
    num_groups: int,
    eps: float,
    activation: str | None,
    needs: Sequence[bool],
) -> Gradients:
    """The formulas of kernels/backward.cuh, in ops that can themselves be differentiated."""
    groups = grouped(operands[0], operands[3], num_groups)
    groups = groups - groups.detach().mean(-1, keepdim=True)
    groups = groups - groups.mean(-1, keepdim=True)
    inverse_deviation = (groups.square().mean(-1, keepdim=True) + eps).rsqrt()
    groups = groups * inverse_deviation

    weighted, first = first_sweep(grad_output, operands, groups, activation, needs)
    if not (needs[0] or needs[3]):
        return first
    projection = (weighted * groups).mean(-1, keepdim=True)
    dx = inverse_deviation * (weighted - weighted.mean(-1, keepdim=True) - groups * projection)
    second = second_sweep(dx, operands, needs)
    return second[0], first[1], first[2], second[3], first[4], first[5]


def first_sweep(
    grad_output: Tensor,
    operands: Operands,
    groups: Tensor,
    activation: str | None,
    needs: Sequence[bool],
) -> tuple[Tensor, Gradients]:
    """The gradient of the normalised ``groups``, and those of weight, bias, scale and shift."""
    input, weight, bias, _, scale, shift = operands
    normalised = groups.reshape(input.shape)
    z = affine(normalised, weight, bias)
    dz = grad_output.to(groups.dtype) * slope(modulated(z, scale, shift), activation)
    d_affine = modulated(dz, scale, None)

    def by_channels(values: Tensor) -> Tensor:
        return values.sum([0, *range(2, values.dim())])

    return affine(d_affine, weight, None).reshape(groups.shape), (
        None,
        _summed(by_channels(d_affine * normalised), weight) if needs[1] else None,
        _summed(by_channels(d_affine), bias) if needs[2] else None,
        None,
        _summed(dz * z, scale) if needs[4] else None,
        _summed(dz, shift) if needs[5] else None,
    )


def second_sweep(dx: Tensor, operands: Operands, needs: Sequence[bool]) -> Gradients:
    """The gradients of the input and add, from that of their sum."""
    input, dx = operands[0], dx.reshape(operands[0].shape)
    of_input = in_format(dx.to(input.dtype), output_format(input)) if needs[0] else None
    return of_input, None, None, _summed(dx, operands[3]) if needs[3] else None, None, None


def affine(values: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    by_channel = -1, *[1] * (values.dim() - 2)
    if weight is not None:
        values = values * weight.to(values.dtype).reshape(by_channel)
    return values if bias is None else values + bias.to(values.dtype).reshape(by_channel)


def in_format(tensor: Tensor, memory_format: torch.memory_format) -> Tensor:
    """``Tensor.contiguous``, in a form that ``vmap`` supports for channels-last too."""
    if memory_format == torch.contiguous_format:
        return tensor.contiguous()
    last = tensor.dim() - 1
    return tensor.permute(0, *range(2, last + 1), 1).contiguous().permute(0, last, *range(1, last))


def grouped(input: Tensor, add: Tensor | None, num_groups: int) -> Tensor:
    real = real_dtype(input)
    values = input.contiguous().to(real)
    if add is not None:
        values = values + add.to(real)
    return values.reshape(input.shape[0], num_groups, math.prod(input.shape[1:]) // num_groups)


def _summed(values: Tensor, like: Tensor | None) -> Tensor | None:
    return None if like is None else values.sum_to_size(like.shape).to(like.dtype).contiguous()


def _empty_output(operands: Operands, out_dtype: torch.dtype) -> Tensor:
    """Depends on every operand, so that they get gradients of zero."""
    output = operands[0].clone()
    for operand in operands[1:]:
        if operand is not None:
            output = output + operand.sum()
    return in_format(output.to(out_dtype), output_format(operands[0]))
