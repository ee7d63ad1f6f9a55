"""Removes what does nothing, and so only hides one op from the next."""

from typing import Any

import torch
from torch.fx import Node

from ... import compat
from ..analysis.axes import permutation_of
from ..analysis.calls import (
    ACTIVATIONS,
    CASTS,
    CONVOLUTIONS,
    DROPOUTS,
    ELEMENTWISE,
    NORM,
    SPLITS,
    arguments_of,
    input_of,
    is_number,
    is_size_query,
    name_of,
    operands_of,
)
from ..analysis.gradient_flow import ends_of_gradients
from ..analysis.values import known, value_of
from ..program import Program, only_reader, readers

_KEEPS_SHAPE = ELEMENTWISE | CASTS | {"group_norm", "instance_norm", "contiguous", "clone"}
_SAVES_NO_RESULT = CONVOLUTIONS | {"add", "sub", "mul", "div", "cat", "linear", "group_norm"}


def drop_identities(program: Program) -> None:
    """Removes idle dropout and casts to the same type, which return the tensor itself."""
    for node in program.nodes(*CASTS, *DROPOUTS, *(f"{name}_" for name in DROPOUTS)):
        source = input_of(node)
        if value_of(node) and value_of(source):
            is_idle = _is_idle_cast if name_of(node) in CASTS else _is_idle_dropout
            if is_idle(node):
                program.bypass(node, source)


def drop_telemetry(program: Program) -> None:
    """Removes the logging call that slicing a ``ModuleList`` leaves, which blocks rewrites."""
    for node in program.nodes(compat.TELEMETRY_FUNCTION):
        program.remove(node)


def hoist_size_queries(program: Program) -> None:
    """Asks the earliest tensor of a shape for its size, so that later ones can be fused away."""
    for node in [node for node in program.graph.nodes if is_size_query(node)]:
        asked = source = input_of(node)
        while earlier := _source_of_shape(source):
            source = earlier
        if source is not asked and node.all_input_nodes == [asked]:
            node.replace_input_with(asked, source)
            if source.op != "placeholder":
                source.append(node)  # or the query would keep the tensor alive


def drop_unused_slices(program: Program) -> None:
    """Removes the slices of which the model only wanted the shape."""
    for node in program.nodes("getitem"):
        if value_of(node):
            program.remove(node)


def share_repeats(program: Program) -> None:
    """Computes a repeated op once, such as each block's activation of one time embedding."""
    earlier: dict[str, Node] = {}
    ends = ends_of_gradients(program.graph)
    for node in program.nodes("getitem", "interpolate", "cat", "silu"):
        if not _may_be_shared(program, node):
            continue
        # Backward frees what an op has saved, so both must be in the same backward passes.
        key = repr((node.target, node.args, node.kwargs, ends[node]))
        first = earlier.setdefault(key, node)
        reads = first, *node.all_input_nodes
        if first is not node and program.memory.can_move_read(reads, first, node):
            program.bypass(node, first)
        else:
            earlier[key] = node


def split_into_slices(program: Program) -> None:
    """Turns ``split`` into ``narrow``, since the layout phase knows no op with several results."""
    for split in program.nodes("split"):
        source, sizes, dim = arguments_of(split, "split").values() or (None, None, None)
        if not (value_of(source) and isinstance(sizes, tuple | list)):
            continue
        pieces: list[Any] = list(split.users)
        is_plain = all(name_of(piece) == "getitem" and value_of(piece) for piece in pieces)
        if is_plain and all(type(size) is int for size in sizes[:-1]):
            for piece in pieces:
                start, size = sum(sizes[: piece.args[1]]), sizes[piece.args[1]]
                view = program.call(split, None, "narrow", source, dim, start, size)
                program.replace(piece, view, same_strides=True)
            program.remove(split)


def drop_single_pieces(program: Program) -> None:
    """A tensor that is split into one piece is that piece."""
    for split in program.nodes(*SPLITS):
        source, pieces = input_of(split), list(split.users)
        is_whole = value_of(source) and len(split.meta.get("example_value", ())) == 1
        is_whole = is_whole and not program.memory.has_barrier(source, split)
        if is_whole and all(value_of(piece) == known(source) for piece in pieces):
            for piece in filter(program.memory.is_private, pieces):
                program.bypass(piece, source)
            program.remove(split)


