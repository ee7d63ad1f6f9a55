"""Tidies the arithmetic on sizes in a graph for any size.

Dynamo records it as the model spells it, so two ops with equal sizes would not look alike.
"""

from typing import Any

import torch
from torch.fx import Node, map_arg

from ..analysis.calls import is_size_query, name_of
from ..analysis.memory import is_size
from ..analysis.values import value_of
from ..program import Program


def simplify_sizes(program: Program) -> None:
    """Computes each size once, writes the constant ones out, and drops those that nothing reads."""
    first: dict[object, Node] = {}
    for node in list(program.graph.nodes):
        example = node.meta.get("example_value")
        if node.target is torch.Size and isinstance(node.args[0], tuple | list):
            _give_to_ops(node, tuple(node.args[0]))
        elif isinstance(example, torch.SymInt) and example.node.has_hint():
            formula = example.node.expr
            same = int(formula) if formula.is_number else first.setdefault(formula, node)
            if same is not node:
                _give_to_ops(node, same)
    for node in reversed(program.graph.nodes):
        is_arithmetic = node.target in (torch.Size, torch.sym_sum) or is_size(node)
        if is_arithmetic and not node.users and node.op != "placeholder":
            program.graph.erase_node(node)


def _give_to_ops(node: Node, value: Any) -> None:
    """Replaces the node in PyTorch's ops. Any other user may need the very object."""
    for user in list(node.users):
        is_op = name_of(user) and value_of(user) and not is_size_query(user)
        if is_op or (isinstance(value, Node) and user.op != "output") or user.target is torch.Size:
            arguments = map_arg((user.args, user.kwargs), lambda x: value if x is node else x)
            user.args, user.kwargs = arguments
