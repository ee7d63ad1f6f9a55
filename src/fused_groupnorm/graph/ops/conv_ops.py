"""Other forms of a convolution, and of its weight and bias."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import compat
from ...context import is_plain_eager, needs_autograd
from ...norm.spec.dtypes import real_dtype
from .autograd_ops import reordered
from .copies import upsampled
from .orders import channels_last

# Output positions. The weight is folded in each call, since LoRA merges change it unseen.
FEWEST_TO_FOLD = 2**15
# Our copy of a weight takes host time. A convolution with this many products hides that, and a
# weight of this many elements repays it.
_LONG_PRODUCTS, _HUGE_WEIGHT = 2**36, 2**24
_NEAREST_2X = {"size": None, "scale_factor": 2.0, "mode": "nearest"}


def with_contiguous_weight_gradient(result: Tensor) -> Tensor:
    """Takes a convolution's result, and returns it. Its weight's gradient will be contiguous.

    It is a hook, because the convolution must save the weight itself. An op before it would leave
    an alias to be saved, which would miss a later ``weight.data = ...``.
    """
    if is_plain_eager() and result.grad_fn is not None:
        result.grad_fn.register_hook(_mend_gradients)
    return result


def _mend_gradients(gradients: tuple[Any, ...], _: object) -> tuple[Any, ...]:
    input, weight, *bias = gradients
    if input is not None and input.grad_fn is not None:  # backward itself will be differentiated
        input.grad_fn.register_hook(_mend_second_gradients)
    return input, _contiguous(weight), *bias


def _mend_second_gradients(gradients: tuple[Any, ...], _: object) -> tuple[Any, ...]:
    *others, weight = gradients
    return *others, _contiguous(weight)


def _contiguous(gradient: Tensor | None) -> Tensor | None:
    if gradient is None:
        return None
    if gradient.is_contiguous():  # as a 1x1 kernel is in either layout, but with other strides
        return gradient.view(-1).view(gradient.shape)
    return gradient.contiguous()


def pointwise_convolution(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A 1x1 convolution as a matrix product, which adds its bias without another pass."""
    if needs_autograd((input, weight, bias)) and is_plain_eager():
        return _pointwise(input, weight, bias)
    return _multiplied(input, weight, bias)


def _multiplied(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(input.movedim(1, -1), weight.flatten(1), bias).movedim(-1, 1)


class _Pointwise(torch.autograd.Function):
    """Saves the weight itself, as a convolution does, where ``linear`` would save a view of it."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(input, weight)
        return _multiplied(input, weight, bias).detach()  # a view could not be changed in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (input, weight), (needs_input, needs_weight, needs_bias) = (
            ctx.saved_tensors,
            ctx.needs_input_grad,
        )
        moved = gradient.movedim(1, -1)
        rows = moved.reshape(-1, weight.shape[0])
        by_input = by_weight = None
        if needs_input:
            by_input = rows.mm(weight.flatten(1)).view(*moved.shape[:-1], -1).movedim(-1, 1)
        if needs_weight:
            by_weight = rows.t().mm(input.movedim(1, -1).reshape(-1, weight.shape[1]))
            by_weight = by_weight.view(weight.shape)
        return by_input, by_weight, rows.sum(0) if needs_bias else None


_pointwise: Callable[..., Tensor] = compat.direct_apply(_Pointwise)


def frame_convolution(input: Tensor, weight: Tensor, bias: Tensor | None, **options: Any) -> Tensor:
    """``conv3d`` where the input, the weight and the result all have a depth of one."""
    planar: Any = {k: v[-2:] if isinstance(v, tuple | list) else v for k, v in options.items()}
    return F.conv2d(input.squeeze(2), weight.squeeze(2), bias, **planar).unsqueeze(2)


def laid_out_weight(weight: Tensor, input: Tensor) -> Tensor:
    """The weight in channels-last, where the convolution's own, slower copy of it would show."""
    elements = weight.numel()
    if elements < _HUGE_WEIGHT and elements * input.numel() < _LONG_PRODUCTS * input.shape[1]:
        return weight
    return reordered(weight, channels_last(weight.dim()))


def spread(input: Tensor, weight: Tensor) -> Tensor:
    """A depthwise transposed convolution whose stride is its size, so that no two taps meet."""
    pairs = list(zip(input.shape[2:], weight.shape[2:], strict=True))
    values = input.reshape(*input.shape[:2], *(n for size, _ in pairs for n in (size, 1)))
    taps = weight.reshape(-1, *(n for _, count in pairs for n in (1, count)))
    return (values * taps).reshape(*input.shape[:2], *(size * count for size, count in pairs))


def convolved_term(term: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """What a per-channel term of a pointwise convolution's input adds to its result."""
    shape = term.shape[0] if term.dim() == weight.dim() else 1, *weight.shape[1:]
    return pointwise_convolution(term.to(weight.dtype).expand(shape), weight, bias)


def upsampling_weight(weight: Tensor) -> Tensor:
    """The 4x4 transposed kernel that equals nearest 2x upsampling and then this 3x3 one."""
    taps = F.pad(weight.flip(*range(2, weight.dim())), (1, 1, 1, 1)).to(real_dtype(weight))
    rows = taps[..., :-1, :] + taps[..., 1:, :]
    return (rows[..., :-1] + rows[..., 1:]).to(weight.dtype).transpose(0, 1)


def upsampling_convolution(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Nearest 2x upsampling of channels-last images and a 3x3 convolution, folded if that pays."""
    if 4 * input.numel() >= FEWEST_TO_FOLD * input.shape[1]:
        return torch.conv_transpose2d(input, upsampling_weight(weight), bias, 2, 1)
    return F.conv2d(upsampled(input, **_NEAREST_2X), laid_out_weight(weight, input), bias, 1, 1)


def expanded_bias(bias: Tensor, like: Tensor) -> Tensor:
    return bias.to(like.dtype).view(-1, *[1] * (like.dim() - 2)).expand_as(like)
