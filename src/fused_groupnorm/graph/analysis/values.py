"""What is known of the tensor that a node computes.

Sizes here are those of the call that was traced, as plain numbers, so reading them adds no guard
to Dynamo's. They may be used to estimate costs, and to tell whether an op broadcasts, which Dynamo
has guarded itself. They must never be written into the graph. A batch of 1 counts as 2 here if the
graph serves others too, so that it is never taken for a dimension that broadcasts.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ... import compat
from ...norm.spec.dtypes import FLOAT_DTYPES
from ..ops.orders import Order, strides_in

MOST_ELEMENTS = 2**31 - 1  # some of PyTorch's channels-last kernels have 32-bit indices

_KEY = "fused_groupnorm_value"


class Value(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    order: Order | None  # in the stock model; None if the tensor is not dense there
    is_static: bool  # whether the graph is for this shape alone
    has_doubled_batch: bool = False

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def traced_elements(self) -> int:
        """To compare with a limit."""
        return self.elements // (1 + self.has_doubled_batch)

    @property
    def is_float(self) -> bool:
        return self.dtype in FLOAT_DTYPES

    def broadcasts_to(self, other: "Value") -> bool:
        pairs = zip(reversed(self.shape), reversed(other.shape), strict=False)
        return self.rank <= other.rank and all(size in (1, full) for size, full in pairs)

    def is_dense_in(self, order: Order) -> bool:
        """Whether it is dense in this order, if dimensions of size 1 are left out."""
        own, other = ([d for d in dims if self.shape[d] > 1] for dims in (self.order or (), order))
        return self.order is not None and own == other

    def is_per_channel(self, of: "Value") -> bool:
        """Whether this is a term for the tensor ``of`` that varies by sample and channel only."""
        missing = of.rank - self.rank
        return (
            self.is_float
            and self.device == of.device
            and missing >= 0
            and all(
                size == 1 or (dim < 2 and size == of.shape[dim])
                for dim, size in enumerate(self.shape, missing)
            )
        )


def value_of(node: object) -> Value | None:
    """What the node computes. None unless it is a plain tensor of sizes that can be known."""
    if not isinstance(node, Node):
        return None
    if _KEY not in node.meta:
        node.meta[_KEY] = value_of_example(node.meta.get("example_value"))
    value: Value | None = node.meta[_KEY]
    return value


def known(node: object) -> Value:
    value = value_of(node)
    assert value is not None, f"nothing is known of {node}"
    return value


def set_value(node: Node, value: Value | None) -> None:
    node.meta[_KEY] = value


def value_of_example(example: object) -> Value | None:
    if not isinstance(example, Tensor) or type(example) not in (compat.FakeTensor, Tensor):
        return None
    if example.layout != torch.strided or example.is_nested or compat.is_wrapped(example):
        return None
    shape, strides = _traced(example.shape), _traced(example.stride())
    if None in shape or None in strides:
        return None
    is_static = not any(map(compat.is_free, example.shape))
    is_doubled = any(map(compat.has_batch_of_one, example.shape))
    described = example.dtype, example.device, example.requires_grad, _order(shape, strides)
    return Value(shape, *described, is_static, is_doubled)


def _traced(sizes: Any) -> tuple[Any, ...]:
    hints = map(compat.typical_size, sizes)
    return tuple(None if hint is None else int(hint) for hint in hints)


def _order(shape: tuple[int, ...], strides: tuple[int, ...]) -> Order | None:
    """The dimensions by stride. Those of size 1 count, since PyTorch guesses layouts from them."""
    order = tuple(sorted(range(len(shape)), key=lambda dim: (-strides[dim], shape[dim] == 1)))
    dense = strides_in(order, shape)
    is_dense = all(size == 1 or a == b for size, a, b in zip(shape, strides, dense, strict=True))
    return order if is_dense and 0 not in shape else None
