"""Takes apart a sum of tensors."""

from torch.fx import Node

from .calls import operands_of
from .values import known, value_of

# As a report calls them.
TERM = "the bias or embedding before it"
RESIDUAL_SUM = "the residual sum"


def sides_of(node: Node) -> tuple[Node, ...]:
    """The operands of a sum of two float tensors, each of full size or per channel."""
    sides, result = operands_of(node, "add"), value_of(node)
    if not (sides and result and result.rank >= 2) or sides[0] is sides[1]:
        return ()
    values = [value for side in sides if (value := value_of(side)) and value.is_float]
    full = [value for value in values if value.shape == result.shape]
    fits = len(values) == 2 and all(v in full or v.is_per_channel(result) for v in values)
    return sides if fits and full else ()


def embedding_of(total: Node) -> Node | None:
    """The side of a sum that is smaller than the other."""
    return next((side for side in sides_of(total) if known(side).shape != known(total).shape), None)


def full_side(total: Node) -> Node:
    return next(side for side in sides_of(total) if side is not embedding_of(total))


def is_residual_sum(node: Node) -> bool:
    sides = sides_of(node)
    return bool(sides) and not embedding_of(node) and len({known(s).device for s in sides}) == 1
