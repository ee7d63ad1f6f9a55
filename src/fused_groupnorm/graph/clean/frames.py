"""Brings the ways in which causal video models pad and keep frames into one form each."""

import operator
from typing import Any

import torch.nn.functional as F
from torch.fx import Node

from ..analysis.axes import joined_along
from ..analysis.calls import input_of, is_number, name_of, repeats_of
from ..analysis.values import known, set_value, value_of
from ..program import Program

_FRAMES = 2  # the dimension


def pad_for_joined_zeros(program: Program) -> None:
    """``cat([zeros, x], 2)`` is padding."""
    for cat in program.nodes("cat"):
        parts, value = joined_along(cat, _FRAMES), value_of(cat)
        if not (parts and value and value.order and value.rank == 5):
            continue
        zeros, *rest = parts
        if not (rest and (count := _zero_frames(program, zeros, cat))):
            continue
        if not all(v and (v.dtype, v.rank) == (value.dtype, 5) for v in map(value_of, rest)):
            continue
        source = rest[0]
        if len(rest) > 1:
            shape = (*value.shape[:_FRAMES], value.shape[_FRAMES] - count, *value.shape[3:])
            source = program.call(cat, value._replace(shape=shape), cat.target, rest, _FRAMES)
            program.restrided.add(source)
        program.replace(cat, program.call(cat, value, F.pad, source, (0, 0, 0, 0, count, 0)))
    for zeros in program.nodes("zeros"):
        program.remove(zeros)


def pad_for_repeated_frames(program: Program) -> None:
    """``cat([x[:, :, :1], x[:, :, :1], x], 2)``, and likewise behind, is replicate padding."""
    for cat in program.nodes("cat"):
        parts, value = joined_along(cat, _FRAMES), value_of(cat)
        if not (value and value.order and value.is_float and value.rank <= 5):
            continue
        for place, source in enumerate(parts):
            before = [_copies_of_frame(part, source, slice(1)) for part in parts[:place]]
            after = [_copies_of_frame(part, source, slice(-1, None)) for part in parts[place + 1 :]]
            counts: list[Any] = before + after
            if not counts or None in counts or not (value_of(source) and known(source).elements):
                continue
            if not program.memory.can_move_read(parts, source, cat):
                break
            amounts = *(0, 0) * (value.rank - 3), sum(counts[:place]), sum(counts[place:])
            inner: Any = (
                source if source in program.joined_frames and _only_feeds(source, cat) else None
            )
            if inner and program.memory.can_move_read([input_of(inner)], inner, cat):
                source, amounts = input_of(inner), tuple(map(operator.add, amounts, inner.args[1]))
            pad = program.call(cat, value, F.pad, source, amounts, "replicate")
            program.replace(cat, pad)
            program.joined_frames.add(pad)
            if inner:
                program.remove(inner)
            break


def copy_kept_frames(program: Program) -> None:
    """Returns a copy of the frames that are kept as a view, so that their source is private."""
    end = program.graph.output_node()
    for view in sorted(program.permissions.outputs_in_any_layout(program.graph)):
        if name_of(view) == "getitem" and program.memory.is_constant_after(view, view):
            end.replace_input_with(view, copy_of(program, view))


def copy_of(program: Program, view: Node) -> Node:
    """Adds a clone just after the view."""
    copy = program.call(view.next, None, "clone", view)
    set_value(copy, known(view)._replace(order=known(view).order or tuple(range(known(view).rank))))
    copy.meta["example_value"] = view.meta.get("example_value")
    program.restrided.add(copy)
    return copy


def _zero_frames(program: Program, part: Node, cat: Node) -> int:
    """How many frames of zeros the part is, in every call. Zero if it is anything else."""
    value = value_of(part)
    if name_of(part) not in ("zeros", "new_zeros") or not value or value.rank != 5:
        return 0
    count = part.meta["example_value"].shape[_FRAMES]
    is_plain = value.dtype == known(cat).dtype and not value.requires_grad
    return count if type(count) is int and is_plain and program.memory.is_private(part) else 0


def _only_feeds(node: Node, cat: Node) -> bool:
    return all(
        user is cat or (name_of(user) in ("getitem", "repeat") and _only_feeds(user, cat))
        for user in node.users
    )


def _copies_of_frame(part: Any, source: Any, frame: slice) -> int | None:
    """How many copies of this frame of the source the part is. None if it is anything else."""
    count: Any = 1
    if name_of(part) == "repeat" and not part.kwargs and value_of(source):
        part, repeats = input_of(part), repeats_of(part)
        count = repeats.pop(_FRAMES) if len(repeats) == known(source).rank else None
        if type(count) is not int or not all(is_number(other, 1) for other in repeats):
            return None
    if name_of(part) != "getitem" or part.args[0] is not source or type(part.args[1]) is not tuple:
        return None
    index = list(part.args[1])
    index = index[:-1] if index and index[-1] is Ellipsis else index
    picked = index.pop(_FRAMES) if len(index) > _FRAMES else None
    picked = slice(1) if picked == slice(0, 1) else picked
    return count if picked == frame and all(other == slice(None) for other in index) else None
