"""What a rewritten graph calls where PyTorch's own op would have the wrong backward."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ... import compat
from ...context import is_transforming, needs_autograd
from ...strided.launch import copy
from .orders import Order, strides_in


def seen(tensor: Tensor) -> Tensor:
    """Stands in the graph, during rewriting, for a tensor that code outside the graph gets too."""
    return tensor


def reordered(tensor: Tensor, order: Order, gradient_order: Order | None = None) -> Tensor:
    """The tensor with exactly the dense strides of this order, copied only if it has to be."""
    if tensor.stride() == strides_in(order, tensor.shape):
        return tensor
    return _reordered(tensor, order, gradient_order)


def handed_out(tensor: Tensor, order: Order, gradient_order: Order | None = None) -> Tensor:
    """Like ``reordered``, but never a view, on which ``detach_`` would raise."""
    if compat.is_view(tensor):
        return _reordered(tensor, order, gradient_order)
    return reordered(tensor, order, gradient_order)


def with_gradient_in(tensor: Tensor, order: Order) -> Tensor:
    """The same values. Their gradient gets the dense strides of this order."""
    return tensor if is_transforming() else _reorder(tensor, None, order)


def _reordered(tensor: Tensor, order: Order, gradient_order: Order | None) -> Tensor:
    if is_transforming():
        permuted = tensor.permute(order)
        dense = permuted.contiguous().flatten().view(permuted.shape)
        return dense.movedim(tuple(range(len(order))), order)
    if needs_autograd((tensor,)):
        return _reorder(tensor, order, gradient_order)
    return _in_order(tensor, order)


def _in_order(tensor: Tensor, order: Order) -> Tensor:
    """``reordered`` without autograd. If only dimensions of size 1 differ, nothing is copied."""
    strides = strides_in(order, tensor.shape)
    if tensor.permute(order).is_contiguous():
        return tensor.as_strided(tensor.shape, strides).detach()
    return copy(tensor.new_empty_strided(tensor.shape, strides), tensor)


class _Reorder(torch.autograd.Function):
    """A copy into one layout whose gradient goes back in another. ``None`` leaves a layout."""

    @staticmethod
    def forward(
        ctx: Any, tensor: Tensor, order: Order | None, gradient_order: Order | None
    ) -> Tensor:
        ctx.order = gradient_order
        ctx.set_materialize_grads(False)
        return tensor.detach() if order is None else _in_order(tensor, order)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None, None]:
        if gradient is not None and ctx.order is not None:
            strides = strides_in(ctx.order, gradient.shape)
            if gradient.stride() != strides:  # never a view, which two leaves might both keep
                gradient = copy(gradient.new_empty_strided(gradient.shape, strides), gradient)
        return gradient, None, None


def forked(tensor: Tensor, dtype: torch.dtype, count: int) -> tuple[Tensor, ...]:
    """The tensor, and what each of ``count`` readers would get from autocast."""
    if is_transforming():
        return tensor, *(tensor.to(dtype) for _ in range(count))
    return _fork(tensor, dtype, count)


class _Fork(torch.autograd.Function):
    """Widens and adds up the readers' gradients together, where autograd takes two passes."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, dtype: torch.dtype, count: int) -> tuple[Tensor, ...]:
        ctx.dtype = tensor.dtype
        ctx.set_materialize_grads(False)
        narrow = tensor.to(dtype)
        return tensor.view_as(tensor), *(narrow.view_as(narrow) for _ in range(count))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, None, None]:
        total = None
        for gradient in gradients:
            if gradient is not None:
                total = gradient.to(ctx.dtype) if total is None else total + gradient
        return total, None, None


_reorder: Callable[..., Tensor] = compat.direct_apply(_Reorder)
_fork: Callable[..., tuple[Tensor, ...]] = compat.direct_apply(_Fork)
