"""Runs a graph on fake tensors, to learn each node's size in one call without any memory."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.fx import Graph, GraphModule, Node, map_arg

from ... import compat
from ..analysis.calls import FETCH, name_of

Examples = dict[Node, Any]


def examples_of(module: GraphModule, graph: Graph, arguments: Sequence[Any], mode: Any) -> Examples:
    """``mode`` is from ``compat.fake_mode``. Numbers are the real ones."""
    inputs = graph.find_nodes(op="placeholder")
    found: Examples = {  # the mode's weak reference to a weight would stop ``swap_tensors``
        node: mode.from_tensor(given.detach()) if isinstance(given, Tensor) else given
        for node, given in zip(inputs, arguments, strict=True)
    }
    with mode:
        for node in graph.nodes:
            args, kwargs = map_arg((node.args, node.kwargs), found.__getitem__)
            if node.op == "get_attr":
                found[node] = getattr(module, node.target)
            elif name_of(node) == FETCH:
                found[node] = node.target(compat.OBJECT_EXAMPLE)
            elif node.op == "output" or is_bookkeeping(node):
                found[node] = None
            elif node.op != "placeholder":
                found[node] = call(node, args, kwargs)
    return found


def call(node: Node, args: Any, kwargs: Any) -> Any:
    target: Any = node.target
    if node.op == "call_method":
        return getattr(args[0], target)(*args[1:], **kwargs)
    return target(*args, **kwargs)


def is_bookkeeping(node: Node) -> bool:
    """Whether it is one of our own calls that compute nothing, such as one that frees an input."""
    origin = getattr(node.target, "__module__", None) or ""
    is_ours = origin.startswith("fused_groupnorm.") and not name_of(node)
    return node.op == "call_function" and is_ours and not node.users


def storages_in(example: Any) -> Iterator[tuple[int, int]]:
    """The identity and bytes of the memory behind each tensor in a result."""
    for tensor in compat.tensors_in([example]):
        yield compat.storage_identity(tensor), tensor.untyped_storage().nbytes()


def bytes_in(example: Any) -> int:
    return sum(tensor.numel() * tensor.itemsize for tensor in compat.tensors_in([example]))
