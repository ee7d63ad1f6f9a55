"""Moves convolutions' biases and time embeddings into the norms that read them.

PyTorch adds a bias in a slow pass of its own, and sums its gradient in another. A norm does both
for free. So a tensor may go on without its per-channel term, which is then *owed*: a norm takes it
as ``add``, and a residual sum owes what both its sides owe. What is still owed when another op
needs the tensor is added then, in one pass for all, or with the sum that a norm takes.
"""

import operator
from typing import Any

import torch
from torch.fx import Node

from ..analysis.axes import dimension_after
from ..analysis.calls import (
    CONVOLUTIONS,
    NORM,
    arguments_of,
    has_geometry,
    input_of,
    name_of,
    set_argument,
)
from ..analysis.norm_call import NormCall
from ..analysis.sums import TERM, embedding_of, full_side, sides_of
from ..analysis.values import known, value_of
from ..ops import conv_ops
from ..program import Program, only_reader, readers


def move_biases_past_views(program: Program) -> None:
    """Adds a convolution's bias after the views that unfold its batch into frames again."""
    for conv in program.nodes(*CONVOLUTIONS):
        end, dim = conv, 1 if _bias(conv) else None
        while dim is not None and (view := only_reader(end)) and input_of(view) is end:
            if (after := dimension_after(view, dim)) is None or not value_of(view):
                break
            end, dim = view, after
        if end is conv or dim != 1 or not known(end).order:
            continue
        is_wanted = any(name_of(user) == NORM or sides_of(user) for user in readers(end))
        if is_wanted and program.memory.can_move_read([_bias(conv)], conv, end):
            _settle(program, end, _take_bias(program, conv, end))


def defer_biases(program: Program) -> None:
    deferred = _worth_deferring(program)
    owed: dict[Node, Node] = {}
    skipped_sums: list[Node] = []
    for node in list(program.graph.nodes):
        if name_of(node) == NORM:
            _give_to_norm(program, node, owed)
        elif name_of(node) in CONVOLUTIONS and node in deferred:
            term = owed.get(input_of(node))
            owed[node] = _convolve(program, node, term) if term else _take_bias(program, node, node)
        elif name_of(node) == "contiguous" and input_of(node) in owed:
            owed[node] = owed[input_of(node)]
        elif sides := sides_of(node):
            terms, embedding = [owed[side] for side in sides if side in owed], embedding_of(node)
            if embedding and node in deferred and _may_skip(program, node):
                owed[node] = _total(program, node, [*terms, embedding])
                skipped_sums.append(node)
            elif embedding and terms:
                total = _total(program, node, [*terms, embedding])
                node.replace_input_with(embedding, _cast(program, node, total, known(node).dtype))
            elif terms and node in deferred:
                owed[node] = _total(program, node, terms)
            elif terms:
                _settle(program, node, _total(program, node, terms))
    for node in reversed(skipped_sums):
        program.restrided.update(readers(node))
        program.bypass(node, full_side(node))


def add_bias_separately(program: Program, conv: Node) -> Node | None:
    """Moves a convolution's bias into a sum after it, which it returns. None without a bias."""
    return _bias(conv) and _settle(program, conv, _take_bias(program, conv, conv))


def _worth_deferring(program: Program) -> set[Node]:
    """The nodes whose term ends in norms, or in a sum where it meets another term."""
    nodes = list(program.graph.nodes)
    taken = {NormCall.of(norm).input for norm in program.summing_norms}
    may_owe: set[Node] = set()
    for node in reversed(nodes):
        if value_of(node) and node not in taken and _readers_take_term(program, node, may_owe):
            may_owe.add(node)

    terms: dict[Node, int] = {}  # how many meet in a node
    for node in nodes:
        sources = (input_of(node),) if name_of(node) == "contiguous" else sides_of(node)
        own = _bias(node) or embedding_of(node)
        terms[node] = sum(source in may_owe and terms[source] > 0 for source in sources)
        terms[node] += bool(own and program.memory.is_constant_after(own, node))

    deferred: set[Node] = set()
    for node in reversed(nodes):
        if (node in may_owe and terms[node]) and all(
            name_of(user) == NORM or user in deferred or user in taken or terms[user] > 1
            for user in readers(node)
        ):
            deferred.add(node)
    return deferred


