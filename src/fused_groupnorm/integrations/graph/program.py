"""A graph under rewriting, with the edits that all rewrites share."""

from collections.abc import Callable, Iterator
from typing import Any

from torch.fx import Graph, Node

from .calls import NORM, is_size_query, name_of
from .memory import Memory, is_opaque
from .values import Value, known, set_value, value_of


class Program:
    def __init__(self, graph: Graph, may_change_dropout: bool = False) -> None:
        self.graph = graph
        self.memory = Memory(graph)
        # Dropout draws its mask in the order of memory, so another layout gets another mask.
        self.may_change_dropout = may_change_dropout
        self.restrided: set[Node] = set()  # may have other strides than stock's, through a rewrite
        self.channels_last: set[Node] = set()
        self.absorbed: dict[Node, list[str]] = {}  # for each of our norms, in a report's words
        self.left_out: dict[Node, dict[str, str]] = {}  # likewise, with the reasons

    def refresh(self) -> None:
        """Called between two rewrites, since each may have changed what shares memory."""
        self.memory = Memory(self.graph)

    def nodes(self, *names: str) -> Iterator[Node]:
        """Those that call one of these ops. The caller may remove nodes as it goes."""
        return (node for node in list(self.graph.nodes) if name_of(node) in names and _lives(node))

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
        return node

    def replace(self, old: Node, new: Node) -> None:
        """Has ``new`` stand for ``old``, with its stock strides. It must have no other role."""
        old.replace_all_uses_with(new, lambda user: user is not new)
        set_value(new, known(old))
        if "example_value" in old.meta:  # Inductor reads it
            new.meta["example_value"] = old.meta["example_value"]
        self.restrided.add(new)
        self.remove(old)

    def bypass(self, old: Node, source: Node) -> None:
        """Gives ``source`` to the users of ``old``."""
        old.replace_all_uses_with(source)
        self.remove(old)

    def remove(self, node: Node) -> None:
        """Removes a node if it has no users, and then the arithmetic that only it used."""
        if node.users or not _lives(node):
            return
        inputs = node.all_input_nodes
        self.graph.erase_node(node)
        for input in inputs:
            if name_of(input) in _REMOVABLE and not is_opaque(input):
                self.remove(input)

    def absorb(self, norm: Node, what: str) -> None:
        if what not in self.absorbed[norm]:
            self.absorbed[norm].append(what)
        self.left_out[norm].pop(what, None)

    def leave(self, norm: Node, what: str, why: str) -> None:
        self.left_out[norm].setdefault(what, why)

    def set_dtype(self, node: Node, dtype: Any) -> None:
        if value := value_of(node):
            set_value(node, value._replace(dtype=dtype))


_REMOVABLE = {"add", "mul", "sigmoid", "tanh", "softplus", "float", "to", "type", "type_as"}


def readers(node: Node) -> list[Node]:
    """The users of the node's elements, in the order in which they run."""
    return sorted(user for user in node.users if not is_size_query(user))


def only_reader(node: Node) -> Node | None:
    users = readers(node)
    return users[0] if len(users) == 1 else None


def _lives(node: Node) -> bool:
    return node.next.prev is node
