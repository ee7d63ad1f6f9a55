"""The ops that may get a tensor in another layout than they get in the stock model.

It is a list of ops that are tested in channels-last, because PyTorch has faults there. Any op that
is not on it gets exactly stock's strides.
"""

from torch.fx import Node

from ..analysis.axes import only_dimension
from ..analysis.calls import (
    CASTS,
    CONVOLUTIONS,
    DROPOUTS,
    ELEMENTWISE,
    NORM,
    POOLS,
    RESHAPES,
    SHUFFLES,
    arguments_of,
    input_of,
    is_everywhere,
    name_of,
)
from ..analysis.values import known, value_of
from ..program import Program

VIEWS = (RESHAPES - {"contiguous"}) | {"getitem", "narrow", "expand"}
RESULT_IS_CONTIGUOUS = frozenset({"linear", "layer_norm", "repeat"})
_ALWAYS = (
    CONVOLUTIONS
    | ELEMENTWISE
    | RESULT_IS_CONTIGUOUS
    | {NORM, "batch_norm", "prelu", "cat", "stack", "interpolate", "clone", "mean", "sum"}
)
_SOMETIMES = (
    VIEWS | CASTS | DROPOUTS | POOLS | SHUFFLES | {"contiguous", "pad", "repeat_interleave"}
)


def is_tested(node: Node) -> bool:
    """Whether the op is one of ours, or is listed here for some arguments."""
    name = name_of(node)
    return name.startswith("our_") or name in _ALWAYS or name in _SOMETIMES


def takes_any_layout(program: Program, node: Node) -> bool:
    name = name_of(node)
    if not value_of(node) or not all(map(_is_known, node.all_input_nodes)):
        return False
    if name in VIEWS or name == "contiguous":
        # A view may turn into a copy, or a copy into the tensor itself.
        tensors = [input for input in node.all_input_nodes if value_of(input)]
        is_plain = name != "getitem" or len(tensors) == 1
        return is_plain and bool(value_of(input_of(node))) and program.memory.is_private(node)
    if name in CASTS:
        return program.memory.roots(node) == {node} or program.memory.is_private(node)
    if name in DROPOUTS:
        return program.permissions.may_change_dropout and program.memory.is_private(node)
    if name == "pad":  # PyTorch's kernels for the other two get a contiguous tensor, if any
        return arguments_of(node, name).get("mode") in ("constant", "replicate", "reflect")
    if name == "repeat_interleave":
        given = arguments_of(node, name)
        dim = only_dimension(given.get("dim"), known(node).rank)
        return type(given.get("repeats")) is int and dim is not None and known(node).rank > 1
    if name in SHUFFLES:
        given = arguments_of(node, name)
        return known(node).rank == 4 and [*map(type, given.values())][1:] == [int]
    if name == "avg_pool2d":  # its CUDA backward is wrong for padded channels-last input
        return is_everywhere(arguments_of(node, name).get("padding"), 0)
    return name in _ALWAYS or name in POOLS


def assigned_source(node: Node) -> Node | None:
    """``source``, if the node is ``target[slices] = source`` and needs no gradient."""
    if name_of(node) != "setitem_" or len(node.all_input_nodes) < 2:
        return None
    target, index, source = node.args
    values = [value_of(target), value_of(source)]
    is_plain = all(value and not value.requires_grad for value in values)
    parts = index if isinstance(index, tuple) else (index,)
    is_sliced = all(isinstance(part, slice) or part is Ellipsis for part in parts)
    fits = is_plain and is_sliced and known(source).rank == known(target).rank
    return source if fits and isinstance(source, Node) and source is not target else None


def _is_known(node: Node) -> bool:
    """Whether it is a plain tensor or no tensor. A subclass may handle an op in its own way."""
    example = node.meta.get("example_value")
    return value_of(node) is not None or not hasattr(example, "stride")
