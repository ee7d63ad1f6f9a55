"""The tensors of a call, in the order that every layer passes them."""

import torch
from torch import Tensor

NAMES = ("input", "weight", "bias", "add", "scale", "shift")

Operands = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None, Tensor | None]
Gradients = tuple[Tensor | None, ...]  # one for each operand


def real_dtype(input: Tensor) -> torch.dtype:
    """The type of the arithmetic and of the statistics. TorchScript compiles this."""
    return torch.float64 if input.dtype == torch.float64 else torch.float32


def is_per_channel(term: Tensor | None, input: Tensor) -> bool:
    """Whether ``term`` varies by sample and channel only, and leaves the input's shape as it is."""
    if term is None:
        return True
    missing = input.dim() - term.dim()
    return missing >= 0 and all(
        size == 1 or (dim < 2 and size == input.shape[dim])
        for dim, size in enumerate(term.shape, missing)
    )
