"""The same function in PyTorch's ops: for other devices, for transforms and for export."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .layout import output_format

Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]


def standard_ops(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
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
    # PyTorch's channels-last CPU kernel cancels at large means.
    output = F.silu(F.group_norm(input.contiguous().to(real), num_groups, weight, bias, eps))
    return output.to(input.dtype if out_dtype is None else out_dtype)


def forward(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    out_dtype: torch.dtype,
) -> Tensor:
    if input.numel() == 0:
        return _empty_output(input, weight, bias, out_dtype)
    memory_format = output_format(input)
    if memory_format != torch.contiguous_format and input.requires_grad:
        # Changes nothing here, but the backward of this reshape makes the gradient channels-last.
        last = input.movedim(1, -1)
        input = last.flatten().view(last.shape).movedim(-1, 1)
    # PyTorch folds the mean into a per-channel offset, whose rounding swamps a group with little
    # spread. Subtracting any constant from a group changes neither the result nor its derivatives.
    groups = _grouped(input, num_groups)
    centred = (groups - groups.detach().mean(-1, keepdim=True)).reshape(input.shape)
    output = standard_ops(centred, num_groups, weight, bias, eps, out_dtype)
    return in_format(output, memory_format)


def statistics(input: Tensor, num_groups: int, eps: float) -> Tensor:
    """What the forward kernel saves: see ``Statistics`` in kernels/moments.cuh."""
    groups = _grouped(input, num_groups)
    centre = groups.mean(-1)
    centred = groups - centre.unsqueeze(-1)
    residual = centred.mean(-1)
    variance = (centred - residual.unsqueeze(-1)).square().mean(-1)
    return torch.stack([centre, residual, (variance + eps).rsqrt()], -1)


def backward(
    grad_output: Tensor,
    input: Tensor,
    num_groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    needs: tuple[bool, bool, bool],
) -> Gradients:
    """The formulas of kernels/backward.cuh, in ops that can themselves be differentiated."""
    groups = _grouped(input, num_groups)
    groups = groups - groups.detach().mean(-1, keepdim=True)
    groups = groups - groups.mean(-1, keepdim=True)
    inverse_deviation = (groups.square().mean(-1, keepdim=True) + eps).rsqrt()
    groups = groups * inverse_deviation

    by_channel = (*input.shape[:2], -1)
    normalised = groups.reshape(by_channel)
    gain = 1.0 if weight is None else weight.to(groups.dtype).unsqueeze(-1)
    z = normalised * gain + (0.0 if bias is None else bias.to(groups.dtype).unsqueeze(-1))
    sigmoid = z.sigmoid()
    dz = grad_output.to(groups.dtype).reshape(by_channel) * sigmoid * (1 + z * (1 - sigmoid))

    grad_input = grad_weight = grad_bias = None
    if needs[0]:
        weighted = (dz * gain).reshape(groups.shape)
        tilt = (weighted * groups).mean(-1, keepdim=True)
        dx = inverse_deviation * (weighted - weighted.mean(-1, keepdim=True) - groups * tilt)
        grad_input = in_format(dx.reshape(input.shape).to(input.dtype), output_format(input))
    if needs[1] and weight is not None:
        grad_weight = (dz * normalised).sum((0, 2)).to(weight.dtype)
    if needs[2] and bias is not None:
        grad_bias = dz.sum((0, 2)).to(bias.dtype)
    return grad_input, grad_weight, grad_bias


def in_format(tensor: Tensor, memory_format: torch.memory_format) -> Tensor:
    """``Tensor.contiguous``, in a form that ``vmap`` supports for channels-last too."""
    if memory_format == torch.contiguous_format:
        return tensor.contiguous()
    last = tensor.dim() - 1
    return tensor.permute(0, *range(2, last + 1), 1).contiguous().permute(0, last, *range(1, last))


def _grouped(input: Tensor, num_groups: int) -> Tensor:
    real = torch.promote_types(input.dtype, torch.float32)
    return input.contiguous().to(real).reshape(input.shape[0], num_groups, -1)


def _empty_output(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, out_dtype: torch.dtype
) -> Tensor:
    """Depends on the parameters, so that they get gradients of zero."""
    output = input.clone()
    for parameter in (weight, bias):
        if parameter is not None:
            output = output + parameter.sum()
    return in_format(output.to(out_dtype), output_format(input))
