"""Keeps every rewrite from looking past a tensor that code outside the graph gets too.

That code may ask for its gradient, which must hold the share of each of its readers. So until the
last phase they read it through a mark, which no rewrite's pattern matches.
"""

from torch.fx import Node

from ..analysis.calls import SEEN, input_of, name_of
from ..analysis.memory import is_opaque
from ..analysis.values import known, value_of
from ..ops import autograd_ops
from ..program import Program, readers


def mark_seen_tensors(program: Program) -> None:
    for node in list(program.graph.nodes):
        if users := unmarked_readers(node):
            mark = program.call(node.next, known(node), autograd_ops.seen, node)
            mark.meta["example_value"] = node.meta.get("example_value")
            for user in users:
                user.replace_input_with(node, mark)


def unmark_seen_tensors(program: Program) -> None:
    for mark in program.nodes(SEEN):
        if mark in program.saved_in_stock:
            program.saved_in_stock.add(input_of(mark))
        program.bypass(mark, input_of(mark))


def unmarked_readers(node: Node) -> list[Node]:
    """The ops that read a tensor directly, if it has a gradient and is seen from outside."""
    value, users = value_of(node), readers(node)
    outside = [user for user in users if user.op == "output" or is_opaque(user)]
    if not (outside and value and value.requires_grad) or node.op == "placeholder":
        return []
    return [user for user in users if user not in outside and name_of(user) != SEEN]
