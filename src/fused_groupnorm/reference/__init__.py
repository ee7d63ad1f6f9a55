"""The same maths as the kernels', in PyTorch's ops."""

from .whole import (
    backward,
    forward,
    in_format,
    in_standard_ops,
    modulated,
    standard_ops,
    standard_silu_ops,
    statistics,
)

__all__ = [
    "backward",
    "forward",
    "in_format",
    "in_standard_ops",
    "modulated",
    "standard_ops",
    "standard_silu_ops",
    "statistics",
]
