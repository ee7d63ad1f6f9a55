"""The functions that a rewritten graph calls, beside PyTorch's."""

from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch.fx import GraphModule

from ... import compat, functional
from ...execution.context import is_transforming
from ...spec.activations import DEFAULT_NEGATIVE_SLOPE
from .values import Order, strides_in


def norm(
    input: Tensor,
    num_groups: int | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    out_dtype: torch.dtype,
    activation: str | None = None,
    negative_slope: float = DEFAULT_NEGATIVE_SLOPE,
    add: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    factor: Tensor | None = None,
) -> Tensor:
    """``num_groups`` is None for a group per channel."""
    operands = input, weight, bias, add, scale, shift, factor, None
    groups = input.shape[1] if num_groups is None else num_groups
    options = groups, eps, (activation, negative_slope), out_dtype
    if input.dim() == 3 and input.stride(1) == 1:  # channels-last, which needs a fourth dimension
        terms = [None if term is None else term.unsqueeze(-1) for term in operands[3:]]
        widened: Any = input.unsqueeze(-1), weight, bias, *terms
        return functional.run(widened, *options).squeeze(-1)
    return functional.run(operands, *options)


def reordered(tensor: Tensor, order: Order, gradient_order: Order | None = None) -> Tensor:
    """The tensor with exactly the dense strides of this order, copied only if it has to be."""
    strides = strides_in(order, tensor.shape)
    if tensor.stride() == strides:
        return tensor
    permuted = tensor.permute(order)
    needs_graph = torch.is_grad_enabled() and tensor.requires_grad
    if permuted.is_contiguous() or is_transforming():
        dense = permuted.contiguous().flatten().view(permuted.shape)
        return dense.movedim(tuple(range(len(order))), order)
    if needs_graph and gradient_order is not None:
        copy: Tensor = _Reorder.apply(tensor, order, gradient_order)
        return copy
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


class _Reorder(torch.autograd.Function):
    """PyTorch's own copy would pass the gradient on in the layout of the other side."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, order: Order, gradient_order: Order) -> Tensor:
        ctx.orders = gradient_order, order
        return reordered(tensor, order)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return reordered(gradient, *ctx.orders), None, None


def contiguous_above(tensor: Tensor, elements: int) -> Tensor:
    return tensor.contiguous() if tensor.numel() > elements else tensor


def checkpoint(body: GraphModule, *arguments: Any, **options: Any) -> Any:
    if context_fn := compat.checkpoint_context(body):
        options["context_fn"] = context_fn
    return torch.utils.checkpoint.checkpoint(
        body.forward, *arguments, **options, use_reentrant=False
    )


def power(base: Any, exponent: Any) -> Any:
    return base**exponent
