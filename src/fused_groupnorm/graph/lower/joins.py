"""Removes the passes around a UNet's skip connections, and those of their gradients."""

import operator
from collections.abc import Sequence
from typing import Any

from torch.fx import Node

from ..absorb.biases import add_bias_separately
from ..analysis.axes import only_dimension
from ..analysis.calls import CONVOLUTIONS, NORM, arguments_of, name_of
from ..analysis.gradient_flow import ends_of_gradients
from ..analysis.norm_call import NormCall
from ..analysis.sums import embedding_of, full_side, sides_of
from ..analysis.values import known, value_of
from ..ops import copies, joins, norm_ops
from ..own_convolutions import own_convolution
from ..program import Program, readers
from .merged_sums import return_sum

_MOST_TERMS = 4  # of one part


def sum_into_joins(program: Program) -> None:
    """Has the sums before a ``cat`` of channels write their parts of its result.

    A skip connection is still copied, which takes under 1% of a UNet's step. Reading two sources
    would not pay: the shortcut would need a second matrix product, which costs about as much.
    Writing the skip in place would hold the whole result from the encoder on, and cuDNN would
    copy the skip anyway where it is downsampled.
    """
    if not program.permissions.runs_eagerly:
        return
    for node in list(program.graph.nodes):
        if not (
            node in program.channels_last and _is_large(node) and program.memory.is_private(node)
        ):
            continue
        if parts := _joined_channels(node):
            _join(program, node, [_terms_of(program, part, node, parts) for part in parts])
        elif known(node).requires_grad and NORM in map(name_of, node.users):
            _join_alone(program, node)


def add_gradients_in_norms(program: Program) -> None:
    """Has a norm hand its input to the other readers, so that its backward adds their gradient."""
    norms = [norm for norm in program.norms() if known(norm).requires_grad]
    if not (norms and program.permissions.runs_eagerly):
        return
    ends = ends_of_gradients(program.graph)
    for norm in norms:
        call = NormCall.of(norm)
        input, value = call.input, known(call.input)
        is_plain = call.roles_of(input) == ["input"] and not (call.add or call.residual)
        if not (
            is_plain and value.requires_grad and norm in program.channels_last and _is_large(input)
        ):
            continue
        ends = ends if input in ends else ends_of_gradients(program.graph)  # another norm's result
        if ends[input] != ends[norm] or not program.memory.is_private(input):
            continue
        if not program.move_norm(norm, readers(input)[0]):
            continue
        others = [user for user in readers(input) if user is not norm]
        if others and program.memory.has_barrier(norm, others[-1]):
            continue
        if others:
            program.note_absorbed(norm, "the sum of its input's gradients")
        if _take_bias_gradients(program, norm, input) or others:
            handed_on = return_sum(program, norm, value)
            if input in program.in_other_layout:
                program.in_other_layout.add(handed_on)
            for user in others:
                user.replace_input_with(input, handed_on)


def _is_large(node: Node) -> bool:
    return known(node).traced_elements >= norm_ops.FEWEST_TO_SUM


def _joined_channels(node: Node) -> list[Node]:
    given = arguments_of(node, "cat")
    parts, dim = node.args if node.target is copies.joined else map(given.get, ("input", "dim"))
    if not isinstance(parts, tuple | list) or only_dimension(dim, known(node).rank) != 1:
        return []
    values = [value_of(part) for part in parts]
    kind = known(node).dtype, known(node).rank
    return list(parts) if all(v and (v.dtype, v.rank) == kind for v in values) else []


def _terms_of(
    program: Program, part: Node, reader: Node, beside: Sequence[Node], most: int = _MOST_TERMS
) -> list[Node]:
    """Terms that add up to the part, and that can be read at ``reader``. The first is full-size."""
    if most < 2 or len(part.users) > 1 or beside.count(part) > 1:
        return [part]
    return _split(program, _with_bias_apart(program, part), reader, most)


def _with_bias_apart(program: Program, node: Node) -> Node:
    is_biased = name_of(node) in CONVOLUTIONS and not own_convolution(node)  # ours adds for free
    total = (
        add_bias_separately(program, node) if is_biased and node in program.channels_last else None
    )
    program.channels_last.update(filter(None, [total]))
    return total or node


def _split(program: Program, total: Node, reader: Node, most: int) -> list[Node]:
    sides = sides_of(total) if total in program.channels_last else ()
    if not sides or any(known(side).dtype != known(total).dtype for side in sides):
        return [total]
    first, second = full_side(total), embedding_of(total) or sides[1]
    is_free = any(map(own_convolution, (*sides, *sides_of(first))))
    if is_free or not program.memory.can_move_read(sides, total, reader):
        return [total]
    terms = _terms_of(program, first, reader, sides, most - 1)
    return terms + _terms_of(program, second, reader, sides, most - len(terms))


def _join_alone(program: Program, node: Node) -> None:
    """A sum that its norm could not take is still one pass, and leaves biases' gradients to it."""
    total = _with_bias_apart(program, node)
    if len(terms := _split(program, total, total, _MOST_TERMS)) > 1:
        _join(program, total, [terms])


def _join(program: Program, old: Node, parts: list[list[Node]]) -> None:
    value, terms = known(old), [term for part in parts for term in part]
    join = program.call(old, value, joins.joined_sums, tuple(map(len, parts)), *terms)
    result = program.call(old, value, operator.getitem, join, 0)
    program.channels_last.add(result)
    program.in_other_layout.add(old)
    program.replace(old, result)


def _take_bias_gradients(program: Program, norm: Node, input: Any) -> bool:
    """Has the norm, which sums its input's gradient by channel anyway, serve the biases in it."""
    if name_of(input) != "getitem" or input.args[0].target is not joins.joined_sums:
        return False
    join, value = input.args[0], known(input)
    if all(known(term).shape[2:] == value.shape[2:] for term in join.args[1:]):
        return False
    term = value._replace(shape=(value.shape[1], *[1] * (value.rank - 2)), order=None)
    norm.update_kwarg("summed_term", program.call(norm, term, operator.getitem, join, 1))
    program.note_absorbed(norm, "the gradients of the biases before it")
    return True
