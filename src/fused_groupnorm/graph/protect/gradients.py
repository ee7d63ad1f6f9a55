"""Undoes what the other rewrites would change about backward, as far as a caller can see."""

import operator
from typing import Any

from torch.fx import Node

from ..analysis.calls import CONVOLUTIONS, REORDER, SEEN, input_of, name_of
from ..analysis.gradient_flow import ends_of_gradients, shared_gradients
from ..analysis.norm_call import NormCall
from ..analysis.values import known, value_of
from ..ops import autograd_ops, conv_ops, parameter_ops
from ..program import Program, readers

# A batch's gradients are ready only together, and DDP, or an optimizer in a hook, waits for them.
_MOST_IN_BATCH = 16
_DO_NOT_SAVE_THEIR_RESULT = CONVOLUTIONS | {"add", "sub", "mul", "batch_norm", "linear"}


def copy_what_may_change(program: Program) -> None:
    """Gives each norm copies of what the program may overwrite before backward.

    Our norm saves more than the ops that it replaces: biases, terms and what they are added to.
    """
    for norm in program.norms():
        for name, operand in operands_that_may_change(program, norm).items():
            _snapshot(program, norm, name, operand)


def operands_that_may_change(program: Program, norm: Node) -> dict[str, Node]:
    """The operands that our norm saves and stock does not, and that may change before backward."""
    call = NormCall.of(norm)
    unsaved = ("front", "input", "residual") if call.residual else ("front",)  # it saves their sum
    return {
        name: operand
        for name, operand in call.tensors().items()
        if known(norm).requires_grad
        and name not in unsaved
        and program.memory.may_change_after(operand, norm)
        and not _is_safe(program, operand)
    }


def _snapshot(program: Program, norm: Node, name: str, operand: Node) -> None:
    """Gives the norm a copy. That of a bias is made before its view, so that it can be batched."""
    source = input_of(operand) if name_of(operand) == "view" and len(operand.users) == 1 else None
    if source and value_of(source) and program.memory.can_move_read([source], operand, norm):
        copy = program.call(operand, known(source), parameter_ops.snapshot, source)
        operand.replace_input_with(source, copy)
    else:
        copy = program.call(norm, known(operand), parameter_ops.snapshot, operand)
        program.substitute(norm, **{name: copy})


def _is_safe(program: Program, operand: Any) -> bool:
    """Whether stock saves it too, or it is a copy already."""
    if operand in program.saved_in_stock:
        return True
    if name_of(operand) not in (REORDER, SEEN):
        return False
    source = input_of(operand)
    is_entry = operand.target is autograd_ops.reordered and source.op == "placeholder"
    return (is_entry and not known(source).is_dense_in(operand.args[1])) or _is_safe(
        program, source
    )


def activate_in_place_again(program: Program) -> None:
    """Backward would keep the input of these activations, where stock's keeps only their result."""
    for node in filter(program.were_in_place.__contains__, program.nodes("leaky_relu", "elu")):
        source = input_of(node)
        is_spare = name_of(source) in _DO_NOT_SAVE_THEIR_RESULT and readers(source) == [node]
        if is_spare and known(node).requires_grad:
            node.update_kwarg("inplace", True)


def mend_weight_gradients(program: Program) -> None:
    """Has channels-last convolutions give a contiguous weight a contiguous gradient."""
    for conv in filter(program.mends_weight_gradient.__contains__, list(program.graph.nodes)):
        program.call(conv.next, known(conv), conv_ops.with_contiguous_weight_gradient, conv)
    program.mends_weight_gradient.clear()


def separate_gradients(program: Program) -> None:
    """Gives an input a gradient of its own, if it would share one that it does not in stock.

    Two biases that are now added to each other get one gradient, for example. Both ``.grad`` would
    be that memory, and each later backward pass would add to it twice.
    """
    for input in with_new_shares(program):
        for user in readers(input):  # each on its own, since they may run under different modes
            if user.op != "output":
                own = program.call(user, value_of(input), parameter_ops.with_own_gradient, input)
                user.replace_input_with(input, own)


def with_new_shares(program: Program) -> list[Node]:
    """The inputs to separate. None may keep the shared gradient, which its hooks could change."""
    return [
        input
        for input, shares in shared_gradients(program.graph).items()
        if shares - program.shared_in_stock[input]
        and not program.memory.is_written_after(input, input)
    ]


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
