"""Writes sums straight into the tensor that joins them along the channels."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import compat
from ...context import is_plain_eager, needs_autograd
from ...norm.spec.layout import CHANNELS_LAST
from ...strided import launch
from .autograd_ops import reordered
from .orders import channels_last


def joined_sums(counts: tuple[int, ...], *terms: Tensor) -> tuple[Tensor, Tensor | None]:
    """Each part is the sum of so many terms: one of its full size, and any that broadcast to it.

    Returns the channels-last result, and a stand-in for ``norm``'s ``summed_term``. The gradient
    of that is the result's, summed for each channel, which is what biases among the terms need.
    """
    if not is_plain_eager():
        parts = [functools.reduce(operator.add, part) for part in _parts(counts, terms)]
        return reordered(torch.cat(parts, 1), channels_last(parts[0].dim())), None
    return _join(counts, *terms) if needs_autograd(terms) else (_written(counts, terms), None)


def _parts(counts: tuple[int, ...], terms: Sequence[Any]) -> list[Sequence[Any]]:
    return [terms[sum(counts[:place]) :][:count] for place, count in enumerate(counts)]


def _written(counts: tuple[int, ...], terms: Sequence[Tensor]) -> Tensor:
    parts, first = _parts(counts, terms), terms[0]
    widths = [part[0].shape[1] for part in parts]
    shape = first.shape[0], sum(widths), *first.shape[2:]
    result = torch.empty(
        shape, dtype=first.dtype, device=first.device, memory_format=CHANNELS_LAST[len(shape)]
    )
    for target, (*others, last) in zip(result.split_with_sizes(widths, 1), parts, strict=True):
        if launch.has_written(target, (*others, last)):
            continue
        if others:
            torch.add(functools.reduce(operator.add, others), last, out=target)
        else:
            target.copy_(last)
    return result


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, counts: tuple[int, ...], *terms: Tensor) -> tuple[Tensor, Tensor]:
        result = _written(counts, terms)
        ctx.shapes = _parts(counts, [term.shape for term in terms])
        ctx.set_materialize_grads(False)
        return result, result.new_empty((result.shape[1], *[1] * (result.dim() - 2)))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, sums: Tensor | None) -> tuple[Any, ...]:
        if gradient is None:
            return (None,) * len(ctx.needs_input_grad)
        widths = [shapes[0][1] for shapes in ctx.shapes]
        order, start = channels_last(gradient.dim()), 0
        gradients: list[Tensor | None] = [None]
        for own, (full, *others) in zip(
            gradient.split_with_sizes(widths, 1), ctx.shapes, strict=True
        ):
            # Each convolution before a sum would make its own dense copy.
            own = reordered(own, order, order) if others else own
            for shape in full, *others:
                if not ctx.needs_input_grad[len(gradients)]:
                    gradients.append(None)
                elif shape == full:
                    gradients.append(own)
                elif sums is not None and shape == (full[1], *sums.shape[1:]):
                    gradients.append(sums.narrow(0, start, full[1]).clone())
                else:
                    gradients.append(own.sum_to_size(shape))
            start += full[1]
        return tuple(gradients)


_join: Callable[..., tuple[Tensor, Tensor]] = compat.direct_apply(_Join)
