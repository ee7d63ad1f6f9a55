"""Turns the chosen regions channels-last, and gives stock's strides to all that could tell.

A node is *changed* if its strides may differ from those in the stock model. A changed tensor flows
only into the ops of tolerance.py. Any other op, and the graph's caller, gets it *restored*.
"""

from typing import Any

import torch
from torch.fx import Node

from .. import operations
from ..calls import (
    CONVOLUTIONS,
    POOLS,
    arguments_of,
    input_of,
    is_size_query,
    name_of,
    set_argument,
)
from ..program import Program, readers
from ..values import Order, channels_last, known, value_of
from .regions import MOST_ELEMENTS, activations_of, channels_last_nodes, is_channels_last_in_stock
from .tolerance import RESULT_IS_CONTIGUOUS, tolerates_layouts

_COPYING_FORM = {"view": "reshape", "view_as": "reshape_as"}


def choose_layouts(program: Program) -> None:
    program.channels_last = channels_last_nodes(program)
    _Layouts(program).apply()


class _Layouts:
    def __init__(self, program: Program) -> None:
        self._program, self._memory = program, program.memory
        self._turned = program.channels_last
        self._changed: set[Node] = set()
        self._restored: dict[Node, Node] = {}
        self._entered: dict[Node, Node] = {}
        self._tolerant: set[Node] = set()
        for node in reversed(program.graph.nodes):
            # What is not dense cannot be restored, so its readers have to take it as it comes.
            if tolerates_layouts(program, node) and (
                known(node).order is not None or self._tolerant.issuperset(readers(node))
            ):
                self._tolerant.add(node)

    def apply(self) -> None:
        for node in list(self._program.graph.nodes):
            if node in self._turned:
                self._turn(node)
            changed = [input for input in node.all_input_nodes if input in self._changed]
            if node not in self._tolerant:
                for input in () if is_size_query(node) else changed:
                    node.replace_input_with(input, self._restore(input, node))
            elif changed and name_of(node) not in RESULT_IS_CONTIGUOUS:
                self._changed.add(node)
                self._adapt(node)
            if node in self._program.restrided or node in self._turned:
                self._changed.add(node)
            if node in self._changed and self._is_pinned(node):
                self._pin(node)

    def _turn(self, node: Node) -> None:
        order = channels_last(known(node).rank)
        if name_of(node) == "contiguous":
            source = input_of(node)
            node.op, node.target, node.kwargs = "call_function", operations.reordered, {}
            node.args = source, order, self._order_now(source)
            return
        for input in activations_of(node):
            is_as_wanted = is_channels_last_in_stock(input) and input not in self._changed
            if input not in self._turned and not is_as_wanted:
                node.replace_input_with(input, self._enter(input, node, order))
        if name_of(node) in (*POOLS, "interpolate") and not known(node).is_static:
            source = input_of(node)
            growth = -(-known(node).elements // known(source).elements)
            limit = MOST_ELEMENTS // (growth + 1)
            safe = self._program.call(
                node, known(source), operations.contiguous_above, source, limit
            )
            self._changed.add(safe)
            node.replace_input_with(source, safe)

    def _enter(self, node: Node, user: Node, order: Order) -> Node:
        entered = self._entered.get(node)
        if entered is None or not self._memory.can_move_read([node], entered, user):
            arguments = node, order, self._order_now(node)
            entered = self._program.call(user, known(node), operations.reordered, *arguments)
            self._entered[node] = entered
            self._changed.add(entered)
            self._turned.add(entered)
        return entered

    def _restore(self, node: Node, user: Node) -> Node:
        if node not in self._restored:
            # Past a barrier, gradients might be off.
            place = node.next if self._memory.has_barrier(node, user) else user
            arguments = node, known(node).order, self._order_now(node)
            restored = self._program.call(place, known(node), operations.reordered, *arguments)
            restored.meta["example_value"] = node.meta.get("example_value")
            self._restored[node] = restored
        return self._restored[node]

    def _is_pinned(self, node: Node) -> bool:
        """Whether all readers must share one tensor: it is written to, or seen from outside."""
        return known(node).order is not None and not self._memory.is_private(node)

    def _pin(self, node: Node) -> None:
        users = readers(node)
        restored = self._restore(node, node.next)
        for user in users:
            user.replace_input_with(node, restored)

    def _order_now(self, node: Node) -> Order | None:
        """For its gradient, where a wrong guess costs only time."""
        if node in self._turned:
            return channels_last(known(node).rank)
        return None if node in self._changed else known(node).order

    def _adapt(self, node: Node) -> None:
        name = name_of(node)
        if node.op == "call_method" and name in _COPYING_FORM:
            node.target = _COPYING_FORM[name]
            node.kwargs = {"shape" if k == "size" else k: v for k, v in node.kwargs.items()}
        elif name in CONVOLUTIONS and _is_distributed():
            self._keep_gradient_strides(node)

    def _keep_gradient_strides(self, conv: Node) -> None:
        """DDP warns if a gradient's strides differ, even in dimensions of size 1."""
        weight: Any = arguments_of(conv, name_of(conv)).get("weight")
        value = value_of(weight)
        if not (value and value.requires_grad and value.order == tuple(range(value.rank))):
            return
        if value.shape[1] == 1 or set(value.shape[2:]) == {1}:
            flat = self._program.call(conv, None, "flatten", weight)
            set_argument(conv, "weight", self._program.call(conv, value, "view_as", flat, weight))


def _is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()