def _readers_take_term(program: Program, node: Node, may_owe: set[Node]) -> bool:
    users = readers(node)
    passing = [user for user in users if name_of(user) not in (NORM, *CONVOLUTIONS)]
    if not users or len(passing) > 1:  # it could be added twice
        return False
    for user in users:
        if name_of(user) == NORM:
            call = NormCall.of(user)
            takes = call.roles_of(node) == ["input"] and call.has_room_for("add")
        elif name_of(user) == "contiguous":
            takes = user in may_owe
        elif name_of(user) in CONVOLUTIONS:
            takes = user in may_owe and _passes_term_on(user, node)
        else:
            takes = node in sides_of(user) and node is not embedding_of(user)
        if not takes or program.memory.has_barrier(node, user):
            return False
    return True


def _passes_term_on(conv: Node, input: Node) -> bool:
    """Whether it is a pointwise convolution, which maps a per-channel term to another one."""
    given = arguments_of(conv, *CONVOLUTIONS)
    roles = [name for name, argument in given.items() if argument is input]
    is_pointwise = roles == ["input"] and has_geometry(conv, 1, 0)
    return bool(is_pointwise and _bias(conv) and not known(conv).requires_grad)


def _convolve(program: Program, conv: Node, term: Node) -> Node:
    given, result = arguments_of(conv, *CONVOLUTIONS), known(conv)
    samples = known(term).shape[0] if known(term).rank == result.rank else 1
    value = result._replace(shape=(samples, result.shape[1], *[1] * (result.rank - 2)), order=None)
    set_argument(conv, "bias", None)
    arguments = term, given["weight"], given["bias"]
    return program.call(conv, value, conv_ops.convolved_term, *arguments)


def _bias(node: Any) -> Node | None:
    given = arguments_of(node, *CONVOLUTIONS)
    result, weight, bias = value_of(node), value_of(given.get("weight")), given.get("bias")
    is_batched = result and weight and result.rank == weight.rank and result.is_float
    return bias if is_batched and value_of(bias) and known(bias).is_float else None


def _may_skip(program: Program, total: Node) -> bool:
    """Whether the readers of a tensor plus an embedding can read the tensor instead."""
    dtype = known(total).dtype
    norm_widens = dtype == torch.float32 and all(name_of(user) == NORM for user in readers(total))
    return (known(full_side(total)).dtype == dtype or norm_widens) and all(
        program.memory.is_constant_after(side, total) for side in sides_of(total)
    )


def _take_bias(program: Program, conv: Node, result: Node) -> Node:
    """Removes the convolution's bias, and returns a view of it that can be added to ``result``."""
    bias, ones = _bias(conv), (1,) * (known(result).rank - 2)
    set_argument(conv, "bias", None)
    value = known(bias)._replace(shape=(*known(bias).shape, *ones), order=None)
    return program.call(conv, value, "view", bias, -1, *ones)


def _total(program: Program, place: Node, terms: list[Node]) -> Node:
    if len(terms) == 1:
        return terms[0]
    first, second = map(known, terms)
    value = first._replace(
        shape=tuple(torch.broadcast_shapes(first.shape, second.shape)),
        dtype=torch.promote_types(first.dtype, second.dtype),
        requires_grad=first.requires_grad or second.requires_grad,
        order=None,
    )
    program.restrided.add(place)
    return program.call(place, value, operator.add, *terms)


def _settle(program: Program, total: Node, term: Node) -> Node:
    """Adds the owed ``term`` just after ``total``, and gives its readers that sum."""
    place, value = total.next, known(total)
    term = _cast(program, place, term, value.dtype)
    settled = program.call(place, value, operator.add, total, term)
    total.replace_all_uses_with(settled, lambda user: user is not settled)
    settled.meta["example_value"] = total.meta.get("example_value")
    program.note_restrided(settled, total)
    return settled


def _cast(program: Program, place: Node, term: Node, dtype: torch.dtype) -> Node:
    """The term in this dtype. Under autocast a bias is wider than the tensor."""
    if known(term).dtype == dtype:
        return term
    return program.call(place, known(term)._replace(dtype=dtype), "to", term, dtype)


def _give_to_norm(program: Program, norm: Node, owed: dict[Node, Node]) -> None:
    input = NormCall.of(norm).input
    if input in owed:
        program.extend_norm(norm, add=owed[input])
        program.note_absorbed(norm, TERM)
    elif _bias(input) or embedding_of(input):
        program.note_left_out(norm, TERM, "another op needs their sum, or changes one of them")
