"""Removes the casts around a norm: the kernel reads and writes any float type."""

import torch
from torch.fx import Node

from ..analysis.calls import RESHAPES, arguments_of, input_of, name_of
from ..analysis.dtypes import HALF_DTYPES, dtype_read_by, unwidened
from ..analysis.norm_call import NormCall
from ..analysis.values import known, value_of
from ..program import Program, readers


def read_before_widening(program: Program) -> None:
    """``norm(x.float())`` reads ``x``, and computes in float32 anyway."""
    for norm in program.norms():
        cast = NormCall.of(norm).input
        source = unwidened(cast)
        has_room = NormCall.of(norm).residual is None  # whose sum would get the narrower dtype
        if (
            has_room
            and source is not cast
            and program.memory.can_move_read([source, cast], cast, norm)
        ):
            program.substitute(norm, input=source)
            program.remove(cast)
            program.note_absorbed(norm, "the cast before it")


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
                    dtypes.append(dtype_read_by(user, carrier))
        # The gradients of several readers would be added up in half precision.
        is_exact = len(dtypes) == 1 or not known(norm).requires_grad
        if NormCall.of(norm).pad_mode != "constant":  # so would those of its border
            is_exact = not known(norm).requires_grad
        if len(set(dtypes)) == 1 and dtypes[0] in HALF_DTYPES and is_exact:
            program.substitute(norm, out_dtype=dtypes[0])
            for carrier in carriers:
                program.set_dtype(carrier, dtypes[0])
            program.note_absorbed(norm, "autocast's cast after it")


def _only_moves(node: Node, source: Node) -> bool:
    value = value_of(node)
    if not value or input_of(node) is not source or value.dtype != known(source).dtype:
        return False
    if padding := arguments_of(node, "pad"):  # the other modes add gradients up
        return padding["mode"] == "constant" or not value.requires_grad
    return name_of(node) in RESHAPES
