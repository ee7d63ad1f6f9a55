"""The one account of which values may share memory, and of what may change it.

Every rewrite asks here before it moves a read, removes a copy or changes a layout. Each answer errs
on the safe side: an op that is not listed may return a view, and one that is not PyTorch's own may
do anything.
"""

import bisect
import collections
import inspect
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ... import compat
from .calls import (
    CASTS,
    CONVOLUTIONS,
    COPY,
    ELEMENTWISE,
    FETCH,
    HIDDEN,
    NORM,
    POOLS,
    REORDER,
    RESHAPES,
    SHUFFLES,
    SIZE_QUERIES,
    SMALL_OP,
    SNAPSHOT,
    SUM,
    arguments_of,
    input_of,
    is_size_query,
    name_of,
)
from .values import value_of

_ALLOCATES = (
    CONVOLUTIONS
    | ELEMENTWISE
    | POOLS
    | {NORM, "group_norm", "instance_norm", "batch_norm", "layer_norm", "rms_norm", "normalize"}
    | {COPY, FETCH, HIDDEN, SUM, SMALL_OP, SNAPSHOT, "our_convolution"}
    | {"linear", "matmul", "bmm", "baddbmm", "scaled_dot_product_attention", "softmax"}
    | {"our_attention", "prelu"}
    | {"cat", "stack", "clone", "repeat", "repeat_interleave", "pad", "interpolate"}
    | SHUFFLES
    | {"mean", "sum", "var", "std"}
    | {"zeros_like", "ones_like", "empty_like", "randn_like", "rand_like", "new_zeros", "new_empty"}
)
# These update running statistics or weights, although their names do not say so.
_UPDATES_STATE = {
    *("batch_norm", "native_batch_norm", "cudnn_batch_norm", "instance_norm"),
    *("embedding", "embedding_bag", "fused_moving_avg_obs_fake_quant"),
}
NUMBERS = int, float, bool, torch.SymInt, torch.SymFloat, torch.SymBool


class Memory:
    """Storage is named by its root: the input of the graph, or the node that allocated it.

    Nodes may be added and removed while this is in use, if they write to nothing.
    """

    def __init__(self, graph: Graph) -> None:
        self._roots: dict[Node, frozenset[Node]] = {}
        self._writes: dict[Node, list[Node]] = collections.defaultdict(list)  # by root
        self._sharers: dict[Node, list[Node]] = collections.defaultdict(list)  # by root
        self._outside_writes: list[Node] = []  # two inputs may be views of one tensor
        self._exposed: set[Node] = set()  # roots that code outside the graph can reach
        self._returned: set[Node] = set()
        self._barriers: list[Node] = []  # might write to anything exposed, or switch a mode
        inference_modes = 0
        for node in graph.nodes:
            name = name_of(node)  # only once, since most rewrites need a new account
            self._add(node, name)
            inference_modes += compat.inference_mode_change(node.target)
            # Its tensors cannot be saved or changed later, but copies can. Where the mode is
            # switched off, those from before still need the model's own copies.
            if inference_modes and name != SNAPSHOT:
                self._exposed.add(node)

    def roots(self, node: Node) -> frozenset[Node]:
        if node not in self._roots:
            self._roots[node] = self._find_roots(node, name_of(node))
        return self._roots[node]

    def has_barrier(self, start: Node, end: Node) -> bool:
        """Whether the two nodes may run under different grad modes, autocasts or streams."""
        return _any_between(self._barriers, start, end)

    def can_move_read(self, values: Iterable[object], start: Node, end: Node) -> bool:
        """Whether an op that reads these at ``start`` would do the same just before ``end``."""
        if self.has_barrier(start, end):
            return False
        for root in (r for value in values if isinstance(value, Node) for r in self.roots(value)):
            writes = self._outside_writes if root in self._exposed else []
            if _any_between(writes, start, end) or _any_between(self._writes[root], start, end):
                return False
        return True

    def is_written_after(self, value: Node, place: Node) -> bool:
        """Whether an in-place op of this graph writes to the value after ``place``."""
        return any(place < write for root in self.roots(value) for write in self._writes[root])

    def is_constant_after(self, value: Node, place: Node) -> bool:
        """Whether no op after ``place`` can write to the value, even through another input."""
        is_exposed = bool(self.roots(value) & self._exposed)
        may_be_written = is_exposed and any(place < write for write in self._outside_writes)
        return not (may_be_written or self.is_written_after(value, place))

    def is_private(self, value: Node) -> bool:
        """Whether nothing would show if the value's users got a copy instead."""
        return not any(
            self._writes[root] or root in self._exposed or root in self._returned
            for root in self.roots(value)
        )

    def is_only_read(self, value: Node) -> bool:
        """Whether nothing can write to it while the graph runs. It may be returned."""
        return not any(self._writes[root] or root in self._exposed for root in self.roots(value))

    def may_change_after(self, value: Node, place: Node) -> bool:
        """Whether this graph may write to the value later, or the caller may afterwards."""
        is_reachable = any(r in self._exposed or r in self._returned for r in self.roots(value))
        return is_reachable or self.is_written_after(value, place)

    def is_last_to_share(self, value: Node, place: Node) -> bool:
        """Whether no other tensor from before ``place`` reads this memory after it."""
        for root in self.roots(value):
            if root in self._exposed or self.has_barrier(root, place):
                return False
            for other in self._sharers[root]:
                if other is not value and other < place and any(place < u for u in other.users):
                    return False
        return True

    def last_reader(self, input: Node) -> Node | None:
        """The last node that reads an input or a view of it. None if it may be used afterwards."""
        sharers = self._sharers[input]
        if input in self._returned or self._writes[input] or any(map(is_opaque, sharers)):
            return None
        return max((user for sharer in sharers for user in sharer.users), default=None)

    def _add(self, node: Node, name: str) -> None:
        self._roots[node] = self._find_roots(node, name)
        for root in self.roots(node):
            self._sharers[root].append(node)
        if node.op == "output":
            self._returned |= self._roots_of(node.all_input_nodes)
        elif node.op in ("placeholder", "get_attr"):
            self._exposed.add(node)
        elif _is_opaque(node, name):
            self._barriers.append(node)
            self._exposed |= self.roots(node)
        elif name.endswith("_"):
            # Counters, like running statistics, are no view of a tensor that a rewrite reads.
            is_counter = (value := value_of(node)) is not None and not (
                value.is_float or value.rank
            )
            self._add_write(node, self.roots(node), may_alias=not is_counter)
        elif name in _UPDATES_STATE and (state := state_updated_by(node)):
            self._add_write(node, self._roots_of(state), may_alias=False)

    def _add_write(self, node: Node, roots: frozenset[Node], may_alias: bool) -> None:
        for root in roots:
            self._writes[root].append(node)
        if may_alias and roots & self._exposed:
            self._outside_writes.append(node)

    def _find_roots(self, node: Node, name: str) -> frozenset[Node]:
        first = input_of(node)
        if _is_number(node, name):
            return frozenset()
        if _is_opaque(node, name):
            return self._roots_of(node.all_input_nodes) | {node}
        if name in _ALLOCATES or not node.all_input_nodes or _converts(node, name):
            return frozenset({node})
        if isinstance(first, Node) and name.endswith("_"):
            return self.roots(first)
        if isinstance(first, Node) and (name in RESHAPES or name in CASTS or name == REORDER):
            return self.roots(first)
        return self._roots_of(node.all_input_nodes) or frozenset({node})

    def _roots_of(self, nodes: Iterable[Node]) -> frozenset[Node]:
        return frozenset().union(*map(self.roots, nodes))


