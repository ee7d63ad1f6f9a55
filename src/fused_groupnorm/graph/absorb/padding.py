"""Removes the copies between a norm and a convolution that only make a tensor larger."""

import operator
from typing import Any

from torch.fx import Node

from ...norm.spec.form import PAD_MODES
from ...norm.spec.sizes import is_surely
from ..analysis.axes import joined_along
from ..analysis.calls import arguments_of, input_of, is_everywhere, is_number, name_of, set_argument
from ..analysis.memory import is_size
from ..analysis.norm_call import NormCall
from ..analysis.values import known, set_value, value_of
from ..clean.frames import copy_of
from ..program import Program, only_reader, readers

_FRAMES = 2  # the dimension
_PADDING, _FRONT = "the padding", "the cached frames"


def pad_in_convolutions(program: Program) -> None:
    """Moves zeros that are the same on both sides into a convolution's own, free padding."""
    for pad in program.nodes("pad"):
        given, conv = _padding_of(pad), only_reader(pad)
        options = arguments_of(conv, "conv1d", "conv2d", "conv3d")
        if not (conv and options and given and given["mode"] == "constant" and len(pad.users) == 1):
            continue
        source, amounts, spatial = given["input"], list(given["pad"]), int(name_of(conv)[4])
        own = options["padding"]
        own = list(own) if isinstance(own, tuple | list) else [own]
        own = own * spatial if len(own) == 1 else own
        roles = [name for name, argument in options.items() if argument is pad]
        if roles != ["input"] or any(type(amount) is not int for amount in own):
            continue
        shape = list(known(pad).shape)
        for dim in range(1, min(len(amounts) // 2, spatial) + 1):
            before, after = amounts[2 * dim - 2 : 2 * dim]
            if type(before) is int and is_number(after, before) and before > 0:
                amounts[2 * dim - 2 : 2 * dim] = 0, 0
                own[-dim] += before
                shape[-dim] -= 2 * before
        is_empty = all(is_number(amount, 0) for amount in amounts)
        if tuple(shape) == known(pad).shape or (is_empty and not _may_skip(program, pad, conv)):
            continue
        set_argument(conv, "padding", tuple(own))
        program.restrided.add(conv)
        if is_empty:
            program.bypass(pad, source)
        else:
            set_argument(pad, "pad", tuple(amounts))
            set_value(pad, known(pad)._replace(shape=tuple(shape)))
            pad.meta.pop("example_value", None)


def skip_zero_frames(program: Program) -> None:
    """Gives a causal convolution of one frame only its last tap. The others meet zeros."""
    for pad in program.nodes("pad"):
        given, conv = _padding_of(pad), only_reader(pad)
        options = arguments_of(conv, "conv3d")
        if not (conv and options and given and given["mode"] == "constant" and len(pad.users) == 1):
            continue
        weight, own = value_of(options["weight"]), options["padding"]
        roles = [name for name, argument in options.items() if argument is pad]
        if not (weight and weight.is_static and known(pad).rank == 5 and roles == ["input"]):
            continue
        zeros, amounts = weight.shape[_FRAMES] - 1, tuple(given["pad"])
        if (
            len(amounts) == 6
            and all(map(is_number, amounts, (0, 0, 0, 0, zeros, 0)))
            and is_number(_frames_in(given["input"]), 1)
            and is_number(own[0] if isinstance(own, tuple | list) else own, 0)
            and is_everywhere(options["dilation"], 1)
            and _may_skip(program, pad, conv)
        ):
            value = weight._replace(shape=(*weight.shape[:2], 1, *weight.shape[3:]), order=None)
            last_tap = program.call(conv, value, "narrow", options["weight"], _FRAMES, zeros, 1)
            set_argument(conv, "weight", last_tap)
            program.single_frames.add(conv)
            program.restrided.add(conv)
            program.bypass(pad, given["input"])


def find_single_frames(program: Program) -> None:
    """Finds the convolutions of one frame whose weight the model has cut to one tap itself."""
    for conv in program.nodes("conv3d"):
        given = arguments_of(conv, "conv3d")
        input, weight, result = map(value_of, (given.get("input"), given.get("weight"), conv))
        is_cut = name_of(given.get("weight")) in ("getitem", "narrow", "sum")
        if not (is_cut and input and weight and result and result.order and result.rank == 5):
            continue
        own = given["padding"]
        is_padded = not is_number(own[0] if isinstance(own, tuple | list) else own, 0)
        if input.shape[_FRAMES] == weight.shape[_FRAMES] == 1 and not is_padded:
            program.single_frames.add(conv)
            program.restrided.add(conv)


def pad_in_norms(program: Program) -> None:
    """Has a norm write straight into the padded or joined tensor that is made of its result."""
    for norm in program.norms():
        for user in readers(norm):
            if _take_padding(program, norm, user):
                break


def _may_skip(program: Program, pad: Node, conv: Node) -> bool:
    """Whether the convolution may read, and in training save, the unpadded tensor."""
    source, memory = input_of(pad), program.memory
    is_safe = memory.is_private(source) or not known(conv).requires_grad
    return is_safe and bool(known(conv).order) and memory.can_move_read([source], pad, conv)


def _padding_of(node: Any) -> dict[str, Any]:
    """The arguments of an ``F.pad`` with zeros or with the tensor's own edges."""
    given = arguments_of(node, "pad")
    if not (given and value_of(node) and value_of(given["input"])):
        return {}
    is_plain = given["value"] is None or is_number(given["value"], 0)
    is_known = given["mode"] in PAD_MODES and isinstance(given["pad"], tuple | list)
    return given if is_plain and is_known else {}


def _joined_frames(node: Node) -> list[Node]:
    parts = joined_along(node, _FRAMES)
    values = map(value_of, parts)
    fits = all(v and (v.dtype, v.rank) == (known(node).dtype, known(node).rank) for v in values)
    return parts if fits else []


def _take_padding(program: Program, norm: Node, user: Node) -> bool:
    """Absorbs ``F.pad(norm)``, ``cat([front, norm])``, or the first around the second."""
    parts, rank = _joined_frames(user), known(norm).rank
    front = parts[0] if len(parts) == 2 and parts[1] is norm and parts[0] is not norm else None
    result: Any = only_reader(user) if front and len(user.users) == 1 else user
    given = _padding_of(result)
    amounts = tuple(given.get("pad", ()))
    is_only_ahead = (
        0 < len(amounts) == 2 * (rank - _FRAMES)
        and given["mode"] == "constant"
        and all(is_number(amount, 0) for amount in (*amounts[:-2], amounts[-1]))
        and is_surely(_example(amounts[-2]) + _frames_in(front) >= 0)
    )
    if front and not is_only_ahead:
        result, amounts, given = user, (0, 0) * (rank - _FRAMES), {"mode": "constant"}
    elif not given or not amounts or len(amounts) > 2 * (rank - _FRAMES):
        return False
    others = [other for other in norm.users if other is not user]
    if others and not (front or is_only_ahead):
        return False

    options = {"pad": amounts, "pad_mode": given["mode"]} | ({"front": front} if front else {})
    first = min(norm.users)
    if not _may_enlarge(program, norm, result):
        return False
    if not program.memory.can_move_read([front, user], first.prev, result):
        return False
    # Dynamo computes a symbolic amount where it is first needed.
    if not all(_hoist(operand, first) for operand in (front, *amounts)):
        return False
    if not program.move_norm(norm, first):
        return False
    if others:
        _give_interior(program, norm, others)
    _enlarge(program, norm, result, options)
    program.remove(user)
    _copy_lasting_views(program, norm, others)
    program.note_absorbed(norm, _FRONT if front else _PADDING)
    return True


def _may_enlarge(program: Program, norm: Node, result: Node) -> bool:
    return (
        NormCall.of(norm).has_room_for("pad")
        and bool(known(result).order and known(norm).order)
        and known(result).dtype == known(norm).dtype
        and known(norm).rank <= 5
        and program.memory.is_private(norm)
        and program.memory.is_private(result)
        and not program.memory.has_barrier(norm, result)
    )


def _enlarge(program: Program, norm: Node, result: Node, options: dict[str, Any]) -> None:
    program.extend_norm(norm, **options)
    norm.meta.pop("example_value", None)
    program.replace(result, norm)


def _give_interior(program: Program, norm: Node, users: list[Node]) -> None:
    """Has these users of the norm read the last frames of its enlarged result."""
    place = norm.next
    frames = program.call(place, None, "size", NormCall.of(norm).input, _FRAMES)
    start = program.call(place, None, operator.neg, frames)
    frames.meta["example_value"] = start.meta["example_value"] = 0  # which marks them as numbers
    interior = program.call(place, known(norm), "narrow", norm, _FRAMES, start, frames)
    program.restrided.add(interior)
    program.interiors.add(interior)
    for user in users:
        user.replace_input_with(norm, interior)


def _copy_lasting_views(program: Program, norm: Node, users: list[Node]) -> None:
    """Frames that are kept for a later chunk would keep all of the enlarged result alive."""
    end = max(norm.users)
    for view in (user for user in users if name_of(user) == "getitem" and value_of(user)):
        if late := [reader for reader in readers(view) if end < reader]:
            copy = copy_of(program, view)
            for reader in late:
                reader.replace_input_with(view, copy)


def _hoist(operand: object, place: Node) -> bool:
    """Whether the operand is there before ``place``, after moving it if it is only a number."""
    if not isinstance(operand, Node) or operand < place:
        return True
    if not is_size(operand):
        return False
    if not all(_hoist(input, place) for input in operand.all_input_nodes):
        return False
    place.prepend(operand)
    return True


def _frames_in(tensor: Node | None) -> Any:
    example = _example(tensor)
    return 0 if example is None else example.shape[_FRAMES]


def _example(argument: Any) -> Any:
    return argument.meta.get("example_value") if isinstance(argument, Node) else argument
