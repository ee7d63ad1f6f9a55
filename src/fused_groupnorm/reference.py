"""The same function in PyTorch's ops: for other devices, for transforms and for export."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .activations import activate, slope
from .layout import output_format
from .operands import Gradients, Operands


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
) -> Tensor:
    """What an exported graph holds. TorchScript compiles it, so it keeps to that subset."""
    real = torch.float64 if input.dtype == torch.float64 else torch.float32
    if weight is not None:
        weight = weight.to(real)
    if bias is not None:
        bias = bias.to(real)
        if weight is None:  # some of PyTorch's backward formulas fail on a bias alone
            weight = torch.ones_like(bias)
    values = input.to(real) if add is None else input.to(real) + add.to(real)
    # PyTorch's channels-last CPU kernel cancels at large means.
    z = modulated(F.group_norm(values.contiguous(), num_groups, weight, bias, eps), scale, shift)
    return activate(z, activation).to(input.dtype if out_dtype is None else out_dtype)


def standard_silu_ops(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    out_dtype: torch.dtype | None = None,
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
    if input.numel() == 0:
        return _empty_output(operands, out_dtype)
    memory_format = output_format(input)
    if memory_format != torch.contiguous_format and input.requires_grad:
        # Changes nothing here, but the backward of this reshape makes the gradient channels-last.
        last = input.movedim(1, -1)
        input = last.flatten().view(last.shape).movedim(-1, 1)
    # PyTorch folds the mean into a per-channel offset, whose rounding swamps a group with little
    # spread. Subtracting any constant from a group changes neither the result nor its derivatives.
    groups = _grouped(input, add, num_groups)
    centred = (groups - groups.detach().mean(-1, keepdim=True)).reshape(input.shape)
    output = standard_ops(
        centred, num_groups, weight, bias, eps, activation, None, scale, shift, out_dtype
    )
    return in_format(output, memory_format)


def statistics(operands: Operands, num_groups: int, eps: float) -> Tensor:
    """What the forward kernel saves: see ``Statistics`` in kernels/moments.cuh."""
    groups = _grouped(operands[0], operands[3], num_groups)
    centre = groups.mean(-1)
    centred = groups - centre.unsqueeze(-1)
    residual = centred.mean(-1)
    variance = (centred - residual.unsqueeze(-1)).square().mean(-1)
    return torch.stack([centre, residual, (variance + eps).rsqrt()], -1)


def backward(
    grad_output: Tensor,
    operands: Operands,
    num_groups: int,
    eps: float,
    activation: str | None,
    needs: Sequence[bool],
) -> Gradients:
    """The formulas of kernels/backward.cuh, in ops that can themselves be differentiated."""
    input, weight, bias, add, scale, shift = operands
    groups = _grouped(input, add, num_groups)
    groups = groups - groups.detach().mean(-1, keepdim=True)
    groups = groups - groups.mean(-1, keepdim=True)
    inverse_deviation = (groups.square().mean(-1, keepdim=True) + eps).rsqrt()
    groups = groups * inverse_deviation

    real, by_channel = groups.dtype, (-1, *[1] * (input.dim() - 2))
    normalised = groups.reshape(input.shape)
    gain = 1.0 if weight is None else weight.to(real).reshape(by_channel)
    affine = normalised * gain + (0.0 if bias is None else bias.to(real).reshape(by_channel))
    dz = grad_output.to(real) * slope(modulated(affine, scale, shift), activation)
    d_affine = modulated(dz, scale, None)

    dx = None
    if needs[0] or needs[3]:
        weighted = (d_affine * gain).reshape(groups.shape)
        tilt = (weighted * groups).mean(-1, keepdim=True)
        dx = inverse_deviation * (weighted - weighted.mean(-1, keepdim=True) - groups * tilt)
        dx = dx.reshape(input.shape)

    def summed(values: Tensor | None, like: Tensor | None) -> Tensor | None:
        if values is None or like is None:
            return None
        return values.sum_to_size(like.shape).to(like.dtype).contiguous()

    def by_channels(values: Tensor) -> Tensor:
        return values.sum([0, *range(2, values.dim())])

    return (
        in_format(dx.to(input.dtype), output_format(input))
        if dx is not None and needs[0]
        else None,
        summed(by_channels(d_affine * normalised), weight) if needs[1] else None,
        summed(by_channels(d_affine), bias) if needs[2] else None,
        summed(dx, add) if needs[3] else None,
        summed(dz * affine, scale) if needs[4] else None,
        summed(dz, shift) if needs[5] else None,
    )


def in_format(tensor: Tensor, memory_format: torch.memory_format) -> Tensor:
    """``Tensor.contiguous``, in a form that ``vmap`` supports for channels-last too."""
    if memory_format == torch.contiguous_format:
        return tensor.contiguous()
    last = tensor.dim() - 1
    return tensor.permute(0, *range(2, last + 1), 1).contiguous().permute(0, last, *range(1, last))


def _grouped(input: Tensor, add: Tensor | None, num_groups: int) -> Tensor:
    real = torch.promote_types(input.dtype, torch.float32)
    values = input.contiguous().to(real)
    if add is not None:
        values = values + add.to(real)
    return values.reshape(input.shape[0], num_groups, -1)


def _empty_output(operands: Operands, out_dtype: torch.dtype) -> Tensor:
    """Depends on every operand, so that they get gradients of zero."""
    output = operands[0].clone()
    for operand in operands[1:]:
        if operand is not None:
            output = output + operand.sum()
    return in_format(output.to(out_dtype), output_format(operands[0]))
