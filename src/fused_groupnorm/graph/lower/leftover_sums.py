"""Gives one pass of our own to the biases and residual sums that no norm has taken.

They come before an upsampling or a join. PyTorch takes a pass for each, and the one that adds a
bias runs at less than half the memory's speed, because it broadcasts.
"""

from typing import Any

from torch.fx import Node

from ..absorb.biases import add_bias_separately
from ..analysis.calls import CONVOLUTIONS, SUM
from ..analysis.sums import embedding_of, full_side, sides_of
from ..analysis.values import known
from ..ops import norm_ops
from ..program import Program

_CHANNELS_IN_VECTOR = 8


def add_in_one_pass(program: Program) -> None:
    for conv in program.nodes(*CONVOLUTIONS):
        if _is_worth_it(program, conv) and (total := add_bias_separately(program, conv)):
            program.channels_last.add(total)
    for node in program.nodes("add"):
        term = embedding_of(node)
        if term and _is_worth_it(program, node) and _has_one_dtype(node):
            ours = program.call(node, known(node), norm_ops.summed, input=full_side(node), add=term)
            program.channels_last.add(ours)
            program.replace(node, ours)
    program.refresh()
    for ours in program.nodes(SUM):
        _take_sum_before(program, ours)
        _take_sum_after(program, ours)


def _is_worth_it(program: Program, node: Node) -> bool:
    if node not in program.channels_last:
        return False
    value = known(node)
    has_vectors = value.shape[1] % _CHANNELS_IN_VECTOR == 0
    may_be_large = value.elements >= norm_ops.FEWEST_TO_SUM or not value.is_static
    return has_vectors and may_be_large and not value.requires_grad


def _has_one_dtype(total: Node) -> bool:
    return all(known(side).dtype == known(total).dtype for side in sides_of(total))


def _is_residual_sum(program: Program, node: Node) -> bool:
    is_plain = sides_of(node) and not embedding_of(node) and _has_one_dtype(node)
    return bool(is_plain) and _is_worth_it(program, node)


def _take_sum_before(program: Program, ours: Node) -> None:
    total: Any = ours.kwargs["input"]
    sides = sides_of(total) if _is_residual_sum(program, total) else ()
    if sides and len(total.users) == 1 and program.memory.can_move_read(sides, total, ours):
        ours.kwargs = {**ours.kwargs, "input": sides[0], "residual": sides[1]}
        program.remove(total)


def _take_sum_after(program: Program, ours: Node) -> None:
    if "residual" in ours.kwargs or len(ours.users) != 1:
        return
    (total,) = ours.users
    if _is_residual_sum(program, total) and program.memory.can_move_read(
        ours.all_input_nodes, ours, total
    ):
        (residual,) = (side for side in sides_of(total) if side is not ours)
        total.prepend(ours)
        ours.update_kwarg("residual", residual)
        program.replace(total, ours)
