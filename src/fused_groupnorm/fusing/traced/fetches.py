"""The nodes that fetch a layer's weights from whoever manages them, and hand them back.

The rewrites take fetched weights for ordinary tensors, and may read them late: a norm adds the
bias of the convolution before it. But weights are good only until they are handed back, which must
be before the next layer fetches. So once the graph is final, whatever it reads later is copied.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.fx import Graph, GraphModule, Node

from ... import compat, quirks
from ...graph.analysis.calls import FETCH, HIDDEN, IS_FETCH, is_size_query, name_of
from ...graph.analysis.memory import Memory, is_opaque
from ...graph.analysis.values import known

_LAYERS_BETWEEN_CHECKS = 8  # of whether the user has cancelled


class _Held(threading.local):
    hand_back: Callable[[], None] | None = None


_held = _Held()


def target_for(function: Any, args: Any, kwargs: Any, number: int) -> Callable[..., Any] | None:
    """The function of the node that stands for a graph's call of this number. None to trace it."""
    fetch = quirks.fetch_for(function, args, kwargs)
    if fetch is None:
        return None
    layer, options, rest = args[0], fetch.options, (None,) * (fetch.results - 2)
    shape, strides = layer.weight.shape, layer.weight.stride()
    bias_form = layer.bias is not None and (
        layer.bias.shape,
        options["bias_dtype"] or layer.bias.dtype,
    )
    may_cancel, node = number % _LAYERS_BETWEEN_CHECKS == 0, object()

    def fetched_weights(layer: nn.Module, copied: tuple[int, ...] = ()) -> tuple[Any, ...]:
        if layer is compat.OBJECT_EXAMPLE:
            device = options["device"]
            weight = torch.empty_strided(shape, strides, dtype=options["dtype"], device=device)
            bias = weight.new_empty(bias_form[0], dtype=bias_form[1]) if bias_form else None
            return weight, bias, *rest
        if may_cancel:
            fetch.raise_if_cancelled()
        weight, bias, _held.hand_back, notes = fetch(layer)
        if notes and (ready := notes.get((node, copied))):
            return ready  # type: ignore[no-any-return]
        if weight.shape != shape or bias_form != (bias is not None and (bias.shape, bias.dtype)):
            raise RuntimeError(f"a patch has changed the shape of a {type(layer).__name__}")
        given = weight
        if weight.stride() != strides:
            weight = weight.new_empty_strided(shape, strides).copy_(weight)
        if copied and _held.hand_back:
            weight = weight.clone() if 0 in copied else weight
            bias = bias.clone() if 1 in copied and bias is not None else bias
        if notes is not None and (weight is given or len(shape) == 1):  # it keeps no large copy
            notes[node, copied] = weight, bias, *rest
        return weight, bias, *rest

    setattr(fetched_weights, IS_FETCH, True)
    return fetched_weights


def hand_back() -> None:
    function, _held.hand_back = _held.hand_back, None
    if function is not None:
        function()


def has_fetches(module: GraphModule) -> bool:
    return any(name_of(node) == FETCH for node in module.graph.nodes)


def schedule(module: GraphModule) -> None:
    """Hands each layer's weights back after their last use, and copies those that are late."""
    graph, memory = module.graph, Memory(module.graph)
    end = graph.output_node()
    for node in [node for node in graph.nodes if name_of(node) == FETCH]:
        _let_smaller_layers_ahead(node, memory, end)
    for node in reversed(list(graph.nodes)):
        if name_of(node) == FETCH:
            last_uses = {part: _last_use(part, memory, end) for part in node.users}
            if late := {part.args[1] for part, use in last_uses.items() if not use < end}:
                node.args = node.args[0], tuple(sorted(late))
            with graph.inserting_after(max([node, *(u for u in last_uses.values() if u < end)])):
                graph.call_function(hand_back)
        if name_of(node) in (FETCH, HIDDEN):  # a hidden module has layers too
            end = node


def _let_smaller_layers_ahead(fetch: Node, memory: Memory, end: Node) -> None:
    """A convolution may wait for the norm after it, whose weights are then cheaper to copy."""
    weight = _weight_of(fetch)
    last, node, between = _last_use(weight, memory, end) if weight else fetch, fetch, []
    while node is not last and last is not end:
        node = node.next
        between += [node] * (name_of(node) in (FETCH, HIDDEN))
    if not between or HIDDEN in map(name_of, between) or memory.has_barrier(fetch, last):
        return
    if (
        sum(known(other).elements for other in map(_weight_of, between) if other)
        < known(weight).elements
    ):
        for other in between:
            for moved in (other, *sorted(other.users)):
                fetch.prepend(moved)


def _weight_of(fetch: Node) -> Node | None:
    return next((part for part in fetch.users if part.args[1] == 0), None)


def copy_all(graph: Graph) -> None:
    """For strips, which read the weights of several layers by turns."""
    for node in [node for node in graph.nodes if name_of(node) == FETCH]:
        node.args = node.args[0], (0, 1)
        with graph.inserting_after(node):
            graph.call_function(hand_back)


def _last_use(tensor: Node, memory: Memory, end: Node) -> Node:
    """The last node that reads the tensor or a view of it, or ``end`` if that may be later."""
    last, pending, seen = tensor, [tensor], {tensor}
    while pending:
        for user in pending.pop().users:
            if is_size_query(user) or user in seen:
                continue
            if not user < end or is_opaque(user):
                return end
            last = max(last, user)
            seen.add(user)
            if memory.roots(user) & memory.roots(tensor):
                pending.append(user)
    return last


def guarded(forward: Callable[..., Any]) -> Callable[..., Any]:
    """The graph as a function that also hands weights back when it fails."""

    def run(*arguments: Any) -> Any:
        try:
            return forward(*arguments)
        finally:
            hand_back()

    return run
