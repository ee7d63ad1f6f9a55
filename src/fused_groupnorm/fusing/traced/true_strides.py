"""Corrects Dynamo's example of a result, where it has other strides than the op really gives.

The pass restores the strides of the examples, and the model may branch on them.
"""

import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

from ... import compat
from ...graph.analysis.calls import CASTS, CONVOLUTIONS, ELEMENTWISE, POOLS, RESHAPES, name_of
from ...graph.analysis.values import Value, value_of_example
from ...graph.ops.orders import Order, strides_in

# Their kernels choose a layout by device and rank. None draws random numbers.
_OPS = POOLS | {
    *("pad", "interpolate", "group_norm", "instance_norm", "batch_norm"),
    *("pixel_shuffle", "pixel_unshuffle"),
}
# A view gives a batch of 1 a stride that its example lacks, and from which these guess a layout.
_FOLLOW_THEIR_INPUTS = ELEMENTWISE | CASTS | CONVOLUTIONS | {"cat", "clone"}
_PROBE_SIZE = 16  # of each dimension but the channels


def corrected(node: Node, args: Any, kwargs: Any, example: Any) -> Any:
    name, result = name_of(node), value_of_example(example)
    if not result or name not in _OPS | _FOLLOW_THEIR_INPUTS | RESHAPES:
        return example
    inputs = list(filter(None, map(value_of_example, compat.tensors_in([args, kwargs]))))
    if not (inputs and _may_be_wrong(name, inputs, result)) or result.device.type == "meta":
        return example
    op = getattr(torch.Tensor, str(node.target)) if node.op == "call_method" else node.target
    # Another thread has none of the modes under which Dynamo traces.
    with ThreadPoolExecutor(1) as thread:
        order = thread.submit(_measured_order, op, args, kwargs, name in RESHAPES).result()
    if order is None or order == result.order:
        return example
    strides = strides_in(order, example.shape)
    if name in RESHAPES:  # it must stay a view, and differs only in strides that lead nowhere
        return example.as_strided(example.shape, strides) if result.is_dense_in(order) else example
    return example.new_empty_strided(example.shape, strides).copy_(example)


def _may_be_wrong(name: str, inputs: list[Value], result: Value) -> bool:
    if name in _FOLLOW_THEIR_INPUTS:
        return any(x.rank > 3 and x.shape[0] == 1 and x.order and x.order[0] for x in inputs)
    is_permuted = inputs[0].order != tuple(range(inputs[0].rank))
    return is_permuted and (name in _OPS or (result.rank > 2 and result.shape[0] == 1))


def _measured_order(op: Any, args: Any, kwargs: Any, is_view: bool) -> Order | None:
    for limit in (None,) if is_view else (_PROBE_SIZE, None):  # an op may refuse a small tensor
        stand_in = functools.partial(_stand_in, limit=limit, is_empty=is_view)
        with contextlib.suppress(RuntimeError, ValueError, TypeError):
            real_args, real_kwargs = map_aggregate((args, kwargs), stand_in)
            result = value_of_example(op(*real_args, **real_kwargs))
            return result and result.order
    return None


def _stand_in(argument: Any, limit: int | None, is_empty: bool = False) -> Any:
    if isinstance(argument, torch.SymInt | torch.SymFloat):
        is_size = isinstance(argument, torch.SymInt)
        hint: Any = compat.typical_size(argument) if is_size else argument.node.hint
        return int(hint) if is_size else float(hint)
    value = value_of_example(argument)
    if value is None:
        return argument
    options: dict[str, Any] = {"dtype": value.dtype, "device": "meta" if is_empty else value.device}
    if value.order is None:
        strides = [_stand_in(stride, None) for stride in argument.stride()]
        return torch.empty_strided(value.shape, strides, **options)
    shape = list(value.shape)
    if limit and value.rank > 2:
        shape = [size if dim == 1 else min(size, limit) for dim, size in enumerate(shape)]
    return torch.empty_strided(shape, strides_in(value.order, shape), **options)
