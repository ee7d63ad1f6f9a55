"""What a graph does to its parameters for the sake of backward, several at a time.

One autograd node for each would add a tenth to the step of a UNet, which waits for the host.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import compat
from ...context import is_plain_eager, is_plain_gradient, is_transforming, needs_autograd
from ...norm.spec.layout import CHANNELS_LAST


def snapshots(*tensors: Tensor) -> Sequence[Tensor]:
    """Copies for a norm to save, in place of tensors that may change before backward."""
    if not is_plain_eager():
        return [tensor.clone() for tensor in tensors]
    return _snapshots(*tensors) if needs_autograd(tensors) else compat.copies_of(tensors)


class _Snapshots(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tuple(compat.copies_of(tensors))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return gradients


def with_own_gradients(*tensors: Tensor) -> Sequence[Tensor]:
    """The same values. Each one's gradient shares memory with no other."""
    return [tensor * 1 for tensor in tensors] if is_transforming() else _own_gradients(*tensors)


class _OwnGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tuple(map(Tensor.detach, tensors))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return _copies(gradients)


def channels_last_weights(*weights: Tensor, dtype: torch.dtype) -> Sequence[Tensor]:
    """Autocast's copies of contiguous weights, in channels-last. Gradients stay contiguous."""
    return weights if is_transforming() else _weights(dtype, *weights)


class _Weights(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.dtype = weights[0].dtype
        return tuple(w.to(dtype, memory_format=CHANNELS_LAST[w.dim()]) for w in weights)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        options: dict[str, Any] = {"dtype": ctx.dtype, "memory_format": torch.contiguous_format}
        return None, *(g if g is None else g.to(**options) for g in gradients)


def projections(
    input: Tensor,
    rank: int,
    weights: list[Tensor],
    biases: list[Tensor],
    other_biases: list[Tensor] | None = None,
) -> tuple[Tensor, ...]:
    """Each ``F.linear(input, weight, bias) + other_bias``, as a term for a tensor of this rank."""
    product = F.linear(input, _joined(weights), _joined(biases))
    if other_biases:
        product = product + _joined(other_biases)
    terms = product.view(*product.shape, *[1] * (rank - 2))
    return terms.split_with_sizes([weight.shape[0] for weight in weights], 1)


def _joined(parameters: Sequence[Tensor]) -> Tensor:
    """``torch.cat``, whose own backward would give them all slices of one gradient."""
    if is_transforming() or not needs_autograd(parameters):
        return torch.cat(tuple(parameters))
    return _join(*parameters)


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *parameters: Tensor) -> Tensor:
        ctx.sizes = [parameter.shape[0] for parameter in parameters]
        return torch.cat(parameters)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _copies(gradient.split_with_sizes(ctx.sizes))


def _copies(gradients: Sequence[Any]) -> tuple[Tensor | None, ...]:
    if is_plain_eager() and all(map(is_plain_gradient, gradients)):
        return tuple(compat.copies_of(gradients))
    return tuple(None if gradient is None else gradient.clone() for gradient in gradients)


_Many = Callable[..., Sequence[Tensor]]
_snapshots: _Many = compat.direct_apply(_Snapshots)
_own_gradients: _Many = compat.direct_apply(_OwnGradients)
_weights: _Many = compat.direct_apply(_Weights)
_join: Callable[..., Tensor] = compat.direct_apply(_Join)


def snapshot(tensor: Tensor) -> Tensor:
    return tensor.clone()


def with_own_gradient(tensor: Tensor) -> Tensor:
    return with_own_gradients(tensor)[0]


def channels_last_weight(weight: Tensor, *, dtype: torch.dtype) -> Tensor:
    return channels_last_weights(weight, dtype=dtype)[0]


# The rewrites call the ops for one tensor, and the last of them merges those calls.
FOR_SEVERAL: dict[Any, _Many] = {
    snapshot: snapshots,
    with_own_gradient: with_own_gradients,
    channels_last_weight: channels_last_weights,
}
