"""A layout as an order of dimensions, which holds for any sizes."""

from typing import Any

Order = tuple[int, ...]  # a tensor's dimensions as they lie in memory, outermost first


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def strides_in(order: Order, shape: Any) -> tuple[int, ...]:
    strides, stride = [0] * len(order), 1
    for dim in reversed(order):
        strides[dim] = stride
        stride = stride * shape[dim]
    return tuple(strides)
