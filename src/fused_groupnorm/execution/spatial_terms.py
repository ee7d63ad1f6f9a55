"""An add, scale or shift that varies in space: PyTorch's ops apply it around the fused call."""

from collections.abc import Callable

import torch
from torch import Tensor

from .. import reference
from ..spec.activations import activate
from ..spec.layout import output_format
from ..spec.operands import Operands, is_per_channel, real_dtype

Run = Callable[[Operands, int, float, str | None, torch.dtype], Tensor]


def with_per_channel_add(operands: Operands) -> Operands:
    input, weight, bias, add, scale, shift = operands
    if add is None or is_per_channel(add, input):
        return operands
    real = real_dtype(input)
    weight, bias = (None if tensor is None else tensor.to(real) for tensor in (weight, bias))
    return input + add.to(real), weight, bias, None, scale, shift


def run_with_any_terms(
    run: Run,
    operands: Operands,
    num_groups: int,
    eps: float,
    activation: str | None,
    out_dtype: torch.dtype,
) -> Tensor:
    """Calls ``run`` once, with per-channel terms. Only the last step rounds to ``out_dtype``."""
    if all(is_per_channel(term, operands[0]) for term in operands[3:]):
        return run(operands, num_groups, eps, activation, out_dtype)
    real, memory_format = real_dtype(operands[0]), output_format(operands[0])
    input, weight, bias, add, scale, shift = operands = with_per_channel_add(operands)
    if is_per_channel(scale, input) and is_per_channel(shift, input):
        output = run(operands, num_groups, eps, activation, out_dtype)
    else:
        z = run((input, weight, bias, add, None, None), num_groups, eps, None, real)
        output = activate(reference.modulated(z, scale, shift), activation).to(out_dtype)
    return reference.in_format(output, memory_format)
