"""A graph under rewriting, with the edits that all rewrites share."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch.fx import Graph, Node

from .analysis.calls import NORM, is_size_query, name_of
from .analysis.gradient_flow import shared_gradients
from .analysis.memory import Memory, is_opaque
from .analysis.norm_call import NormCall
from .analysis.values import Value, known, set_value, value_of
from .ops import norm_ops

# In a node's ``meta``: whether the model calls it inside a ``try`` or a ``with``.
HAS_HANDLER = "fused_groupnorm_has_handler"


Rewrite = Callable[["Program"], None]


class Permissions(NamedTuple):
    """What the caller lets the rewrites change, beyond what nobody could tell. See ``quirks``."""

    # Dropout draws its mask in the order of memory, so another layout gets another mask.
    may_change_dropout: bool = False
    # Finds the outputs that need not get stock's strides back.
    outputs_in_any_layout: Callable[[Graph], set[Node]] = lambda _: set()
    # Whether an input will be such an output of an earlier call, and so channels-last already.
    is_earlier_output: Callable[[Node], bool] = lambda _: False
    last_rewrites: tuple[Rewrite, ...] = ()  # they follow all phases
    is_part_of_fused_graph: bool = False  # so it is cleaned, even if it has no norm
    runs_eagerly: bool = True  # so its ops can choose their kernels in each call


class Program:
    def __init__(self, graph: Graph, permissions: Permissions) -> None:
        self.graph = graph
        self.original: Graph | None = None  # a copy from before the rewrites, if they ran
        self.permissions = permissions
        self.shared_in_stock = shared_gradients(graph)
        self.restrided: set[Node] = set()  # may lack stock's strides, until the layout phase
        self.in_other_layout: set[Node] = set()  # those that the layout phase has left so
        self.outputs_in_any_layout: set[Node] = set()
        self.saved_in_stock: set[Node] = set()  # for backward, by the ops that our norms replace
        self.were_in_place: set[Node] = set()  # in stock
        self.narrowed: set[Node] = set()  # norms that have taken a cast which rounds
        self.channels_last: set[Node] = set()
        self.mends_weight_gradient: set[Node] = set()  # convolutions, once they are lowered
        self.single_frames: set[Node] = set()  # convolutions of one frame, with one tap in time
        self.joined_frames: set[Node] = set()  # pads that the model spells with ``cat``
        self.interiors: set[Node] = set()  # the part of a norm's padded result that is its own
        self.summing_norms: set[Node] = set()  # will take the residual sum that they read
        self.absorbed: dict[Node, list[str]] = {}  # for each of our norms, in a report's words
        self.left_out: dict[Node, dict[str, str]] = {}  # likewise, with the reasons

    @functools.cached_property
    def memory(self) -> Memory:
        return Memory(self.graph)

    def refresh(self) -> None:
        """Renews the account of memory. Each rewrite may have changed what shares it."""
        vars(self).pop("memory", None)

    def nodes(self, *names: str) -> Iterator[Node]:
        """The nodes that call one of these ops. The caller may remove nodes as it goes."""
        return (
            node for node in list(self.graph.nodes) if name_of(node) in names and _is_in_graph(node)
        )

    def norms(self) -> Iterator[Node]:
        return self.nodes(NORM)

    def call(
        self, place: Node, value: Value | None, op: Callable[..., Any] | str, *args: Any, **kw: Any
    ) -> Node:
        """Adds a call of a function, or of a tensor's method, just before ``place``."""
        with self.graph.inserting_before(place):
            kind = "call_method" if isinstance(op, str) else "call_function"
            node = self.graph.create_node(kind, op, args, kw)
        set_value(node, value)
        node.meta[HAS_HANDLER] = place.meta.get(HAS_HANDLER)
        return node

    def add_norm(self, place: Node, value: Value, call: NormCall, stock: Node) -> Node:
        """Adds our norm just before ``place``. The report gives it the name of ``stock``."""
        norm = self.call(place, value, norm_ops.norm, **call.keywords())
        norm.meta["nn_module_stack"] = stock.meta.get("nn_module_stack")
        self.absorbed[norm], self.left_out[norm] = [], {}
        self.restrided.add(norm)
        return norm

    def extend_norm(self, norm: Node, **terms: Any) -> None:
        """Wraps the norm in one more step. Raises NoRoomError if its formula has no room."""
        norm.kwargs = NormCall.of(norm).extended(**terms).keywords()

    def substitute(self, norm: Node, **operands: Any) -> None:
        """Replaces operands that the norm has, or its ``out_dtype``."""
        assert operands.keys() <= norm.kwargs.keys(), f"{norm} lacks one of {list(operands)}"
        norm.kwargs = {**norm.kwargs, **operands}

    def move_norm(self, norm: Node, place: Node) -> bool:
        """Moves the norm to just before ``place``, if it computes the same there."""
        if norm is place or norm.next is place:
            return True
        start, end = sorted((norm, place))
        inputs = norm.all_input_nodes
        if not (
            all(input < place for input in inputs)
            and not any(user < place for user in norm.users)
            and self.memory.can_move_read(inputs, start.prev, end)
        ):
            return False
        place.prepend(norm)
        return True

    def replace(self, old: Node, new: Node, same_strides: bool = False) -> None:
        """Has ``new`` stand for ``old``, with its stock strides. It must have no other role."""
        old.replace_all_uses_with(new, lambda user: user is not new)
        set_value(new, known(old))
        if "example_value" in old.meta:  # Inductor reads it
            new.meta["example_value"] = old.meta["example_value"]
        if old in self.saved_in_stock:
            self.saved_in_stock.add(new)
        if old in self.in_other_layout or not same_strides:
            self.note_restrided(new, old)
        self.remove(old)

    def note_restrided(self, new: Node, old: Node) -> None:
        """Notes that ``new``, which has taken the readers of ``old``, may have other strides."""
        (self.in_other_layout if old in self.in_other_layout else self.restrided).add(new)

    def retarget(self, node: Node, function: Any, /, *arguments: Any, **options: Any) -> None:
        """Has the node compute the same result with another function."""
        node.op, node.target, node.args, node.kwargs = "call_function", function, arguments, options

    def bypass(self, old: Node, source: Node) -> None:
        """Gives ``source`` to the users of ``old``."""
        old.replace_all_uses_with(source)
        self.remove(old)

    def remove(self, node: Node) -> None:
        """Removes a node if it has no users, and then the arithmetic that only it used."""
        if node.users or not _is_in_graph(node):
            return
        inputs = node.all_input_nodes
        self.graph.erase_node(node)
        for input in inputs:
            if name_of(input) in _REMOVABLE and not is_opaque(input):
                self.remove(input)

    def note_absorbed(self, norm: Node, what: str) -> None:
        if what not in self.absorbed[norm]:
            self.absorbed[norm].append(what)
        self.left_out[norm].pop(what, None)

    def note_left_out(self, norm: Node, what: str, why: str) -> None:
        self.left_out[norm].setdefault(what, why)

    def set_dtype(self, node: Node, dtype: Any) -> None:
        if value := value_of(node):
            set_value(node, value._replace(dtype=dtype))


_REMOVABLE = {
    *("add", "mul", "sigmoid", "tanh", "softplus", "float", "to", "type", "type_as"),
    *("getitem", "repeat"),
}


def readers(node: Node) -> list[Node]:
    """The users of the node's elements, in the order in which they run."""
    return sorted(user for user in node.users if not is_size_query(user))


def only_reader(node: Node) -> Node | None:
    users = readers(node)
    return users[0] if len(users) == 1 else None


def _is_in_graph(node: Node) -> bool:
    return node.next.prev is node
