"""Corrects Dynamo's example of a result, where it has other strides than the op really gives.

The pass restores the strides of the examples, and the model may branch on them.
"""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

from ...graph.analysis.calls import POOLS, name_of
from ...graph.analysis.values import value_of_example
from ...graph.ops.orders import Order, strides_in

# Their kernels choose a layout by device and rank. None draws random numbers.
_OPS = POOLS | {
    *("pad", "interpolate", "group_norm", "instance_norm", "batch_norm"),
    *("pixel_shuffle", "pixel_unshuffle"),
}
_PROBE_SIZE = 16  # of each dimension but the channels


def corrected(node: Node, args: Any, kwargs: Any, example: Any) -> Any:
    if node.op != "call_function" or name_of(node) not in _OPS:
        return example
    input, result = (
        value_of_example(args[0] if args else kwargs.get("input")),
        value_of_example(example),
    )
    if (
        not (input and result)
        or input.order == tuple(range(input.rank))
        or input.device.type == "meta"
    ):
        return example
    # Another thread has none of the modes under which Dynamo traces.
    with ThreadPoolExecutor(1) as thread:
        order = thread.submit(_measured_order, node.target, args, kwargs).result()
    if order is None or order == result.order:
        return example
    return example.new_empty_strided(example.shape, strides_in(order, example.shape)).copy_(example)


def _measured_order(op: Any, args: Any, kwargs: Any) -> Order | None:
    for limit in (_PROBE_SIZE, None):  # the op may refuse a small tensor
        real_args, real_kwargs = map_aggregate((args, kwargs), lambda x: _stand_in(x, limit))  # noqa: B023
        with contextlib.suppress(RuntimeError, ValueError):
            result = value_of_example(op(*real_args, **real_kwargs))
            return result and result.order
    return None


def _stand_in(argument: Any, limit: int | None) -> Any:
    if isinstance(argument, torch.SymInt | torch.SymFloat):
        hint: Any = argument.node.hint
        return int(hint) if isinstance(argument, torch.SymInt) else float(hint)
    value = value_of_example(argument)
    if value is None:
        return argument
    options: dict[str, Any] = {"dtype": value.dtype, "device": value.device}
    if value.order is None:
        strides = [_stand_in(stride, None) for stride in argument.stride()]
        return torch.empty_strided(value.shape, strides, **options)
    shape = list(value.shape)
    if limit and value.rank > 2:
        shape = [size if dim == 1 else min(size, limit) for dim, size in enumerate(shape)]
    return torch.empty_strided(shape, strides_in(value.order, shape), **options)
