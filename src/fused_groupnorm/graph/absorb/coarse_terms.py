"""Leaves at low resolution a scale and shift that are made of an upsampled tensor.

Spatial norms make them by nearest upsampling and then pointwise convolutions. The two commute, so
the convolutions can run on the small tensor, and the norm reads each result several times.
"""

from typing import Any

import torch
from torch.fx import Node

from ...norm.spec.form import GROUP
from ...norm.spec.sizes import is_surely
from ..analysis.axes import joined_along
from ..analysis.calls import arguments_of, has_geometry, name_of
from ..analysis.norm_call import NormCall
from ..analysis.values import known, value_of
from ..ops.coarse_terms import COARSE, frames_resampled
from ..ops.conv_ops import pointwise_convolution
from ..program import Program

_FRAMES = 2  # the dimension


def keep_terms_coarse(program: Program) -> None:
    smaller: dict[Node, Node] = {}
    for norm in program.norms() if program.permissions.runs_eagerly else ():
        call, value = NormCall.of(norm), known(norm)
        convs: list[Any] = [getattr(call, name) for name in COARSE]
        if call.kind != GROUP or value.requires_grad or value.rank not in (4, 5):
            continue
        if not all(_is_pointwise_term(conv, norm) for conv in convs) or convs[0] is convs[1]:
            continue
        inputs = [arguments_of(conv, name_of(conv))["input"] for conv in convs]
        upsamplings = [each for input in inputs for each in _upsamplings_in(program, input)]
        if not (all(upsamplings) and _are_alike(upsamplings, norm)):
            continue
        reads = {
            conv: [input, *(each["input"] for each in upsamplings)]
            for conv, input in zip(convs, inputs, strict=True)
        }
        first = min(each["node"] for each in upsamplings)
        if not all(program.memory.can_move_read(read, first, conv) for conv, read in reads.items()):
            continue
        terms = {}
        for name, conv, input in zip(COARSE, convs, inputs, strict=True):
            small = _small_form(program, input, smaller)
            given = arguments_of(conv, name_of(conv))
            result = known(conv)._replace(shape=(*value.shape[:2], *known(small).shape[2:]))
            arguments = small, given["weight"], given["bias"]
            terms[name] = program.call(conv, result, pointwise_convolution, *arguments)
        program.substitute(norm, **terms)
        norm.update_kwarg("term_upsampling", upsamplings[0]["mode"])
        program.note_absorbed(norm, "their upsampling")
        for node in (*convs, *inputs, *(each["node"] for each in upsamplings)):
            program.remove(node)


def _is_pointwise_term(conv: Any, norm: Node) -> bool:
    return (
        bool(value_of(conv))
        and has_geometry(conv, 1, 0)
        and list(conv.users) == [norm]
        and known(conv).shape == known(norm).shape
        and known(conv).rank == known(arguments_of(conv, name_of(conv))["weight"]).rank
    )


def _parts_of(node: Node) -> list[Node]:
    """The tensors that the node joins in time, or else the node itself."""
    return (known(node).rank == 5 and joined_along(node, _FRAMES)) or [node]


def _upsamplings_in(program: Program, node: Node) -> list[dict[str, Any]]:
    """The arguments of each part, or none where it is no nearest upsampling to a given size."""
    found = []
    for part in _parts_of(node) if value_of(node) else [node]:
        given = arguments_of(part, "interpolate")
        is_plain = (
            value_of(part)
            and value_of(given.get("input"))
            and given["mode"] in ("nearest", "nearest-exact")
            and isinstance(given["size"], tuple | list)
            and known(part).dtype == known(given["input"]).dtype == known(node).dtype
            and program.memory.can_move_read([part], part, node)
        )
        found.append(given | {"node": part} if is_plain else {})
    return found


def _are_alike(upsamplings: list[dict[str, Any]], norm: Node) -> bool:
    """Whether all enlarge frames of one size in one way."""
    examples = [each["input"].meta.get("example_value") for each in upsamplings]
    if any(each is None for each in examples) or len({each["mode"] for each in upsamplings}) > 1:
        return False
    sides = [each.shape[dim] == examples[0].shape[dim] for each in examples for dim in (-2, -1)]
    grows = known(upsamplings[0]["input"]).shape[-2:] < known(norm).shape[-2:]
    return grows and all(map(is_surely, sides))


def _small_form(program: Program, node: Node, smaller: dict[Node, Node]) -> Node:
    """The node as it would be without upsampling its frames."""
    if node in smaller:
        return smaller[node]
    value = known(node)
    parts = [_small_form(program, part, smaller) for part in _parts_of(node) if part is not node]
    given = arguments_of(node, "interpolate")
    source: Node = parts[0] if parts else given["input"]
    if value.rank == 4:
        return source
    value = value._replace(shape=(*value.shape[:-2], *known(source).shape[-2:]))
    if parts:
        smaller[node] = program.call(node, value, torch.cat, parts, _FRAMES)
    else:
        arguments = source, given["size"][0], given["mode"]
        smaller[node] = program.call(node, value, frames_resampled, *arguments)
    return smaller[node]
