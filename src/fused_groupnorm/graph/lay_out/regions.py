"""Chooses the regions of a graph whose activations become channels-last.

cuDNN computes in that layout, and transposes a contiguous input and result around each convolution.
A region is as large as the ops that keep the layout allow. It is turned if that saves more copying
than it causes at its edges.
"""

import torch
from torch.fx import Node

from ...strided import launch
from .. import targets
from ..analysis.calls import (
    CONVOLUTIONS,
    ELEMENTWISE,
    NORM,
    RESHAPES,
    arguments_of,
    has_geometry,
    input_of,
    name_of,
)
from ..analysis.dtypes import HALF_DTYPES
from ..analysis.norm_call import NormCall
from ..analysis.values import MOST_ELEMENTS, known, value_of
from ..ops.orders import channels_last
from ..own_convolutions import own_convolution
from ..program import Program, readers
from .tested_ops import RESULT_IS_CONTIGUOUS, VIEWS, assigned_source, takes_any_layout

# The time of a copy at an edge, over that of cuDNN's for the same bytes.
_OUR_COPY, _PYTORCHS_COPY = 1.25, 2
_SHARE_AT_VIEW = 0.5  # a view beside it often makes it free
_GAIN_IN_TRAINING = 1.5  # backward triples cuDNN's copies, but only doubles ours
_PASS_THROUGH = VIEWS | {"stack"}  # they keep channels innermost, whatever their rank


def channels_last_nodes(program: Program) -> set[Node]:
    members = {node for node in program.graph.nodes if _may_join(program, node)}
    neighbours: dict[Node, set[Node]] = {node: set() for node in members}
    for node in members:
        for source in members.intersection(map(_behind_views, activations_of(node))):
            neighbours[node].add(source)
            neighbours[source].add(node)
    turned: set[Node] = set()
    seen: set[Node] = set()
    for norm in program.norms():
        if norm in members and norm not in seen:
            region = _region_of(norm, neighbours)
            seen |= region
            if _gain(region) > _cost(program, region):
                turned |= region
    return turned


def activations_of(node: Node) -> list[Node]:
    """The inputs whose layout the node's result follows."""
    name, value = name_of(node), known(node)
    if name in ELEMENTWISE or name == NORM:
        shape = known(input_of(node)).shape if name == NORM else value.shape
        inputs = [input for input in node.all_input_nodes if value_of(input)]
        front = NormCall.of(node).front if name == NORM else None
        inputs = [input for input in inputs if input is not front]
        return [input for input in inputs if known(input).shape == shape]
    inputs = node.all_input_nodes if name == "cat" else [input_of(node)]
    return [input for input in inputs if value_of(input) and known(input).rank == value.rank]


def is_channels_last_in_stock(node: Node) -> bool:
    return known(node).order == channels_last(known(node).rank)


def _may_join(program: Program, node: Node) -> bool:
    value, name = value_of(node), name_of(node)
    if not (value and value.rank in (4, 5) and value.order and takes_any_layout(program, node)):
        return False
    if name in _PASS_THROUGH | RESULT_IS_CONTIGUOUS or not activations_of(node):
        return False
    if name in CONVOLUTIONS:
        given = arguments_of(node, name)
        is_batched = value_of(given.get("weight")) and known(given["weight"]).rank == value.rank
        # cuDNN's grouped kernels for volumes are contiguous ones.
        if not is_batched or (value.rank == 5 and given["groups"] != 1):
            return False
    return (
        value.is_float
        and value.dtype != torch.float64
        and targets.is_target(value.device)
        and (_takes_any_size(node) or all(map(_is_small_enough, (node, *activations_of(node)))))
    )


def _is_small_enough(node: Node) -> bool:
    return known(node).traced_elements <= MOST_ELEMENTS


def _takes_any_size(node: Node) -> bool:
    """Whether it is our convolution or one of its usual neighbours, which all count in 64 bits."""
    value = known(node)
    if value.requires_grad or not targets.has_convolution_kernel(value.device):
        return False
    is_product = has_geometry(node, 1, 0) and value.dtype in HALF_DTYPES
    return name_of(node) in (NORM, "add") or is_product or own_convolution(node) is not None


def _behind_views(node: Node) -> Node:
    """The tensor of which the node seems to be some frames, or all frames folded into the batch."""
    source = node
    while name_of(source) in _PASS_THROUGH and source.all_input_nodes:
        if not value_of(source.all_input_nodes[0]):
            break
        source = source.all_input_nodes[0]
    return source if known(source).shape[1:2] == known(node).shape[1:2] else node


def _region_of(start: Node, neighbours: dict[Node, set[Node]]) -> set[Node]:
    region, frontier = {start}, [start]
    while frontier:
        found = neighbours[frontier.pop()] - region
        region |= found
        frontier += found
    return region


def _gain(region: set[Node]) -> float:
    """The bytes that cuDNN no longer transposes."""
    return sum(
        (known(node).elements + known(input_of(node)).elements)
        * known(node).dtype.itemsize
        * (_GAIN_IN_TRAINING if known(node).requires_grad else 1)
        for node in region
        if name_of(node) in CONVOLUTIONS
    )


def _cost(program: Program, region: set[Node]) -> float:
    entries = {input for node in region for input in activations_of(node)} - region
    edges = [(node, [node]) for node in entries if _behind_views(node) not in region]
    edges = [(node, others) for node, others in edges if not _is_earlier_output(program, node)]
    for node in region - program.outputs_in_any_layout:
        outside = [user for user in readers(node) if _leaves(user, region)]
        edges.append((node, outside))
        if not program.memory.is_private(node) and len(outside) < len(readers(node)):
            edges.append((node, readers(node)))  # it leaves the region, and comes back
    return sum(
        _copy_cost(node) * max(map(_share_copied, others), default=0)
        for node, others in edges
        if not is_channels_last_in_stock(node)
    )


def _is_earlier_output(program: Program, node: Node) -> bool:
    is_input = bool(program.outputs_in_any_layout) and _behind_views(node).op == "placeholder"
    return is_input and program.permissions.is_earlier_output(node)


def _leaves(reader: Node, region: set[Node]) -> bool:
    if name_of(reader) in _PASS_THROUGH:
        return any(_leaves(user, region) for user in readers(reader))
    return reader not in region


def _copy_cost(node: Node) -> float:
    value = known(node)
    is_large = value.traced_elements >= launch.FEWEST_ELEMENTS
    return value.elements * value.dtype.itemsize * (_OUR_COPY if is_large else _PYTORCHS_COPY)


def _share_copied(outside: Node) -> float:
    if name_of(outside) in (NORM, "mean", "sum") or assigned_source(outside):
        return 0
    return _SHARE_AT_VIEW if name_of(outside) in RESHAPES else 1
