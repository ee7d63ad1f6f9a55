"""What a rewritten graph calls for the sake of backward, so that gradients leave as stock's do."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import compat
from ...execution.context import is_plain_eager, is_plain_gradient, is_transforming, needs_graph


def with_own_gradient(tensor: Tensor) -> Tensor:
    """The same values. Their gradient shares memory with no other."""
    return tensor * 1 if is_transforming() else _copy_gradient(tensor)


class _CopyGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Tensor | None:
        return None if gradient is None else gradient.clone()


def joined_parameters(parameters: Sequence[Tensor]) -> Tensor:
    """``torch.cat``, whose own backward would give them all slices of one gradient."""
    if is_transforming() or not needs_graph(tuple(parameters)):  # type: ignore[arg-type]
        return torch.cat(tuple(parameters))
    return _join(*parameters)


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *parameters: Tensor) -> Tensor:
        ctx.sizes = [parameter.shape[0] for parameter in parameters]
        return torch.cat(parameters)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        slices = gradient.split_with_sizes(ctx.sizes)
        if is_plain_eager() and is_plain_gradient(gradient):
            return tuple(compat.copies_of(slices))
        return tuple(part.clone() for part in slices)


_copy_gradient = compat.direct_apply(_CopyGradient)
_join = compat.direct_apply(_Join)
