"""Estimates the memory that a rewritten graph allocates when it runs whole."""

import collections
from typing import Any

from torch.fx import Graph, Node

from ...attention import rows
from ..analysis.calls import CONVOLUTIONS, HIDDEN, NORM, input_of, name_of
from ..analysis.norm_call import NormCall
from ..foresight import Foresight
from ..ops import attention_ops, chained_ops
from ..ops.routes import Route
from .examples import Examples, bytes_in, is_bookkeeping, storages_in

_HIDDEN_BLOCK = 16  # times its tokens: a transformer's gated feed-forward layer is the widest part
_WEIGHT_COPIES = 2  # in channels-last or packed, and folded


def peak_bytes(graph: Graph, examples: Examples, foresight: Foresight) -> int:
    """Its results count. Its inputs do not, but for those that it frees, which are a gain."""
    same_as = _shared_by_fusion(graph, examples, foresight)
    memory: dict[Node, dict[int, int]] = {}
    for node in graph.nodes:
        memory[node] = dict(
            same_as.get(key, (key, size)) for key, size in storages_in(examples[node])
        )
    inputs = {key for node in graph.find_nodes(op="placeholder") for key in memory[node]}
    holders = collections.Counter[int]()
    total = peak = 0
    for node in graph.nodes:
        for key, size in memory[node].items():
            total += size * (not holders[key] and key not in inputs)
            holders[key] += 1
        peak = max(peak, total + _while_running(node, examples, foresight))
        if is_bookkeeping(node):
            total -= sum(
                bytes_in(examples[x]) for x in node.all_input_nodes if x.op == "placeholder"
            )
        ended = [other for other in node.all_input_nodes if max(other.users) is node]
        for other in ended + [node] * (not node.users):
            for key, size in memory[other].items():
                holders[key] -= 1
                total -= size * (not holders[key] and key not in inputs)
    return peak


def _shared_by_fusion(
    graph: Graph, examples: Examples, foresight: Foresight
) -> dict[int, tuple[int, int]]:
    """The examples are of PyTorch's convolutions. With ours, some tensors are never written."""
    same_as = {}
    for node in graph.nodes:
        if node.target in (chained_ops.norm, chained_ops.summed) and foresight.is_given_sum(node):
            result = examples[node]
            output, total, *_ = result if isinstance(result, tuple) else (result, None)
            is_written = name_of(node) == NORM and foresight.route(node) is not Route.ON_LOAD
            (convolved,) = storages_in(examples[input_of(node)])
            for key, _ in storages_in([total, None if is_written else output]):
                same_as[key] = convolved
    return same_as


def _while_running(node: Node, examples: Examples, foresight: Foresight) -> int:
    """What an op takes beside its result. cuDNN's workspace is not known, and is seldom large."""
    name, operands = name_of(node), [examples[x] for x in node.all_input_nodes]
    if name == HIDDEN:
        return _HIDDEN_BLOCK * bytes_in(operands[0])
    if node.target is attention_ops.wide_attention:
        key: Any = node.args[1]
        return rows.MOST_TIMES_THE_KEYS * bytes_in(examples[key])
    if name == "scaled_dot_product_attention":
        return bytes_in(operands)
    if name in CONVOLUTIONS or name == "our_convolution":
        pads = bool(node.kwargs.get("pad")) and not foresight.is_taken(node)
        return _WEIGHT_COPIES * bytes_in(operands[1:2]) + pads * bytes_in(operands[0])
    if name == NORM and foresight.route(node) is Route.IN_STORE:  # beside the convolution's input
        return bytes_in(examples[input_of(NormCall.of(node).input)])
    return 0
