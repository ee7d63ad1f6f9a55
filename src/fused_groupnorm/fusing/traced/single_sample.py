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
from ...graph.analysis.calls import DROPOUTS, arguments_of, name_of
from ...graph.analysis.memory import Memory, is_opaque
from ...graph.analysis.values import Value, set_value, value_of, value_of_example
from ...graph.ops.orders import Order, strides_in
from ...graph.repairs import graph_modules

Op = Callable[[Any, Any], Any]  # from examples of its arguments and keywords to its result's

_SEE_STRIDES = {"as_strided", "rand_like", "randn_like", "bernoulli", "stride", "is_contiguous"}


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

    def before_rewriting(self, module: GraphModule, in_any_layout: set[Node]) -> None:
        """Adds a guard if other strides could show, and gives the pass those that are true.

        Those of the outputs ``in_any_layout`` do not count.
        """
        twins = {
            node: (value, twin)
            for graph in graph_modules(module)
            for node in graph.graph.nodes
            if (value := value_of(node)) and (twin := self._twin_value(node))
        }
        if not twins or not self._sizes.may_be_one():
            return
        if self._sizes.is_open():
            seen = {node: pair for node, pair in twins.items() if node not in in_any_layout}
            orders = self._orders_of_outputs(module, seen)
            if orders is not None and not any(_may_show(n, *pair) for n, pair in twins.items()):
                self._to_restride = orders
                return
        if self._sizes.settle():
            for node in (node for graph in graph_modules(module) for node in graph.graph.nodes):
                value = value_of_example(node.meta.get("example_value"))
                order = twins[node][1].order if node in twins else value and value.order
                set_value(node, value and value._replace(order=order))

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
        self, module: GraphModule, twins: dict[Node, tuple[Value, Value]]
    ) -> dict[int, Order] | None:
        """The order to copy each into for one sample. None if a copy would not do."""
        outputs: Any = module.graph.output_node().args[0]
        memory, orders = Memory(module.graph), {}
        for place, output in enumerate(outputs):
            if output in twins:
                value, twin = twins[output]
                others = [other for other in (*outputs[:place], *outputs[place + 1 :]) if other]
                others += module.graph.find_nodes(op="placeholder")
                is_shared = any(memory.roots(output) & memory.roots(other) for other in others)
                is_batched = self._sizes.is_batch(output.meta["example_value"].shape[0])
                if is_shared or value.requires_grad or not (is_batched and twin.order):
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


def _may_show(node: Node, value: Value, twin: Value) -> bool:
    """Whether the node's layout for one sample shows in gradients, or to the ops that read it."""
    if value.order and twin.is_dense_in(value.order):
        return False
    return value.requires_grad or any(map(_sees_strides, node.users))


def _sees_strides(node: Node) -> bool:
    name = name_of(node).removesuffix("_")
    if name in DROPOUTS:  # it draws its mask in the order of memory
        return arguments_of(node, name_of(node)).get("training") is not False
    return name in _SEE_STRIDES or is_opaque(node)


def in_order_if_single(tensor: Tensor, order: Order) -> Tensor:
    if len(tensor) > 1 or tensor.stride() == (strides := strides_in(order, tensor.shape)):
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
