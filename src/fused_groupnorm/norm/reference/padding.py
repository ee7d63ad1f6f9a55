"""Padding and its backward pass, in PyTorch's ops."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..spec.dtypes import real_dtype
from ..spec.form import Form

_is_traced: Callable[[], bool] = torch.jit.is_tracing  # type: ignore[attr-defined]


def padded(tensor: Tensor, pad: list[int], mode: str) -> Tensor:
    """``F.pad``, for any dimensions that ``check_padding`` admits. TorchScript compiles this."""
    if mode == "constant" or mode == "unset":
        return torch.ops.aten.constant_pad_nd(tensor, pad)  # type: ignore[no-any-return]
    if mode != "reflect" or not _may_train(tensor):
        return _with_edges(tensor, pad, mode)
    # PyTorch's deterministic backward on CUDA is wrong for crops, and where corners overlap.
    for dim in range(len(pad) // 2):
        margins = [max(amount, 0) if i // 2 == dim else 0 for i, amount in enumerate(pad)]
        tensor = _with_edges(tensor, margins, mode)
    crops = [min(amount, 0) for amount in pad]
    return torch.ops.aten.constant_pad_nd(tensor, crops)  # type: ignore[no-any-return]


def _may_train(tensor: Tensor) -> bool:
    if torch.jit.is_scripting():  # type: ignore[attr-defined]
        return True
    return tensor.requires_grad or _is_traced()


def _with_edges(tensor: Tensor, pad: list[int], mode: str) -> Tensor:
    # PyTorch wants exactly one or two dimensions before the padded ones.
    kept = tensor.dim() - len(pad) // 2
    result: Tensor = torch.ops.aten.pad(tensor.flatten(0, kept - 1).unsqueeze(0), pad, mode)
    result = result.to(tensor.dtype)  # the CPU's autocast widens it
    return result.reshape(list(tensor.shape[:kept]) + list(result.shape[2:]))


def unpadded_gradient(gradient: Tensor, form: Form) -> Tensor:
    """The backward of ``padded``, for amounts >= 0. PyTorch's own adds with atomics, and rounds."""
    adds_up = form.pad_mode in ("replicate", "reflect")
    if adds_up:
        gradient = gradient.to(real_dtype(gradient), copy=True)
    for dim, (before, after) in enumerate(form.margins(gradient.dim())):
        size = gradient.shape[dim] - before - after
        inner = gradient.narrow(dim, before, size)
        for start, amount, is_ahead in ((0, before, True), (before + size, after, False)):
            if not (adds_up and amount):
                continue
            margin = gradient.narrow(dim, start, amount)
            if form.pad_mode == "replicate":
                inner.narrow(dim, 0 if is_ahead else size - 1, 1).add_(margin.sum(dim, True))
            else:
                first = 1 if is_ahead else size - 1 - amount
                inner.narrow(dim, first, amount).add_(margin.flip(dim))
        gradient = inner
    return gradient
