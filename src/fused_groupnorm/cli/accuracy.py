"""Checks a result against PyTorch in float64, for the commands."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..functional import group_norm_silu

_PIECE_ELEMENTS = 2**29  # float64 copies of more would not fit beside the largest tensors


class WrongResultError(RuntimeError):
    pass


def checked_error(
    input: Tensor, num_groups: int, weight: Tensor, bias: Tensor, grad_output: Tensor | None = None
) -> float:
    """The largest relative L2 error of the output and, given ``grad_output``, the gradients.

    Raises WrongResultError if one is over the limit that docs/accuracy.md promises.
    """
    tensors = input, weight, bias, grad_output
    fused = _results(group_norm_silu, tensors, num_groups, input.dtype)
    group_channels = input.shape[1] // num_groups
    step = max(_PIECE_ELEMENTS * num_groups // input.numel(), 1) * group_channels

    def piece(tensor: Tensor, start: int) -> Tensor:
        return (
            tensor[start : start + step] if tensor.dim() == 1 else tensor[:, start : start + step]
        )

    return max(
        _checked_piece(
            [piece(t, start) for t in fused],
            [t if t is None else piece(t, start) for t in tensors],
            min(step, input.shape[1] - start) // group_channels,
        )
        for start in range(0, input.shape[1], step)
    )


def _checked_piece(fused: list[Tensor], tensors: Sequence[Any], num_groups: int) -> float:
    input = tensors[0]
    exact = _results(_pytorch, tensors, num_groups, torch.float64)
    errors = [_error(*pair) for pair in zip(fused, exact, strict=True)]
    limits = [1e-12] * 4 if input.dtype == torch.float64 else [1e-6, 1e-5, 1e-5, 1e-5]
    if input.dtype.itemsize == 2:
        rounding = [1.1 * _error(truth.to(input.dtype), truth) for truth in exact]
        limits = list(map(max, limits, rounding))
    if input.dtype != torch.float64 and not all(map(float.__le__, errors, limits)):
        pairs = zip(_results(_pytorch, tensors, num_groups, torch.float32), exact, strict=True)
        limits = list(map(max, limits, [2 * _error(*pair) for pair in pairs]))

    names = "output", "input gradient", "weight gradient", "bias gradient"
    for name, error, limit in zip(names, errors, limits, strict=False):
        if not error <= limit:
            raise WrongResultError(f"the {name} is off by {error:.2e}; the limit is {limit:.2e}")
    return max(errors)


def _results(
    layer: Callable[..., Tensor], tensors: Sequence[Any], num_groups: int, dtype: torch.dtype
) -> list[Tensor]:
    *operands, grad_output = tensors
    x, w, b = (t.detach().to(dtype).requires_grad_(grad_output is not None) for t in operands)
    output = layer(x, num_groups, w, b)
    if grad_output is None:
        return [output]
    return [output.detach(), *torch.autograd.grad(output, (x, w, b), grad_output.to(dtype))]


def _pytorch(input: Tensor, num_groups: int, weight: Tensor, bias: Tensor) -> Tensor:
    return F.silu(F.group_norm(input.contiguous(), num_groups, weight, bias))


def _error(value: Tensor, exact: Tensor) -> float:
    return float((value - exact).norm() / exact.norm().clamp_min(torch.finfo(exact.dtype).tiny))
