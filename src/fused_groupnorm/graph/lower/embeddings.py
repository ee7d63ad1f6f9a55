"""Projects a time embedding for all blocks at once.

Each block of a UNet has a small ``linear`` of the same tensor, whose result a norm adds. The GPU
hardly notices them, but with their views, casts and gradients they take a sixth of the host's time.
"""

import operator
from typing import Any, NamedTuple

from torch.fx import Node

from ..analysis.calls import arguments_of, input_of, name_of, operands_of
from ..analysis.gradient_flow import ends_of_gradients
from ..analysis.norm_call import NormCall
from ..analysis.values import known, value_of
from ..ops import parameter_ops
from ..program import Program
from ..targets import is_distributed

_FEWEST = 3  # joining the parameters takes about as many ops as two projections


class _Projection(NamedTuple):
    norm: Node
    nodes: list[Node]  # from the norm's term back to the ``linear``
    parameters: tuple[Node, ...]  # its weight and bias, and perhaps a convolution's bias


def project_embeddings_together(program: Program) -> None:
    ends = ends_of_gradients(program.graph)
    batches: dict[object, list[list[_Projection]]] = {}
    for projection in filter(None, map(_projection_of, program.norms())):
        linear, parameters = projection.nodes[-1], projection.parameters
        # DDP may wait for gradients in the order of the parameters, and these would all come last.
        if known(linear).requires_grad and is_distributed():
            continue
        kinds = tuple((v.dtype, v.device, v.requires_grad) for v in map(known, parameters))
        # One that no loss reaches must get no gradient, and would get zeros beside the others.
        key = input_of(linear), kinds, known(projection.nodes[0]).rank, ends[linear]
        runs = batches.setdefault(key, [])
        if not (runs and _may_run_at(program, projection, runs[-1][0].nodes[-1])):
            runs.append([])
        if runs[-1] or _may_run_at(program, projection, linear):
            runs[-1].append(projection)
        else:
            runs.pop()
    for runs in batches.values():
        for batch in runs:
            if len(batch) >= _FEWEST:
                _project(program, batch)


def _projection_of(norm: Node) -> _Projection | None:
    call = NormCall.of(norm)
    term: Any = call.add
    if not value_of(term) or call.roles_of(term) != ["add"]:
        return None
    sides, biases = operands_of(term, "add"), []
    nodes = [term]
    if sides and _is_viewed_bias(sides[0], term):
        nodes.append(sides[1])
        biases.append(input_of(sides[0]))
    while _only_appends_dimensions(nodes[-1]):
        nodes.append(input_of(nodes[-1]))
    given, value = arguments_of(nodes[-1], "linear"), known(term)
    parameters = given.get("weight"), given.get("bias"), *biases
    if not (
        all(map(value_of, (*nodes, *parameters, given.get("input"))))
        and all(len(node.users) == 1 for node in nodes)
        and value.rank == known(call.input).rank
        and known(nodes[-1]).shape == value.shape[:2]
        and set(value.shape[2:]) <= {1}
        and known(parameters[1]).shape == value.shape[1:2]
    ):
        return None
    return _Projection(norm, nodes, parameters)  # type: ignore[arg-type]


def _is_viewed_bias(node: Any, term: Node) -> bool:
    if name_of(node) != "view" or not (value_of(node) and value_of(input_of(node))):
        return False
    shape = known(term).shape
    return (known(input_of(node)).shape, known(node).shape) == (shape[1:2], shape[1:])


def _only_appends_dimensions(node: Any) -> bool:
    before = value_of(input_of(node)) if isinstance(node, Node) else None
    if not (before and value_of(node) and before.shape[:2] == known(node).shape[:2]):
        return False
    if name_of(node) == "getitem":
        index = node.args[1]
        return type(index) is tuple and all(i in (None, ..., slice(None)) for i in index)
    return name_of(node) in ("unsqueeze", "view", "reshape")


def _may_run_at(program: Program, projection: _Projection, place: Node) -> bool:
    reads = *projection.parameters, input_of(projection.nodes[-1])
    return (
        not projection.nodes[-1] < place
        and all(read < place for read in reads)
        and program.memory.can_move_read(reads, place, projection.norm)
        and all(map(program.memory.is_private, projection.nodes))
    )


def _project(program: Program, batch: list[_Projection]) -> None:
    place, term = batch[0].nodes[-1], known(batch[0].nodes[0])
    channels = sum(known(projection.nodes[0]).shape[1] for projection in batch)
    value = term._replace(shape=(term.shape[0], channels, *term.shape[2:]))
    parameters = map(list, zip(*(projection.parameters for projection in batch), strict=True))
    terms = program.call(
        place, value, parameter_ops.projections, input_of(place), term.rank, *parameters
    )
    for number, (norm, nodes, _) in enumerate(batch):
        own = known(nodes[0])._replace(order=None)
        program.substitute(norm, add=program.call(norm, own, operator.getitem, terms, number))
        for node in (*nodes, *nodes[0].all_input_nodes):
            program.remove(node)
