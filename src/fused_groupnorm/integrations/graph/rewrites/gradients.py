"""Undoes what the other rewrites would change about backward, as far as a caller can see."""

import operator
from typing import Any

from torch.fx import Node

from ....spec.operands import NAMES
from .. import autograd_ops, parameter_ops
from ..calls import REORDER, SEEN, input_of, name_of
from ..gradient_flow import ends_of_gradients, shared_gradients
from ..memory import is_opaque
from ..program import Program, readers
from ..values import known, value_of

# A batch's gradients are ready only together, and DDP, or an optimizer in a hook, waits for them.
_MOST_IN_BATCH = 16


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
                _snapshot(program, norm, name, operand)


def _snapshot(program: Program, norm: Node, name: str, operand: Node) -> None:
    """Of a bias rather than of its view, so that it can be batched with the other parameters."""
    source = input_of(operand) if name_of(operand) == "view" and len(operand.users) == 1 else None
    if source and value_of(source) and program.memory.can_move_read([source], operand, norm):
        copy = program.call(operand, known(source), parameter_ops.snapshot, source)
        operand.replace_input_with(source, copy)
    else:
        norm.update_kwarg(name, program.call(norm, known(operand), parameter_ops.snapshot, operand))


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
            own = program.call(user, value_of(input), parameter_ops.with_own_gradient, input)
            user.replace_input_with(input, own)


def batch_parameter_ops(program: Program) -> None:
    """Merges the ops of parameter_ops.py that stand near each other, and are alike."""
    ends = ends_of_gradients(program.graph)
    batches: dict[object, list[list[Node]]] = {}
    for node in program.graph.nodes:
        source: Any = input_of(node) if node.target in parameter_ops.FOR_SEVERAL else None
        value = value_of(source)
        if not (value and source.op == "placeholder"):
            continue
        # Those that no loss reaches together must not have their hooks called together.
        kind = value.dtype, value.device, value.requires_grad, ends[node], *node.kwargs.values()
        runs = batches.setdefault((node.target, *kind), [])
        has_room = runs and len(runs[-1]) < _MOST_IN_BATCH and source < runs[-1][0]
        if has_room and program.memory.can_move_read([source], runs[-1][0], node):
            runs[-1].append(node)
        else:
            runs.append([node])
    for batch in (batch for runs in batches.values() for batch in runs if len(batch) > 1):
        first, op = batch[0], parameter_ops.FOR_SEVERAL[batch[0].target]
        merged = program.call(first, known(first), op, *map(input_of, batch), **first.kwargs)
        for place, node in enumerate(batch):
            node.target, node.args, node.kwargs = operator.getitem, (merged, place), {}
