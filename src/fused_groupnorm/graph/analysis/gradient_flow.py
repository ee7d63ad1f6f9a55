"""What backward will do with a graph: where gradients come from, and which share memory."""

import collections
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Graph, Node

from .calls import (
    CASTS,
    CONVOLUTIONS,
    COPY,
    NORM,
    REORDER,
    RESHAPES,
    SEEN,
    SMALL_OP,
    SNAPSHOT,
    input_of,
    is_size_query,
    name_of,
)
from .memory import NUMBERS, is_opaque
from .norm_call import NormCall
from .values import Value, known, value_of

# Their backward passes on the very tensor that it gets, or may do so.
_PASSES_GRADIENT = CASTS | {"add", "add_", "sub", "sub_", "clone", "contiguous", REORDER, SNAPSHOT}
# Theirs passes on a view of it.
_VIEWS_GRADIENT = (RESHAPES - {"contiguous"}) | {"cat", "stack", "expand", "expand_as", COPY}
# Their gradients have the same strides, whatever those of the gradient that they get.
_RESETS_STRIDES = CONVOLUTIONS | {NORM, SMALL_OP, "linear", "layer_norm", "narrow"}


class Share(NamedTuple):
    """One gradient may lie in the memory of another."""

    other: Node | int  # an input of the graph, or the place of an output
    # Autograd copies a tensor that is in use before it keeps it as ``.grad``, but not a view of it.
    is_view: bool


def ends_of_gradients(graph: Graph) -> dict[Node, int]:
    """For each node, a bit for every place from which a gradient may come back to it."""
    ends: dict[Node, int] = {}
    for number, node in enumerate(reversed(graph.nodes)):
        ends[node] = 0
        for user in node.users if _may_have_gradient(node) else ():
            name = name_of(user)
            if user.op == "output" or is_opaque(user) or name.endswith("_"):
                ends[node] |= 1 << number
            elif not name.endswith("_as") or node is input_of(user):
                ends[node] |= ends[user]
    return ends


def exposed_gradients(graph: Graph) -> set[Node]:
    """The tensors whose gradient's strides may show outside the graph."""
    exposed: set[Node] = set()
    for node in graph.nodes:
        is_outside = node.op == "placeholder" or name_of(node) == SEEN or is_opaque(node)
        passes_on = name_of(node) not in _RESETS_STRIDES
        if _may_have_gradient(node) and (
            is_outside or (passes_on and not exposed.isdisjoint(node.all_input_nodes))
        ):
            exposed.add(node)
    return exposed


def shared_gradients(graph: Graph) -> dict[Node, set[Share]]:
    """For each input of the graph, the gradients whose memory its own may share."""
    ends = ends_of_gradients(graph)
    outputs = graph.output_node().all_input_nodes
    # The buffers that a node's gradient may lie in, each with whether it is a view of that buffer.
    buffers: dict[Node, set[tuple[object, bool]]] = {}
    for node in reversed(graph.nodes):
        users = [user for user in node.users if ends[node] and (ends[user] or user.op == "output")]
        reaches = [ends[user] for user in users]
        # A sum of two gradients is a new tensor, but a backward pass may bring only one of them.
        is_summed = reaches.count(ends[node]) > 1
        buffers[node] = {(node, False)} if is_summed else set()
        for user in () if is_summed else users:
            if user.op == "output":
                buffers[node].add((outputs.index(node), False))
            elif name_of(user) == SNAPSHOT and len(user.args) > 1:  # a batch: one result for each
                for item in (item for item in user.users if user.args[item.args[1]] is node):
                    buffers[node] |= buffers[item]
            else:
                buffers[node] |= _buffers_from(user, node, buffers[user])

    inputs = graph.find_nodes(op="placeholder")
    holders: dict[Any, list[Share]] = collections.defaultdict(list)
    holders.update({place: [Share(place, False)] for place in range(len(outputs))})
    for input in inputs:
        for buffer, is_view in buffers[input]:
            holders[buffer].append(Share(input, is_view))
    return {
        input: {
            Share(other, is_view or is_other_view)
            for buffer, is_view in buffers[input]
            for other, is_other_view in holders[buffer]
            if other is not input
        }
        for input in inputs
    }


def _buffers_from(
    user: Node, node: Node, own: set[tuple[object, bool]]
) -> set[tuple[object, bool]]:
    """The buffers of the gradient that ``user`` gives to ``node``. ``own`` are the user's."""
    name, value, result = name_of(user), value_of(node), value_of(user)
    if name == NORM and value:
        call = NormCall.of(user)
        if node in (call.input, call.residual, call.add) and value.shape == known(call.input).shape:
            return {((user, "sum"), value.rank == 3)}  # the kernel sees rank 3 through a view
    elif name in _VIEWS_GRADIENT:
        return {(buffer, True) for buffer, _ in own}
    elif name in _PASSES_GRADIENT and value and result and _is_alike(value, result):
        return own
    return {((user, node), False)}


def _is_alike(one: Value, other: Value) -> bool:
    return (one.shape, one.dtype) == (other.shape, other.dtype)


def _may_have_gradient(node: Node) -> bool:
    value = value_of(node) or node.meta.get("example_value")
    if isinstance(value, NUMBERS):
        return False
    is_tensor = value_of(node) is not None or isinstance(value, Tensor)
    return bool(getattr(value, "requires_grad", False)) if is_tensor else not is_size_query(node)
