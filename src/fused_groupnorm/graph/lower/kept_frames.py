"""Has a norm write the frames that a video VAE keeps for its next chunk, so no copy makes them."""

import operator
from typing import Any

from torch.fx import Node

from ..analysis.calls import CONVOLUTIONS, input_of, is_number, name_of
from ..analysis.norm_call import NormCall
from ..analysis.values import known, value_of
from ..ops import copies
from ..ops.orders import channels_last
from ..program import Program, readers

_FRAMES, _RANK = 2, 5
_COPIES = copies.cloned, copies.joined
_KEPT = "the frames that are kept"


def keep_frames_in_norms(program: Program) -> None:
    for norm in program.norms():
        value, pad, output = known(norm), NormCall.of(norm).pad, result_of(norm, 0)
        if value.rank != _RANK or value.requires_grad or norm not in program.channels_last:
            continue
        only_in_front = all(is_number(amount, 0) for amount in (*pad[:4], *pad[5:]))
        if not (output and only_in_front and program.memory.is_private(output)):
            continue
        crops = len(pad) > 4 and not (
            NormCall.of(norm).front or (type(pad[4]) is int and pad[4] >= 0)
        )
        if crops or any((v := value_of(user)) and v.requires_grad for user in readers(output)):
            continue
        others = [user for user in readers(output) if name_of(user) not in CONVOLUTIONS]
        interior = others[0] if len(others) == 1 and others[0] in program.interiors else None
        views = readers(interior) if interior else others
        count = _last_frames(views[0]) if len(views) == 1 else 0
        if count and all(user.target in _COPIES for user in readers(views[0])):
            _keep(program, norm, views[0], kept_frames=count, may_keep_padding=not interior)
            if interior and not interior.users:
                _remove_with_sizes(program, interior)


def _keep(program: Program, norm: Node, view: Node, **options: Any) -> None:
    place = norm.next
    if not NormCall.of(norm).returns_many:
        output = program.call(place, known(norm), operator.getitem, norm, 0)
        norm.replace_all_uses_with(output, lambda user: user is not output)
        output.meta["example_value"] = norm.meta.pop("example_value", None)
        program.in_other_layout.add(output)
    norm.kwargs = {**norm.kwargs, **options}
    kept = program.call(place, known(view), operator.getitem, norm, 2)
    program.bypass(view, kept)
    program.note_absorbed(norm, _KEPT)
    clone = next((user for user in readers(kept) if user.target is copies.cloned), None)
    # The kept frames may be the output itself, which a convolution has yet to read.
    if clone and clone.args[1] == channels_last(_RANK) and program.memory.is_only_read(clone):
        if clone in program.outputs_in_any_layout:
            program.outputs_in_any_layout.add(kept)
        program.replace(clone, kept, same_strides=True)


def result_of(norm: Node, place: int) -> Node | None:
    """The node of one of the norm's results, if anything uses it."""
    if not NormCall.of(norm).returns_many:
        return None if place else norm
    return next((user for user in norm.users if user.args[1] == place), None)


def _last_frames(node: Node) -> int:
    """``n`` if the node is ``x[:, :, -n:]``, and otherwise 0."""
    index: Any = node.args[1] if name_of(node) == "getitem" else None
    if type(index) is not tuple or len(index) <= _FRAMES or type(index[_FRAMES]) is not slice:
        return 0
    start = index[_FRAMES].start
    wanted = [slice(None)] * len(index)
    wanted[_FRAMES] = slice(start, None)
    return -start if type(start) is int and start < 0 and list(index) == wanted else 0


def _remove_with_sizes(program: Program, interior: Node) -> None:
    start: Any = interior.args[2]
    frames = input_of(start)
    for node in (interior, start, frames):
        program.remove(node)