def drop_copies(program: Program) -> None:
    """Removes division by 1, empty padding and the like, unless the copy's own memory matters."""
    for node in program.nodes("div", "mul", "pad", "clone", "cat"):
        source, value = _copied_by(node), value_of(node)
        if source is None or value is None or not (value.order and value_of(source)):
            continue
        if value != known(source):
            # Only convolutions read it, which take any strides.
            is_alike = (
                value == known(source)._replace(order=value.order) and not value.requires_grad
            )
            if is_alike and _is_only_convolved(program, node, source):
                program.restrided.update(node.users)
                program.bypass(node, source)
            continue
        if program.memory.is_private(node) and program.memory.is_private(source):
            program.bypass(node, source)
        elif (
            only_reader(source) is node
            and name_of(source) in _SAVES_NO_RESULT
            and not program.memory.has_barrier(source, node)
        ):
            program.bypass(node, source)
            program.refresh()  # the source has taken over the copy's writes and exits


def drop_idle_contiguous(program: Program) -> None:
    """Removes a ``contiguous`` that copies nothing, where it hides a residual sum from a norm."""
    for node in program.nodes("contiguous"):
        value, users = value_of(node), readers(node)
        names = set(map(name_of, users))
        is_idle = value and value.order == tuple(range(value.rank)) and not node.kwargs
        is_idle = is_idle and value == value_of(input_of(node))
        if is_idle and NORM in names and names <= CONVOLUTIONS | {NORM, "add"}:
            program.restrided.update(users)  # in case the traced strides are not the true ones
            program.bypass(node, input_of(node))


def skip_contiguous_frames(program: Program) -> None:
    """Folding frames into the batch, and back, needs no ``contiguous`` in channels-last.

    If the layout turns out otherwise, the next op makes that copy.
    """
    for node in program.nodes("contiguous"):
        value, source = value_of(node), input_of(node)
        is_folding = value and value.rank == 5 and permutation_of(source) == (0, 2, 1, 3, 4)
        if not is_folding or node.kwargs or not program.memory.is_private(node):
            continue
        if known(node).requires_grad != known(source).requires_grad:
            continue
        reader = only_reader(node)
        while reader and name_of(reader) in ("view", "reshape", "flatten", *ACTIVATIONS):
            reader = only_reader(reader)
        if name_of(reader) in CONVOLUTIONS | {NORM, "pad"} and len(source.users) == 1:
            program.replace(node, source)


def _is_only_convolved(program: Program, copy: Node, source: Node) -> bool:
    return all(
        name_of(user) in CONVOLUTIONS | {"pad"}
        and bool(value_of(user) and known(user).order)
        and not known(user).requires_grad
        and program.memory.can_move_read([source], copy, user)
        for user in copy.users
    )


def _may_be_shared(program: Program, node: Node) -> bool:
    # A slice of an input is not private, but nothing can tell two apart if they are only copied.
    is_only_copied = all(name_of(user) in ("interpolate", "clone") for user in node.users)
    is_slice = name_of(node) == "getitem" and is_only_copied
    return bool(value_of(node)) and (is_slice or program.memory.is_private(node))


def _is_idle_cast(node: Node) -> bool:
    before, after = known(input_of(node)), known(node)
    targets = *node.args[1:], *node.kwargs.values()
    names_only_type = all(isinstance(t, torch.dtype | torch.device | Node | str) for t in targets)
    return names_only_type and (before.dtype, before.device) == (after.dtype, after.device)


def _is_idle_dropout(node: Node) -> bool:
    given = arguments_of(node, name_of(node))
    is_off = given.get("training", given.get("train")) is False or is_number(given.get("p"), 0)
    return is_off and known(node).rank >= 2


def _source_of_shape(node: Node) -> Node | None:
    value = value_of(node)
    if value is None or name_of(node) not in _KEEPS_SHAPE:
        return None
    operands = node.all_input_nodes if name_of(node) in ELEMENTWISE else [input_of(node)]
    shapes = {operand: other.shape for operand in operands if (other := value_of(operand))}
    return next((operand for operand in shapes if shapes[operand] == value.shape), None)


def _copied_by(node: Node) -> Node | None:
    """The tensor that the node only copies, if any."""
    name = name_of(node)
    source = input_of(node)
    if name == "pad":
        amounts = arguments_of(node, name).get("pad")
        is_copy = isinstance(amounts, tuple | list) and all(is_number(n, 0) for n in amounts)
    elif name == "cat":
        is_copy = isinstance(source, tuple | list) and len(source) == 1
        source = source[0] if is_copy else None
    elif name == "clone":
        is_copy = True
    else:
        first, second = operands_of(node, name) or (None, None)
        if name == "mul" and is_number(first, 1):
            source, second = second, first
        is_copy = is_number(second, 1)
    return source if is_copy and isinstance(source, Node) else None
