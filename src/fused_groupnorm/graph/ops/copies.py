"""Copies that give a channels-last result at full speed, whatever the layout of their input.

PyTorch's own fall back to contiguous, above all for volumes, and the next convolution would follow.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...context import is_plain_eager, needs_autograd
from ...norm import reference
from ...norm.spec.form import Form
from ...norm.spec.layout import CHANNELS_LAST
from .autograd_ops import reordered
from .orders import Order, channels_last

_WORD = torch.int64


def cloned(input: Tensor, order: Order) -> Tensor:
    dense = input.permute(order).clone(memory_format=torch.contiguous_format)
    return dense.movedim(tuple(range(len(order))), order)


def joined(tensors: Sequence[Tensor], dim: int) -> Tensor:
    order = channels_last(tensors[0].dim())
    moved = torch.cat([tensor.permute(order) for tensor in tensors], order.index(dim))
    return reordered(moved.movedim(-1, 1), order)


def stacked(tensors: Sequence[Tensor], dim: int) -> Tensor:
    """``torch.stack`` along a spatial dimension. Channels stay innermost if they are."""
    if tensors[0].stride(1) != 1:
        return torch.stack(tuple(tensors), dim)
    return torch.stack([tensor.movedim(1, -1) for tensor in tensors], dim - 1).movedim(-1, 1)


def repeated_channels(input: Tensor, repeats: int) -> Tensor:
    return input.movedim(1, -1).repeat_interleave(repeats, -1).movedim(-1, 1)


def shuffled(input: Tensor, bias: Tensor | None) -> Tensor:
    """A copy of a permuted tensor of any rank, plus a bias of its shape."""
    moved = input.movedim(1, -1)
    if needs_autograd((input, bias)) or not is_plain_eager():
        moved = moved if bias is None else moved + bias.movedim(1, -1)
        dense = moved.clone(memory_format=torch.contiguous_format)
    elif bias is None:
        dense = in_words(moved).clone(memory_format=torch.contiguous_format).view(input.dtype)
    else:
        dense = torch.add(moved, bias.movedim(1, -1), out=moved.new_empty(moved.shape))
    return dense.movedim(-1, 1)


def padded(input: Tensor, pad: Sequence[int], mode: str, value: float | None) -> Tensor:
    is_spatial = len(pad) <= 2 * (input.dim() - 2)
    if is_spatial and mode == "constant":
        result = F.pad(input.movedim(1, -1), (0, 0, *pad), value=value).movedim(-1, 1)
    elif is_spatial and is_plain_eager() and min(pad) >= 0:
        result = _PadEdges.apply(input, Form(tuple(pad), mode))
    else:
        result = F.pad(input.contiguous(), tuple(pad), mode, value)
    return reordered(result, channels_last(input.dim()))


def upsampled(input: Tensor, **options: Any) -> Tensor:
    """``F.interpolate``, with a channels-last result."""
    factors = nearest_factors(input.shape, options) if is_plain_eager() else None
    if factors is None:
        is_volume = input.dim() == 5  # whose kernels are contiguous ones
        result = F.interpolate(input.contiguous() if is_volume else input, **options)
        return reordered(result, channels_last(input.dim()))
    moved = input.movedim(1, -1)
    source = moved if needs_autograd((input,)) else in_words(moved)
    samples, *sizes, width = source.shape
    pairs = list(zip(sizes, factors, strict=True))
    source = source.reshape(samples, *(n for size in sizes for n in (size, 1)), width)
    repeated = source.expand(samples, *(n for pair in pairs for n in pair), width)
    dense = repeated.clone(memory_format=torch.contiguous_format)
    result = dense.view(samples, *(size * factor for size, factor in pairs), width)
    return (result if result.dtype == input.dtype else result.view(input.dtype)).movedim(-1, 1)


def nearest_factors(shape: Sequence[int], options: dict[str, Any]) -> list[int] | None:
    """How often ``F.interpolate`` repeats each element. Only powers of two survive its rounding."""
    if options["mode"] not in ("nearest", "nearest-exact"):
        return None
    sizes, size = shape[2:], options["size"]
    given = options["scale_factor"] if size is None else size
    factors = list(given) if isinstance(given, Sequence) else [given] * len(sizes)
    if not all(type(factor) in (int, float) for factor in factors):
        return None
    if size is not None:
        factors = [new / old for new, old in zip(factors, sizes, strict=True)]
    is_exact = all(factor == int(factor) and int(factor).bit_count() == 1 for factor in factors)
    return [int(factor) for factor in factors] if is_exact else None


class _PadEdges(torch.autograd.Function):
    """Replicate or reflect padding."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, form: Form) -> Tensor:
        ctx.form = form
        options: dict[str, Any] = {"dtype": input.dtype, "device": input.device}
        result = torch.empty(
            form.padded(input.shape), **options, memory_format=CHANNELS_LAST[input.dim()]
        )
        source = in_words(input.movedim(1, -1))
        inner = whole = result.movedim(1, -1).view(source.dtype)
        margins = list(enumerate(form.margins(input.dim())[2:], 1))
        for dim, (before, _) in margins:
            inner = inner.narrow(dim, before, source.shape[dim])
        inner.copy_(source)
        # Each dimension copies whole slabs, which fills the corners of those before it.
        for dim, (before, after) in margins:
            end = before + source.shape[dim]
            sides = (0, before, before, before + 1), (end, after, end - 1, end - 1 - after)
            for start, amount, edge, mirror in sides:
                if amount and form.pad_mode == "replicate":
                    whole.narrow(dim, start, amount).copy_(whole.narrow(dim, edge, 1))
                elif amount:
                    mirrored = whole.narrow(dim, mirror, amount).flip(dim)
                    whole.narrow(dim, start, amount).copy_(mirrored)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return reference.unpadded_gradient(gradient, ctx.form).to(gradient.dtype), None


def copy_in_words(target: Tensor, source: Tensor) -> Tensor:
    """``target.copy_(source)``, which is quicker where their channels are innermost."""
    if target.dim() > 1 and target.dtype == source.dtype:
        to, of = (in_words(tensor.movedim(1, -1)) for tensor in (target, source))
        if to.dtype == of.dtype:
            to.copy_(of)
            return target
    return target.copy_(source)


def in_words(tensor: Tensor) -> Tensor:
    """A view in 8-byte words if possible. PyTorch's strided copy moves one element per load."""
    per_word = _WORD.itemsize // tensor.itemsize
    counts = tensor.shape[-1], tensor.storage_offset(), *tensor.stride()[:-1]
    fits = tensor.stride(-1) == 1 and not any(count % per_word for count in counts)
    return tensor.view(_WORD) if fits and not tensor.is_neg() else tensor


def contiguous_above(tensor: Tensor, elements: int) -> Tensor:
    return tensor.contiguous() if tensor.numel() > elements else tensor
