"""Undoes what the other rewrites would change about backward, as far as a caller can see."""

from typing import Any

from torch.fx import Node

from ....spec.operands import NAMES
from .. import autograd_ops
from ..calls import REORDER, SEEN, input_of, name_of
from ..gradient_flow import shared_gradients
from ..memory import is_opaque
from ..program import Program, readers
from ..values import known, value_of


def mark_seen_tensors(program: Program) -> None:
    """Keeps every rewrite from looking past a tensor that code outside the graph gets too.

    That code may ask for its gradient, which must hold the share of each of its readers.
    """
    for node in list(program.graph.nodes):
        value, users = value_of(node), readers(node)
        inside = [user for user in users if user.op != "output" and not is_opaque(user)]
        if value and value.requires_grad and node.op != "placeholder" and [] != inside != users:
            mark = program.call(node.next, value, autograd_ops.seen, node)
            mark.meta["example_value"] = node.meta.get("example_value")
            for user in inside:
                user.replace_input_with(node, mark)


def unmark_seen_tensors(program: Program) -> None:
    for mark in program.nodes(SEEN):
        program.bypass(mark, input_of(mark))


def copy_what_may_change(program: Program) -> None:
    """Our norm saves more than the ops that it replaces: biases, terms and what they are added to.

    A program may overwrite those before backward, so the norm gets a copy.
    """
    for norm in program.norms():
        has_sum = "residual" in norm.kwargs  # which is saved in place of the two summands
        for name in NAMES if known(norm).requires_grad else ():
            operand = norm.kwargs.get(name)
            if not isinstance(operand, Node) or (has_sum and name in ("input", "residual")):
                continue
            if program.memory.may_change_after(operand, norm) and not _is_safe(program, operand):
                copy = program.call(norm, known(operand), autograd_ops.snapshot, operand)
                norm.update_kwarg(name, copy)


def _is_safe(program: Program, operand: Any) -> bool:
    """Whether stock saves it too, or it is a copy already."""
    if operand in program.saved_in_stock:
        return True
    if name_of(operand) != REORDER:
        return False
    source = input_of(operand)
    is_entry = operand.target is autograd_ops.reordered and source.op == "placeholder"
    return (is_entry and not known(source).is_dense_in(operand.args[1])) or _is_safe(
        program, source
    )


def separate_gradients(program: Program) -> None:
    """Gives an input a gradient of its own, if it would share one that it does not in stock.

    Two biases that are now added to each other get one gradient, for example. Both ``.grad`` would
    be that memory, and each later backward pass would add to it twice.
    """
    separated: set[object] = set()
    for input, shares in shared_gradients(program.graph).items():
        new = {share.other for share in shares - program.shared_in_stock[input]}
        users = [user for user in readers(input) if user.op != "output"]
        if new <= separated or not users or program.memory.is_written_after(input, input):
            continue
        separated.add(input)
        for user in users:  # each on its own, since they may run under different grad modes
            own = program.call(user, value_of(input), autograd_ops.with_own_gradient, input)
            user.replace_input_with(input, own)
