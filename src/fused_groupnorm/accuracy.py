"""Checks a result against PyTorch in float64, for the commands."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .functional import group_norm_silu


class WrongResultError(RuntimeError):
    pass


def checked_error(
    input: Tensor, num_groups: int, weight: Tensor, bias: Tensor, grad_output: Tensor | None = None
) -> float:
    """The largest relative L2 error of the output and, given ``grad_output``, the gradients.

    Raises WrongResultError if one is over the limit that docs/accuracy.md promises.
    """
    tensors = input, weight, bias

    def results(fused: bool, dtype: torch.dtype) -> Sequence[Tensor]:
        x, w, b = (t.detach().to(dtype).requires_grad_(grad_output is not None) for t in tensors)
        if fused:
            output = group_norm_silu(x, num_groups, w, b)
        else:
            output = F.silu(F.group_norm(x.contiguous(), num_groups, w, b))
        if grad_output is None:
            return [output]
        return [output.detach(), *torch.autograd.grad(output, (x, w, b), grad_output.to(dtype))]

    exact = results(False, torch.float64)
    errors = [_error(*pair) for pair in zip(results(True, input.dtype), exact, strict=True)]
    limits = [1e-12] * 4 if input.dtype == torch.float64 else [1e-6, 1e-5, 1e-5, 1e-5]
    if input.dtype.itemsize == 2:
        rounding = [1.1 * _error(truth.to(input.dtype), truth) for truth in exact]
        limits = list(map(max, limits, rounding))
    if input.dtype != torch.float64 and not all(map(float.__le__, errors, limits)):
        pairs = zip(results(False, torch.float32), exact, strict=True)
        limits = list(map(max, limits, [2 * _error(*pair) for pair in pairs]))

    names = "output", "input gradient", "weight gradient", "bias gradient"
    for name, error, limit in zip(names, errors, limits, strict=False):
        if not error <= limit:
            raise WrongResultError(f"the {name} is off by {error:.2e}; the limit is {limit:.2e}")
    return max(errors)


def _error(value: Tensor, exact: Tensor) -> float:
    return float((value - exact).norm() / exact.norm().clamp_min(torch.finfo(exact.dtype).tiny))
