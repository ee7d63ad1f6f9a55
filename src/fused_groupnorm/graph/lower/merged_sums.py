"""Moves each residual sum that absorb/residuals.py has chosen into its norm."""

import operator
from typing import Any

from torch.fx import Node

from ..analysis.calls import CASTS, input_of, name_of
from ..analysis.norm_call import NormCall
from ..analysis.sums import RESIDUAL_SUM, TERM, embedding_of, full_side, is_residual_sum, sides_of
from ..analysis.values import Value, known, value_of
from ..program import Program


def merge_sums(program: Program) -> None:
    for norm in [norm for norm in program.norms() if norm in program.summing_norms]:
        result = NormCall.of(norm).input
        term = embedding_of(result)
        total: Any = full_side(result) if term else result
        if not (
            NormCall.of(norm).has_room_for("residual")
            and is_residual_sum(total)
            and (not term or len(total.users) == 1)
            and known(total).dtype == known(result).dtype
            and min(result.users) is norm
            and program.memory.can_move_read(sides_of(total), total, norm)
            and program.memory.can_move_read([term], result, norm)
        ):
            continue
        input, residual = sides_of(total)
        add = term and _before_cast(program, term, norm)
        program.extend_norm(norm, input=input, residual=residual, add=add)
        if term:
            program.note_absorbed(norm, TERM)
        program.note_absorbed(norm, RESIDUAL_SUM)
        if result.users:
            program.replace(result, return_sum(program, norm, known(result)))
        program.remove(result)


def _before_cast(program: Program, term: Node, norm: Node) -> Node:
    """The float32 bias behind a cast to the sum's dtype, which the kernel takes as it is."""
    source: Any = input_of(term) if name_of(term) in CASTS else None
    value = value_of(source)
    is_wider = value and value.is_float and value.dtype.itemsize == 4
    is_as_sum = known(term).dtype == known(NormCall.of(norm).input).dtype  # or the model means it
    if is_wider and is_as_sum and known(source).device == known(term).device:
        return source if program.memory.can_move_read([source, term], term, norm) else term
    return term


def return_sum(program: Program, norm: Node, value: Value) -> Node:
    """Has the norm return what it normalises too, and gives the node of that."""
    program.extend_norm(norm, returns_sum=True)
    place = norm.next
    output = program.call(place, known(norm), operator.getitem, norm, 0)
    norm.replace_all_uses_with(output, lambda user: user is not output)
    output.meta["example_value"] = norm.meta.pop("example_value", None)
    return program.call(place, value, operator.getitem, norm, 1)
