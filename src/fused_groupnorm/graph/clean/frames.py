"""Brings the ways in which causal video models pad and keep frames into one form each."""

import torch.nn.functional as F
from torch.fx import Node

from ..analysis.axes import only_dimension
from ..analysis.calls import arguments_of, name_of
from ..analysis.values import known, set_value, value_of
from ..program import Program

_FRAMES = 2  # the dimension


def pad_for_joined_zeros(program: Program) -> None:
    """``cat([zeros, x], 2)`` is padding."""
    for cat in program.nodes("cat"):
        given, value = arguments_of(cat, "cat"), value_of(cat)
        if not (given and value and value.order and isinstance(given["input"], tuple | list)):
            continue
        zeros, *rest = given["input"]
        is_ahead = value.rank == 5 and only_dimension(given["dim"], 5) == _FRAMES
        if not (is_ahead and rest and (count := _zero_frames(program, zeros, cat))):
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
