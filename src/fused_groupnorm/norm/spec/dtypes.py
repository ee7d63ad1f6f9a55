"""Which dtypes a call takes, computes in and returns."""

import torch
from torch import Tensor

FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def real_dtype(input: Tensor) -> torch.dtype:
    """The type of the arithmetic and of the statistics. TorchScript compiles this."""
    return torch.float64 if input.dtype == torch.float64 else torch.float32


def default_out_dtype(normalised: torch.dtype, autocast: bool) -> torch.dtype:
    return torch.float32 if autocast and normalised != torch.float64 else normalised


def sum_dtype(input: Tensor, residual: Tensor) -> torch.dtype:
    return torch.promote_types(input.dtype, residual.dtype)
