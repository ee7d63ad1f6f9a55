"""Divides one call of a graph into sweeps and whole ops, and works out the memory of each."""

import functools
from typing import NamedTuple

from torch import Tensor
from torch.fx import Graph, Node

from ...attention import rows as attention
from ..analysis.calls import input_of, is_size_query, name_of
from ..analysis.norm_call import NormCall
from ..ops import attention_ops
from .examples import Examples, bytes_in, is_bookkeeping, storages_in
from .fused_strips import fused_forms
from .locality import Local, is_group_norm, local_form

Rows = tuple[Node, int, int]  # a node's rows from a start to an end

_MOST_ENLARGED = 2  # a result that is larger than so many times its input may be computed again
_SHARE_TO_RECOMPUTE = 2  # if it also takes more than this part of the limit
_COPIES_OF_WEIGHT = 2


class Step(NamedTuple):
    node: Node
    reads: frozenset[Node]  # whole tensors and chunks
    is_sweep: bool = False
    norms: tuple[Node, ...] = ()  # whose moments the sweep gathers


class Schedule:
    """A local op's result is ``whole``, or ``chunked``, or is computed whenever it is read."""

    def __init__(self, graph: Graph, examples: Examples, limit: int, has_chunks: bool) -> None:
        """Without chunks all stays on the GPU, in whole ``buffers``, which is quicker."""
        self.examples, self.output = examples, graph.output_node()
        self.inputs_for = functools.cache(self._inputs_for)
        self.first_rows = functools.cache(self._first_rows)
        self.local = _local_forms(graph, examples)
        self.whole = {
            node
            for node, form in self.local.items()
            if any(self._dim_read_by(user, node) != form.dim for user in self._readers(node))
        }
        self.fused = fused_forms(self.local, examples, self.whole)
        self._inside = {x for fused in self.fused.values() for x in (fused.norm,) if x}
        for node, each in self.fused.items():
            self._inside.update(x for x in node.all_input_nodes if each.residual not in (None, x))
        self.chunked = self._choose_chunked(limit)
        self.buffers = set() if has_chunks else self.chunked
        self.whole, self.chunked = self.whole | self.buffers, self.chunked - self.buffers
        self.steps = self._steps(graph)
        self.last_step = {node: i for i, step in enumerate(self.steps) for node in step.reads}
        # A block's result may overwrite its residual, if nothing reads that any more.
        self.overwrites = {
            step.node: fused.residual
            for place, step in enumerate(self.steps)
            if (fused := self.fused.get(step.node)) and step.node in self.buffers
            if fused.residual in self.buffers and self.last_step[fused.residual] == place
            if fused.input in self.buffers and fused.input is not fused.residual
        }

    def writes_in_place(self, node: Node, height: int) -> bool:
        fused = self.fused.get(node)
        return bool(fused and node in self.buffers and fused.can_write_in_place(height))

    def rows_of(self, node: Node) -> int:
        return int(self.examples[node].shape[self.local[node].dim])

    def is_kept(self, node: Node) -> bool:
        return node not in self.local or node in self.whole or node in self.chunked

    def _inputs_for(self, node: Node, start: int, end: int) -> list[tuple[Rows, int]]:
        """The rows of each input that these rows of a local op need, and their dimension."""
        form = self.local[node]
        if fused := self.fused.get(node):
            residuals = [((fused.residual, start, end), form.dim)] if fused.residual else []
            return [((fused.input, *fused.rows_of_input(start, end)), form.dim), *residuals]
        return [
            ((input, *form.window.around(start, end, self.examples[input].shape[dim])), dim)
            for input, dim in form.inputs.items()
        ]

    def _first_rows(self, node: Node, start: int, end: int) -> dict[Node, int]:
        """The first row that a strip reads of each tensor that is kept in chunks."""
        read = [rows for rows in self.demands(node, start, end) if rows[0] in self.chunked - {node}]
        return {source: first for source, first, _ in sorted(read, key=lambda rows: -rows[1])}

    def demands(self, node: Node, start: int, end: int) -> dict[Rows, int]:
        """All that a strip of a sweep computes or reads, with the dimension of its rows."""
        found, pending = {(node, start, end): self.local[node].dim}, [(node, start, end)]
        while pending:
            for rows, dim in self.inputs_for(*pending.pop()):
                if rows not in found and not self.is_kept(rows[0]):
                    pending.append(rows)
                found[rows] = dim
        return found

    def bytes_of_strip(self, node: Node, height: int) -> int:
        """At most. A strip frees nothing before its end."""
        rows = self.rows_of(node)
        start = (rows - height) // 2
        total = 0
        for (each, first, last), dim in self.demands(node, start, start + height).items():
            example, is_read = self.examples[each], each is not node and self.is_kept(each)
            if (
                is_read
                and each in self.buffers
                and (height == rows or (example.shape[0] == 1 and dim == 2))
            ):
                continue  # a dense view
            if not is_read and each not in self.fused:
                (_, first, last), _ = self.inputs_for(each, first, last)[0]
                window = self.local[each].window
                first, last = 0, int((last - first) * window.scale) + window.before + window.after
                total += self._bytes_beside_result(each, last / example.shape[dim])
                if _is_view(each, self.examples) and name_of(each) not in ("view", "reshape"):
                    continue
            elif not is_read:
                total += self.fused[each].plan.layer.weight_elements * example.itemsize
                if each is node and self.writes_in_place(node, height):
                    continue
            total += bytes_in(example) * (last - first) // example.shape[dim]
        return total

    def bytes_beside_whole(self, node: Node) -> int:
        """What a whole op may take beside its result."""
        operands = [self.examples[x] for x in node.all_input_nodes]
        if node.target is attention_ops.wide_attention:
            return attention.fewest_bytes(self.examples[node.args[1]])  # type: ignore[index]
        if _is_view(node, self.examples):
            return 0
        return bytes_in(operands) if "attention" in name_of(node) else bytes_in(self.examples[node])

    def _bytes_beside_result(self, node: Node, share: float) -> int:
        operands = [self.examples[x] for x in node.all_input_nodes]
        result = bytes_in(self.examples[node])
        if self.local[node].is_heavy:
            # The input may be reordered, and cuDNN may take as much as the result for its work.
            is_in_order = input_of(node) in self.fused or input_of(node) in self.buffers
            around = bytes_in(operands[0]) * (not is_in_order)
            around += result * (operands[1].shape[2:].numel() > 1)
            return int(_COPIES_OF_WEIGHT * bytes_in(operands[1:]) + share * around)
        if is_group_norm(node) and len(self.local[node].inputs) > 1:  # its terms go on in float32
            return int(share * 6 * result)
        return 0

    def _readers(self, node: Node) -> list[Node]:
        return [user for user in node.users if not is_size_query(user)]

    def _dim_read_by(self, user: Node, node: Node) -> int | None:
        return self.local[user].inputs.get(node) if user in self.local else None

    def _choose_chunked(self, limit: int) -> set[Node]:
        """Keeps a heavy op's result once it is smallest, before it would be computed twice."""
        chunked, has_heavy_op = set[Node](), set[Node]()
        for node, form in self.local.items():
            size, users = bytes_in(self.examples[node]), self._readers(node)
            is_cheaper_again = size > max(
                _MOST_ENLARGED * bytes_in([self.examples[x] for x in form.inputs]),
                limit // _SHARE_TO_RECOMPUTE,
            )
            is_heavy = form.is_heavy and not is_cheaper_again
            if node in self.whole or not (is_heavy or has_heavy_op.intersection(form.inputs)):
                continue
            goes_on = len(users) == 1 and not (
                self.local[users[0]].is_heavy
                or is_group_norm(users[0])
                or bytes_in(self.examples[users[0]]) > size
            )
            (has_heavy_op if goes_on or node in self._inside else chunked).add(node)
        return chunked

    def _steps(self, graph: Graph) -> list[Step]:
        steps = []
        for node in graph.nodes:
            norms = tuple(
                user
                for user in node.users
                if user in self.local and is_group_norm(user) and NormCall.of(user).input is node
            )
            if node in self.local and (norms or self.is_kept(node)):
                steps.append(Step(node, self._reads(node), True, norms))
            elif node not in self.local:
                if node.op.startswith("call_") and not is_number(self.examples[node]):
                    steps.append(Step(node, frozenset(node.all_input_nodes)))
                if norms:
                    steps.append(Step(node, frozenset({node}), True, norms))
        steps.append(Step(self.output, frozenset(self.output.all_input_nodes)))
        return _with_bookkeeping_last(self._without_unread(steps))

    def _reads(self, node: Node) -> frozenset[Node]:
        reads = set()
        for each, _, _ in self.demands(node, 0, 1):
            if each is not node and self.is_kept(each):
                reads.add(each)
            elif fused := self.fused.get(each):
                reads.update(fused.operands)
            else:
                reads.update(x for x in each.all_input_nodes if x not in self.local[each].inputs)
        return frozenset(reads)

    def _without_unread(self, steps: list[Step]) -> list[Step]:
        """Drops the folded weights that our kernel folds for itself."""
        read = {node for step in steps for node in step.reads}
        return [s for s in steps if s.node in read or name_of(s.node) != "our_small_op"]