def is_opaque(node: Node) -> bool:
    """Whether the node may do more than compute its result, or change its first argument."""
    return _is_opaque(node, name_of(node))


def _is_opaque(node: Node, name: str) -> bool:
    if not node.op.startswith("call_") or _is_number(node, name):
        return False
    if not name or name.startswith("_"):
        return True
    if name == "getattr":
        return node.args[1] not in ("T", "mT")
    example = node.meta.get("example_value")
    has_result = value_of(node) is not None or isinstance(example, Tensor | tuple | list)
    return not (has_result or name.endswith("_"))


def is_size(node: Node) -> bool:
    """Whether the node is a size or arithmetic on sizes, which no write can change."""
    example = node.meta.get("example_value")
    if is_size_query(node):
        return True
    is_integer = isinstance(example, int | torch.SymInt)
    return is_integer and not any(map(value_of, node.all_input_nodes)) and bool(name_of(node))


def state_updated_by(node: Node) -> list[Node]:
    """Running statistics and the like, which an op may change though its name does not say so."""
    name = name_of(node)
    if name not in _UPDATES_STATE or _only_reads_state(node):
        return []
    state = [other for other in node.all_input_nodes if other is not input_of(node)]
    keeps_weights = name.endswith("_norm")
    return [other for other in state if not (keeps_weights and _is_parameter(other))]


def _only_reads_state(node: Node) -> bool:
    given = arguments_of(node, "batch_norm", "embedding") if inspect.isfunction(node.target) else {}
    return given.get("training") is False or given.get("max_norm", 0) is None


def _is_number(node: Node, name: str) -> bool:
    """Whether the node's result is a Python number, such as a size."""
    example = node.meta.get("example_value")
    if name in SIZE_QUERIES and is_size_query(node):
        return True
    if not isinstance(example, NUMBERS):
        return False
    return bool(name) or all(map(_has_number, node.all_input_nodes))


def _is_parameter(node: Node) -> bool:
    return bool((value := value_of(node)) and value.requires_grad)


def _has_number(node: Node) -> bool:
    return isinstance(node.meta.get("example_value"), NUMBERS)


def _converts(node: Node, name: str) -> bool:
    if name not in CASTS:
        return False
    result, source = value_of(node), value_of(input_of(node))
    return bool(result and source and result.dtype != source.dtype)


def _any_between(ordered: list[Node], start: Node, end: Node) -> bool:
    place = bisect.bisect_right(ordered, start)
    return place < len(ordered) and ordered[place] < end
