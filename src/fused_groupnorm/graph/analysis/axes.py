"""Follows a dimension through views."""

from typing import Any

import torch
from torch.fx import Node

from ...norm.spec.sizes import is_surely
from ..ops.orders import Order
from .calls import arguments_of, input_of, name_of
from .values import value_of

_PERMUTES = "permute", "transpose", "movedim", "moveaxis", "swapaxes"


def permutation_of(node: Any) -> Order | None:
    """The argument of the ``permute`` that does what the node does."""
    value = value_of(node)
    if name_of(node) not in _PERMUTES or not value or node.all_input_nodes != list(node.args[:1]):
        return None
    probe = torch.empty(tuple(range(value.rank)), device="meta")  # each size names its dimension
    function = getattr(torch.Tensor, node.target) if node.op == "call_method" else node.target
    return tuple(function(probe, *node.args[1:], **node.kwargs).shape)


def dimension_after(view: Node, dim: int) -> int | None:
    """Where a dimension of the view's input is in its result, if it is still whole."""
    if order := permutation_of(view):
        return order.index(dim)
    if name_of(view) not in ("view", "reshape", "flatten", "unflatten"):
        return None
    before, after = (node.meta.get("example_value") for node in (input_of(view), view))
    if before is None or after is None:
        return None
    kept = before.dim() - dim
    pairs = zip(before.shape[-kept:], after.shape[-kept:], strict=False)
    is_kept = after.dim() >= kept and all(is_surely(old == new) for old, new in pairs)
    return after.dim() - kept if is_kept else None


def joined_along(node: Node, dim: int) -> list[Node]:
    """The parts of a ``cat`` along this dimension. Empty for any other node."""
    given, value = arguments_of(node, "cat"), value_of(node)
    is_along = given and value and only_dimension(given["dim"], value.rank) == dim
    return list(given["input"]) if is_along and isinstance(given["input"], tuple | list) else []


def only_dimension(dims: object, rank: int) -> int | None:
    """An op's ``dim``, which may be negative or in a list, as one index. None for several."""
    if isinstance(dims, tuple | list) and len(dims) == 1:
        dims = dims[0]
    return dims % rank if type(dims) is int and rank else None
