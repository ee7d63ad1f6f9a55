"""Moves a residual sum into the norm that reads it.

This takes two steps, so that the rewrites between them see an ordinary sum. The first chooses the
sums, and the second, which comes after layouts are chosen, merges them.
"""

import operator
from typing import Any

from torch.fx import Node

from ..calls import CASTS, CONVOLUTIONS, input_of, name_of
from ..gradient_flow import ends_of_gradients
from ..program import Program
from ..values import known, value_of
from .sums import TERM, embedding_of, full_side, sides_of

_SUM = "the residual sum"


def choose_sums(program: Program) -> None:
    taken: set[Node] = set()
    ends = ends_of_gradients(program.graph)
    for norm in program.norms():
        total: Any = norm.kwargs["input"]
        if total in taken or norm.kwargs.get("add") or not _is_residual_sum(total):
            continue
        is_only_input = sum(operand is total for operand in norm.kwargs.values()) == 1
        if not (is_only_input and known(total).order and program.memory.is_private(total)):
            program.leave(norm, _SUM, "it leaves the graph, or is changed in place")
        elif ends[total] != ends[norm] and not _frees_in_stock(total):
            program.leave(norm, _SUM, "a backward pass may reach the sum without the norm")
        elif not program.move_norm(norm, min(total.users)):
            program.leave(norm, _SUM, "another op needs it first")
        elif _may_wait(program, total, norm):
            taken.add(total)
            program.summing_norms.add(norm)
            program.restrided.add(total)


def merge_sums(program: Program) -> None:
    for norm in [norm for norm in program.norms() if norm in program.summing_norms]:
        result: Any = norm.kwargs["input"]
        term = embedding_of(result)
        total: Any = full_side(result) if term else result
        if not (
            _is_residual_sum(total)
            and (not term or len(total.users) == 1)
            and known(total).dtype == known(result).dtype
            and min(result.users) is norm
            and _may_wait(program, total, norm)
            and program.memory.can_move_read([term], result, norm)
        ):
            continue
        if term:
            norm.update_kwarg("add", _before_cast(program, term, norm))
            program.absorb(norm, TERM)
        input, residual = sides_of(total)
        norm.kwargs = {**norm.kwargs, "input": input, "residual": residual}
        program.absorb(norm, _SUM)
        if result.users:
            _return_sum(program, norm, result)
        program.remove(result)


def _is_residual_sum(node: Node) -> bool:
    sides = sides_of(node)
    return bool(sides) and not embedding_of(node) and len({known(s).device for s in sides}) == 1


def _frees_in_stock(total: Node) -> bool:
    """Backward frees what our norm has saved. That only shows if stock allows a second pass."""
    return any(
        name_of(side) in CONVOLUTIONS and known(side).requires_grad for side in sides_of(total)
    )


def _may_wait(program: Program, total: Node, norm: Node) -> bool:
    return program.memory.can_move_read(sides_of(total), total, norm)


def _before_cast(program: Program, term: Node, norm: Node) -> Node:
    """The kernel takes a float32 bias as it is."""
    source: Any = input_of(term) if name_of(term) in CASTS else None
    value = value_of(source)
    is_wider = value and value.is_float and value.dtype.itemsize == 4
    is_as_sum = known(term).dtype == known(norm.kwargs["input"]).dtype  # or the model means it
    if is_wider and is_as_sum and known(source).device == known(term).device:
        return source if program.memory.can_move_read([source, term], term, norm) else term
    return term


def _return_sum(program: Program, norm: Node, total: Node) -> None:
    norm.update_kwarg("returns_sum", True)
    place = norm.next
    output = program.call(place, known(norm), operator.getitem, norm, 0)
    norm.replace_all_uses_with(output, lambda user: user is not output)
    output.meta["example_value"] = norm.meta.pop("example_value", None)
    program.replace(total, program.call(place, known(total), operator.getitem, norm, 1))
