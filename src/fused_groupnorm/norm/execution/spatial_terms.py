"""An add, scale or shift that varies in space: PyTorch's ops apply it around the fused call."""

from collections.abc import Callable

import torch
from torch import Tensor

from .. import reference
from ..spec.activations import Activation, activate
from ..spec.dtypes import real_dtype
from ..spec.layout import is_per_channel, output_format, spatial_terms
from ..spec.operands import PARAMETERS, Operands, given, replaced

Run = Callable[[Operands, int, float, Activation, torch.dtype], Tensor]


def with_per_channel_add(operands: Operands) -> Operands:
    input, add = operands.input, operands.add
    if add is None or is_per_channel(add, input):
        return operands
    real = real_dtype(input)
    widened = {name: tensor.to(real) for name, tensor in given(operands, PARAMETERS).items()}
    return replaced(operands, input=input + add.to(real), add=None, **widened)


def run_with_any_terms(
    run: Run,
    operands: Operands,
    num_groups: int,
    eps: float,
    activation: Activation,
    out_dtype: torch.dtype,
) -> Tensor:
    """Calls ``run`` once, with per-channel terms. Only the last step rounds to ``out_dtype``."""
    if not spatial_terms(operands):
        return run(operands, num_groups, eps, activation, out_dtype)
    real, memory_format = real_dtype(operands.input), output_format(operands.input)
    operands = with_per_channel_add(operands)
    if spatial_terms(operands):
        z = run(
            replaced(operands, scale=None, shift=None, factor=None),
            num_groups,
            eps,
            Activation(),
            real,
        )
        z = reference.modulated(z, operands.scale, operands.shift, operands.factor)
        output = activate(z, *activation).to(out_dtype)
    else:
        output = run(operands, num_groups, eps, activation, out_dtype)
    return reference.in_format(output, memory_format)
