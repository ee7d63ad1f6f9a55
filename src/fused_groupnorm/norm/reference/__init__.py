"""The same maths as the kernels', in PyTorch's ops."""

from types import ModuleType

from ..spec.form import GROUP, Form
from . import positions, whole
from .padding import padded, unpadded_gradient
from .whole import (
    after_sum,
    backward,
    forward,
    in_format,
    in_standard_ops,
    modulated,
    rounded_sum,
    second_sweep,
    standard_add_ops,
    standard_ops,
    standard_silu_ops,
    statistics,
)

__all__ = [
    "after_sum",
    "backward",
    "forward",
    "in_format",
    "in_standard_ops",
    "modulated",
    "of_norm",
    "padded",
    "positions",
    "rounded_sum",
    "second_sweep",
    "standard_add_ops",
    "standard_ops",
    "standard_silu_ops",
    "statistics",
    "unpadded_gradient",
]


def of_norm(form: Form, num_groups: int) -> tuple[ModuleType, int | str]:
    """Returns the module that implements this norm, and its ``num_groups`` or ``norm`` argument."""
    return (whole, num_groups) if form.norm == GROUP else (positions, form.norm)
