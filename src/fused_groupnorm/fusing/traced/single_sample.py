"""Checks that a graph for any batch also serves a batch of 1.

Dynamo's examples are those of several samples. So each op also runs on *twins* of them that have
one. Where the shapes disagree, as after ``squeeze()``, a guard keeps the graph to one of the cases.
Where only strides do, that matters only if it can show: PyTorch guesses layouts from the stride of
a single sample, so a VAE's result may be contiguous for one, and channels-last for more.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate
from torch.utils.weak import WeakIdKeyDictionary

from ... import compat
from ...graph.analysis.calls import DROPOUTS, RESHAPES, arguments_of, name_of
from ...graph.analysis.memory import Memory, is_opaque
from ...graph.analysis.values import Value, known, value_of, value_of_example
from ...graph.ops.autograd_ops import reordered
from ...graph.ops.orders import Order
from ...graph.repairs import graph_modules

Op = Callable[[Any, Any], Any]  # from examples of its arguments and keywords to its result's

_SEE_STRIDES = {"as_strided", "bernoulli", "normal", "uniform", "random", "exponential", "rrelu"}


class SingleSample:
    def __init__(self, sizes: Any) -> None:
        """Takes the trace's ``FreeSizes``."""
        self._sizes = sizes
        self._twins = WeakIdKeyDictionary()  # of the examples whose strides differ from them
        self._to_restride: dict[int, Order] = {}  # by place among the graph's outputs

    def example(self, name: str, op: Op, args: Any, kwargs: Any) -> Any:
        sizes = self._sizes
        arguments = compat.leaves_of([args, kwargs])
        is_affected = sizes.may_be_one() and any(map(self._differs, arguments))
        twins = self._run_on_twins(op, args, kwargs) if is_affected else []
        try:
            with sizes.running(name, arguments):
                result = op(args, kwargs)
        except Exception:
            if not (sizes.is_open() and sizes.settle()):
                raise
            result = op(args, kwargs)  # such as a batch of 1 that is broadcast
        if not (is_affected and sizes.may_be_one() and compat.tensors_in([result])):
            return result
        if not self._has_shapes(result, twins):
            if not sizes.settle():
                return result
            result = result if name.endswith("_") else op(args, kwargs)
            if twins and not self._has_shapes(result, twins):
                raise RuntimeError(f"{name} has no symbolic result for a batch of 1")
        for example, twin in zip(compat.tensors_in([result]), twins, strict=False):
            if twin.layout == torch.strided and twin.stride() != self._for_one(example.stride()):
                self._twins[example] = twin
        return result

    def is_faithful(
        self, module: GraphModule, in_any_layout: set[Node], asked: list[Tensor]
    ) -> bool:
        """Adds a guard if other strides could show. False if they would in this very call.

        Those of the outputs ``in_any_layout`` do not count, and those of the examples ``asked`` do.
        """
        if not (self._twins and self._sizes.may_be_one()):
            return True
        shows = any(example in self._twins for example in asked)
        for graph in graph_modules(module):
            memory = Memory(graph.graph)
            for node in graph.graph.nodes:
                value, twin = value_of(node), self._twin_value(node)
                if value and twin and not (value.order and twin.is_dense_in(value.order)):
                    shows |= value.requires_grad or any(
                        _sees_strides(u, memory) for u in node.users
                    )
        orders = None if shows else self._orders_of_outputs(module, in_any_layout)
        self._to_restride = orders or {}
        return orders is not None or not self._sizes.settle()

    def after_rewriting(self, module: GraphModule) -> None:
        end = module.graph.output_node()
        outputs = list(end.args[0])  # type: ignore[arg-type]
        with module.graph.inserting_before(end):
            for place, order in self._to_restride.items():
                outputs[place] = module.graph.call_function(
                    in_order_if_single, (outputs[place], order)
                )
        end.args = (tuple(outputs),)

    def _orders_of_outputs(
        self, module: GraphModule, ignored: set[Node]
    ) -> dict[int, Order] | None:
        """The order to copy each into for one sample. None if a copy would not do."""
        outputs: Any = module.graph.output_node().args[0]
        memory, orders = Memory(module.graph), {}
        for place, output in enumerate(outputs):
            if output not in ignored and (twin := self._twin_value(output)):
                value, size = known(output), output.meta["example_value"].shape[0]
                is_copyable = value.order and not (
                    value.requires_grad or _is_shared(output, memory)
                )
                if not (is_copyable and twin.order and self._sizes.is_batch(size)):
                    return None
                orders[place] = twin.order
        return orders

    def _twin_value(self, node: Node) -> Value | None:
        example = node.meta.get("example_value")
        return value_of_example(self._twins.get(example)) if isinstance(example, Tensor) else None

    def _differs(self, argument: Any) -> bool:
        if isinstance(argument, Tensor):
            return argument in self._twins or any(map(self._sizes.has_batch, argument.shape))
        return isinstance(argument, torch.SymInt) and self._sizes.has_batch(argument)

    def _twin(self, argument: Any) -> Any:
        if isinstance(argument, torch.SymFloat | torch.SymBool):
            return argument.node.pytype(argument.node.hint)
        if not isinstance(argument, Tensor):
            return self._sizes.for_one(argument)
        if argument in self._twins:
            return self._twins[argument]
        if not any(isinstance(size, torch.SymInt) for size in argument.shape):
            return argument
        options: dict[str, Any] = {"dtype": argument.dtype, "device": argument.device}
        return torch.empty_strided(
            *map(self._for_one, (argument.shape, argument.stride())), **options
        )

    def _run_on_twins(self, op: Op, args: Any, kwargs: Any) -> list[Tensor]:
        """Nothing if the op refuses a single sample."""
        with contextlib.suppress(Exception), torch.no_grad():
            return compat.tensors_in([op(*map_aggregate((args, kwargs), self._twin))])
        return []

    def _has_shapes(self, result: Any, twins: list[Tensor]) -> bool:
        with contextlib.suppress(ZeroDivisionError, TypeError):  # or a size is unknown
            shapes = [self._for_one(example.shape) for example in compat.tensors_in([result])]
            return shapes == [twin.shape for twin in twins]
        return False

    def _for_one(self, sizes: Any) -> tuple[int, ...]:
        return tuple(map(self._sizes.for_one, sizes))


def _sees_strides(node: Node, memory: Memory) -> bool:
    name = name_of(node).removesuffix("_")
    if name in DROPOUTS:  # it draws its mask in the order of memory
        return arguments_of(node, name_of(node)).get("training") is not False
    if name in RESHAPES:  # a view for one layout, and a copy for another
        return memory.is_written_after(node, node) or _is_shared(node, memory)
    return name.endswith("_like") or name in _SEE_STRIDES or is_opaque(node)


def _is_shared(node: Node, memory: Memory) -> bool:
    """Whether the caller may get this memory twice, as an input or as an output."""
    outputs: Any = node.graph.output_node().args[0]
    seen = [*filter(None, outputs), *node.graph.find_nodes(op="placeholder")]
    return sum(bool(memory.roots(node) & memory.roots(other)) for other in seen) > 1


def in_order_if_single(tensor: Tensor, order: Order) -> Tensor:
    return tensor if len(tensor) > 1 else reordered(tensor, order)
