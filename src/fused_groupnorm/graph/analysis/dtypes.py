"""Which casts round, and which only widen."""

from typing import Any

import torch
from torch.fx import Node

from .calls import CASTS, CONVOLUTIONS, arguments_of, input_of, name_of
from .values import known, value_of

HALF_DTYPES = torch.float16, torch.bfloat16


def undoes_rounding(narrowed: bool, before: torch.dtype, after: torch.dtype) -> bool:
    """Whether a norm must leave this change of its result's dtype to the model.

    A model that rounds a tensor, and then converts it again, means that rounding. And the kernel
    does not mix float64 with the other types.
    """
    return before != after and (narrowed or torch.float64 in (before, after))


def narrows(before: torch.dtype, after: torch.dtype) -> bool:
    return torch.promote_types(before, after) != after


def unwidened(node: Any) -> Any:
    """The half tensor of which the node is a float32 copy. Otherwise the node itself."""
    source = input_of(node) if name_of(node) in CASTS else None
    before, after = value_of(source), value_of(node)
    widens = before and after and before.dtype in HALF_DTYPES and after.dtype == torch.float32
    return source if widens and known(source).device == known(node).device else node


def dtype_read_by(node: Node, source: Node) -> torch.dtype | None:
    """What a convolution or ``linear`` casts its input to. None for any other op or role."""
    given, value = arguments_of(node, "linear", *CONVOLUTIONS), value_of(node)
    roles = [name for name, argument in given.items() if argument is source]
    return value.dtype if value and roles == ["input"] else None
