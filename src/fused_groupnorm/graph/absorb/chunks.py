"""Turns a norm that is applied in chunks and joined into one norm of the whole tensor.

Models do that to bound the temporary tensors of PyTorch's norm. Ours has none.
"""

import dataclasses
from typing import Any

from ...norm.spec.form import GROUP
from ...norm.spec.sizes import is_surely
from ..analysis.axes import only_dimension
from ..analysis.calls import NORM, SPLITS, arguments_of, input_of, is_number, name_of
from ..analysis.norm_call import NormCall
from ..analysis.values import known, value_of
from ..program import Program
from .epilogues import absorb_epilogues_of


def join_chunked_norms(program: Program) -> None:
    for cat in program.nodes("cat"):
        given, value = arguments_of(cat, "cat"), value_of(cat)
        norms: Any = given.get("input")
        if not (value and value.order and isinstance(norms, tuple | list)):
            continue
        if not all(name_of(norm) == NORM and list(norm.users) == [cat] for norm in norms):
            continue
        calls, dim = [NormCall.of(norm) for norm in norms], only_dimension(given["dim"], value.rank)
        pieces = [call.input for call in calls]
        source: Any = (
            _whole_of(pieces, dim) if dim is not None and _is_free(calls[0], dim) else None
        )
        if (
            not value_of(source)
            or len({dataclasses.replace(call, input=source) for call in calls}) > 1
        ):
            continue
        reads = [source, *norms[0].all_input_nodes]
        # A view that is made without gradients still claims to need one.
        is_cut_off = value.requires_grad and program.memory.has_barrier(source, cat)
        if is_cut_off or not program.memory.can_move_read(reads, min(norms), cat):
            continue
        whole = program.add_norm(cat, value, dataclasses.replace(calls[0], input=source), norms[0])
        program.absorbed[whole] = [*program.absorbed[norms[0]], "its chunks"]
        if norms[0] in program.narrowed:
            program.narrowed.add(whole)
        if program.saved_in_stock.issuperset(pieces):
            program.saved_in_stock.add(source)
        splits = {input_of(piece) for piece in pieces} - {source}
        program.replace(cat, whole)
        for node in (*norms, *pieces, *splits):
            program.remove(node)
        absorb_epilogues_of(program, whole)


def _is_free(call: NormCall, dim: int) -> bool:
    """Whether the norm treats all places along this dimension alike, and each on its own."""
    terms = set(call.tensors()) - {"input", "weight", "bias"}
    return not terms and (dim == 0 or (dim > 1 and call.kind != GROUP))


def _whole_of(pieces: list[Any], dim: int) -> Any:
    """The tensor that these pieces make up along the dimension, in this order. Otherwise None."""
    source, rank = input_of(pieces[0]), known(pieces[0]).rank
    if any(input_of(piece) is not source for piece in pieces):
        return None
    if split := arguments_of(source, *SPLITS):
        places = [piece.args[1] for piece in pieces if name_of(piece) == "getitem"]
        is_whole = places == list(range(len(source.meta["example_value"])))
        return split["input"] if is_whole and only_dimension(split["dim"], rank) == dim else None
    end = 0
    for given in (arguments_of(piece, "narrow") for piece in pieces):
        if only_dimension(given.get("dim"), rank) != dim or not is_number(given["start"], end):
            return None
        end += given["length"] if type(given["length"]) is int else 0
    example = source.meta.get("example_value")
    return source if example is not None and is_surely(example.shape[dim] == end) else None