def is_number(example: object) -> bool:
    """Whether it is a size or the like, which the examples have right."""
    parts = example if isinstance(example, tuple) else (example,)
    return all(isinstance(part, int | float) for part in parts)


def _local_forms(graph: Graph, examples: Examples) -> dict[Node, Local]:
    forms: dict[Node, Local] = {}
    dims: dict[Node, int] = {}
    for node in graph.nodes:
        if node.op.startswith("call_") and (form := local_form(node, examples, dims)):
            forms[node], dims[node] = form, form.dim
    # A view that is wanted whole must share memory, and have strides, as it does in stock.
    for node in reversed(list(forms)):
        is_wanted = any(user not in forms and not is_size_query(user) for user in node.users)
        if is_wanted and _is_view(node, examples):
            del forms[node]
    return forms


def _is_view(node: Node, examples: Examples) -> bool:
    source = input_of(node)
    if not (isinstance(source, Node) and isinstance(examples[node], Tensor)):
        return False
    return (
        not dict(storages_in(examples[node])).keys().isdisjoint(dict(storages_in(examples[source])))
    )


def _with_bookkeeping_last(steps: list[Step]) -> list[Step]:
    """An input is freed only after the sweeps that read it, which come later than its readers."""
    for step in [step for step in steps if is_bookkeeping(step.node) and step.reads]:
        steps.remove(step)
        shared = set(step.reads)
        for other in steps:
            if not other.is_sweep and other.reads & shared:
                shared.add(other.node)  # it may be a view
        last = max(i for i, other in enumerate(steps[:-1]) if other.reads & shared)
        steps.insert(last + 1, step)
    return steps
