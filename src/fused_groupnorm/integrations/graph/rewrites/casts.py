"""Removes the casts around a norm: the kernel reads and writes any float type."""

import operator
from typing import Any

import torch
from torch.fx import Node

from .. import autograd_ops
from ..calls import CASTS, CONVOLUTIONS, RESHAPES, arguments_of, input_of, name_of
from ..program import Program, readers
from ..values import known, value_of

HALF_DTYPES = torch.float16, torch.bfloat16


def read_before_widening(program: Program) -> None:
    """``norm(x.float())`` reads ``x``, and computes in float32 anyway."""
    for norm in program.norms():
        cast: Any = norm.kwargs["input"]
        source = unwidened(cast)
        if source is not cast and program.memory.can_move_read([source, cast], cast, norm):
            norm.update_kwarg("input", source)
            program.remove(cast)
            program.absorb(norm, "the cast before it")


def undoes_rounding(narrowed: bool, before: torch.dtype, after: torch.dtype) -> bool:
    """Whether a norm must leave this change of its result's dtype to the model.

    A model that rounds a tensor, and then converts it again, means that rounding. And the kernel
    does not mix float64 with the other types.
    """
    return before != after and (narrowed or torch.float64 in (before, after))


def narrows(before: torch.dtype, after: torch.dtype) -> bool:
    return torch.promote_types(before, after) != after


def unwidened(node: Any) -> Any:
    """The half tensor of which the node is a float32 copy. Otherwise the node itself."""
    source = input_of(node) if name_of(node) in CASTS else None
    before, after = value_of(source), value_of(node)
    widens = before and after and before.dtype in HALF_DTYPES and after.dtype == torch.float32
    return source if widens and known(source).device == known(node).device else node


def write_what_autocast_reads(program: Program) -> None:
    """A float32 result that only convolutions read, each after casting it, is written as cast."""
    for norm in program.norms():
        if known(norm).dtype != torch.float32:
            continue
        carriers, dtypes = [norm], []
        for carrier in carriers:
            for user in readers(carrier):
                if _only_moves(user, carrier):
                    carriers.append(user)
                else:
                    dtypes.append(_dtype_read_by(user, carrier))
        # The gradients of several readers would be added up in half precision.
        is_exact = len(dtypes) == 1 or not known(norm).requires_grad
        if norm.kwargs.get("pad_mode", "constant") != "constant":  # so would those of its border
            is_exact = not known(norm).requires_grad
        if len(set(dtypes)) == 1 and dtypes[0] in HALF_DTYPES and is_exact:
            norm.update_kwarg("out_dtype", dtypes[0])
            for carrier in carriers:
                program.set_dtype(carrier, dtypes[0])
            program.absorb(norm, "autocast's cast after it")


def fork_for_autocast(program: Program) -> None:
    """In training, for a float32 result that convolutions cast while it has other readers too."""
    for norm in program.norms():
        value, users = known(norm), readers(norm)
        dtypes = {user: _dtype_read_by(user, norm) for user in users}
        casting = [user for user in users if dtypes[user] in HALF_DTYPES]
        if not (value.dtype == torch.float32 and value.requires_grad and len(users) > 1):
            continue
        if len({dtypes[user] for user in casting}) != 1 or not program.memory.is_private(norm):
            continue
        place, narrow = norm.next, value._replace(dtype=known(casting[0]).dtype)
        fork = program.call(place, value, autograd_ops.forked, norm, narrow.dtype, len(casting))
        wide = program.call(place, value, operator.getitem, fork, 0)
        for number, user in enumerate(casting, 1):
            user.replace_input_with(
                norm, program.call(place, narrow, operator.getitem, fork, number)
            )
        for user in users:
            user.replace_input_with(norm, wide)


def _only_moves(node: Node, source: Node) -> bool:
    value = value_of(node)
    if not value or input_of(node) is not source or value.dtype != known(source).dtype:
        return False
    if padding := arguments_of(node, "pad"):  # the other modes add gradients up
        return padding["mode"] == "constant" or not value.requires_grad
    return name_of(node) in RESHAPES


def _dtype_read_by(node: Node, source: Node) -> torch.dtype | None:
    given, value = arguments_of(node, "linear", *CONVOLUTIONS), value_of(node)
    roles = [name for name, argument in given.items() if argument is source]
    return value.dtype if value and roles == ["input"] else None
