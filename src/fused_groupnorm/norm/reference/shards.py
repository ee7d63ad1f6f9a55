"""The stages of a shard in PyTorch's ops, with the formats of kernels/base/moments.cuh."""

import torch
from torch import Tensor

from ..spec.activations import Activation, activate
from ..spec.layout import output_format
from ..spec.operands import Gradients, Needs, Operands
from . import whole


def moments(operands: Operands, num_groups: int) -> Tensor:
    """Returns ``[N, groups, 4]``: count, mean_hi, mean_lo and M2, all zero for an empty shard."""
    groups = whole.grouped(operands, num_groups)
    if groups.numel() == 0:
        return groups.new_zeros(groups.shape[0], num_groups, 4)
    mean_hi, mean_lo, variance = whole.mean_and_variance(groups)
    count = torch.full_like(mean_hi, groups.shape[-1])
    return torch.stack([count, mean_hi, mean_lo, variance * count], -1)


def merged(stack: Tensor) -> Tensor:
    """Merges the shards' moments, ``[shards, N, groups, 4]``, into those of the whole tensor."""
    counts, means_hi, means_lo, m2s = stack.unbind(-1)
    count = counts.sum(0)
    # The largest shard's mean is never many deviations from the whole's, so nothing cancels.
    pivot = means_hi.gather(0, counts.argmax(0, keepdim=True))[0]
    gaps = torch.where(counts > 0, (means_hi - pivot) + means_lo, 0)
    move = (gaps * (counts / count.clamp_min(1))).sum(0)
    mean_hi = pivot + move
    between = torch.where(counts > 0, counts * (gaps - move).square(), 0)
    return torch.stack([count, mean_hi, move - (mean_hi - pivot), (m2s + between).sum(0)], -1)


def statistics(stack: Tensor, eps: float) -> Tensor:
    count, mean_hi, mean_lo, m2 = merged(stack).unbind(-1)
    return torch.stack([mean_hi, mean_lo, (m2 / count + eps).rsqrt()], -1)


def forward(
    operands: Operands, statistics: Tensor, activation: Activation, out_dtype: torch.dtype
) -> Tensor:
    input = operands.input
    normalised = _normalised(operands, statistics).reshape(input.shape)
    z = whole.affine(normalised, operands.weight, operands.bias)
    z = whole.modulated(z, operands.scale, operands.shift, operands.factor)
    output = torch.empty_like(input, dtype=out_dtype, memory_format=output_format(input))
    return output.copy_(activate(z, *activation))


def backward_sums(
    grad_output: Tensor,
    operands: Operands,
    statistics: Tensor,
    activation: Activation,
    needs: Needs,
) -> tuple[Tensor, Gradients]:
    groups = _normalised(operands, statistics)
    weighted, gradients = whole.first_sweep(grad_output, operands, groups, activation, needs)
    return torch.stack([weighted.sum(-1), (weighted * groups).sum(-1)], -1)[None], gradients


def backward_apply(
    grad_output: Tensor,
    operands: Operands,
    statistics: Tensor,
    activation: Activation,
    needs: Needs,
    means: Tensor,
) -> Gradients:
    groups = _normalised(operands, statistics)
    weighted, _ = whole.first_sweep(grad_output, operands, groups, activation, needs)
    mean, projection = means[0].split(1, -1)
    dx = statistics[..., 2:] * (weighted - mean - groups * projection)
    return whole.second_sweep(dx, operands, needs)


def _normalised(operands: Operands, statistics: Tensor) -> Tensor:
    mean_hi, mean_lo, inverse_deviation = statistics.split(1, -1)
    groups = whole.grouped(operands, statistics.shape[1])
    normalised: Tensor = (groups - mean_hi - mean_lo) * inverse_deviation
    return normalised
