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
from ...strided import launch
from .autograd_ops import reordered
from .borders import fill_border, interior_of
from .orders import Order, channels_last, strides_in


def cloned(input: Tensor, order: Order) -> Tensor:
    return _dense(input.permute(order)).movedim(tuple(range(len(order))), order)


def contiguous(input: Tensor) -> Tensor:
    return input if input.is_contiguous() else _dense(input)


def joined(tensors: Sequence[Tensor], dim: int) -> Tensor:
    order = channels_last(tensors[0].dim())
    moved, place = [tensor.permute(order) for tensor in tensors], order.index(dim)
    # PyTorch's is as fast as ours where all parts are dense.
    is_slow = any(t.numel() >= launch.FEWEST_ELEMENTS and not t.is_contiguous() for t in moved)
    if is_slow and _may_write(*moved) and len({tensor.dtype for tensor in moved}) == 1:
        sizes = [tensor.shape[place] for tensor in moved]
        shape = *moved[0].shape[:place], sum(sizes), *moved[0].shape[place + 1 :]
        result = moved[0].new_empty(shape)
        for target, tensor in zip(result.split_with_sizes(sizes, place), moved, strict=True):
            launch.copy(target, tensor)
    else:
        result = torch.cat(moved, place)
    return reordered(result.movedim(-1, 1), order)


def assign(target: Tensor, index: Any, source: Tensor) -> None:
    """``target[index] = source``, for slices."""
    view = target[index]
    if view.shape == source.shape and launch.has_written(view, (source,)):
        torch.autograd.graph.increment_version(target)
    else:
        view.copy_(source)


def stacked(tensors: Sequence[Tensor], dim: int) -> Tensor:
    """``torch.stack`` along a spatial dimension. Channels stay innermost if they are."""
    if tensors[0].stride(1) != 1:
        return torch.stack(tuple(tensors), dim)
    return torch.stack([tensor.movedim(1, -1) for tensor in tensors], dim - 1).movedim(-1, 1)


def repeated(input: Tensor, repeats: int, dim: int) -> Tensor:
    """``repeat_interleave``."""
    moved, place = input.movedim(1, -1), channels_last(input.dim()).index(dim)
    if dim == 1:  # whose vectors would be as short as the repeats
        return moved.repeat_interleave(repeats, -1).movedim(-1, 1)
    shape = *moved.shape[: place + 1], repeats, *moved.shape[place + 1 :]
    return _dense(moved.unsqueeze(place + 1).expand(shape)).flatten(place, place + 1).movedim(-1, 1)


def pixel_shuffled(input: Tensor, factor: int) -> Tensor:
    blocks = input.unflatten(1, (-1, factor, factor)).permute(0, 4, 2, 5, 3, 1)
    return _dense(blocks).flatten(3, 4).flatten(1, 2).movedim(-1, 1)


def pixel_unshuffled(input: Tensor, factor: int) -> Tensor:
    blocks = input.unflatten(3, (-1, factor)).unflatten(2, (-1, factor)).permute(0, 2, 4, 1, 3, 5)
    return _dense(blocks).flatten(3).movedim(-1, 1)


def shuffled(input: Tensor, bias: Tensor | None) -> Tensor:
    """A copy of a permuted tensor of any rank, plus a bias of its shape."""
    moved = input.movedim(1, -1)
    if bias is None:
        dense = _dense(moved)
    elif not _may_write(input, bias):
        dense = _dense(moved + bias.movedim(1, -1))
    elif not launch.has_written(
        dense := moved.new_empty(moved.shape), (moved, bias.movedim(1, -1))
    ):
        torch.add(moved, bias.movedim(1, -1), out=dense)
    return dense.movedim(-1, 1)


def padded(
    input: Tensor, pad: Sequence[int], mode: str, value: float | None, order: Order | None = None
) -> Tensor:
    """``F.pad``, into channels-last or the given order."""
    is_spatial, order = len(pad) <= 2 * (input.dim() - 2), order or channels_last(input.dim())
    is_large = input.numel() >= launch.FEWEST_ELEMENTS and not (value or input.requires_grad)
    if is_spatial and (is_large or mode != "constant") and is_plain_eager() and min(pad) >= 0:
        result = _Pad.apply(input, Form(tuple(pad), mode), order)
    elif is_spatial and mode == "constant":
        result = F.pad(input.movedim(1, -1), (0, 0, *pad), value=value).movedim(-1, 1)
    else:
        result = F.pad(input.contiguous(), tuple(pad), mode, value)
    return reordered(result, order)


def upsampled(input: Tensor, **options: Any) -> Tensor:
    """``F.interpolate``, with a channels-last result."""
    factors = nearest_factors(input.shape, options) if is_plain_eager() else None
    if factors is None:
        if input.dim() == 5:  # whose kernels are contiguous ones
            input = reordered(input, tuple(range(5)), channels_last(5))
        result = F.interpolate(input, **options)
        return reordered(
            result, channels_last(input.dim()), tuple(range(5)) if input.dim() == 5 else None
        )
    source = input.movedim(1, -1)
    samples, *sizes, width = source.shape
    pairs = list(zip(sizes, factors, strict=True))
    source = source.reshape(samples, *(n for size in sizes for n in (size, 1)), width)
    dense = _dense(source.expand(samples, *(n for pair in pairs for n in pair), width))
    return dense.view(samples, *(size * factor for size, factor in pairs), width).movedim(-1, 1)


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


def _may_write(*sources: Tensor) -> bool:
    return is_plain_eager() and not needs_autograd(sources)


def _dense(view: Tensor) -> Tensor:
    """A contiguous copy."""
    if view.numel() >= launch.FEWEST_ELEMENTS and _may_write(view):
        return launch.copy(view.new_empty(view.shape), view)
    return view.clone(memory_format=torch.contiguous_format)


class _Pad(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, form: Form, order: Order) -> Tensor:
        ctx.form, shape = form, form.padded(input.shape)
        result = input.new_empty_strided(shape, strides_in(order, shape))
        launch.copy(interior_of(result, form), input)
        return fill_border(result, form)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return reference.unpadded_gradient(gradient, ctx.form).to(gradient.dtype), None, None


def contiguous_above(tensor: Tensor, elements: int) -> Tensor:
    return tensor.contiguous() if tensor.numel() > elements else tensor
