"""Marks the norms of a model whose user chose channels-last, and prepares the process for it."""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from ..compat import STOCK_NORM_KEEPS_LAYOUT
from . import optimizer_state

_MARK = "_keeps_channels_last"


class ChannelsLastChoice:
    """Marks a norm, and installs process-wide fixes, even when unpickled. Pickles name it."""

    def __init__(self) -> None:
        optimizer_state.watch_steps()
        if not STOCK_NORM_KEEPS_LAYOUT:
            _repair_pooling("CUDA")

    def __reduce__(self) -> tuple[Any, ...]:
        return ChannelsLastChoice, ()


def choose_channels_last(norm: nn.Module) -> None:
    vars(norm)[_MARK] = ChannelsLastChoice()


def forget_choice(norm: nn.Module) -> None:
    vars(norm).pop(_MARK, None)


def keeps_channels_last(norm: nn.Module) -> bool:
    return _MARK in norm.__dict__


@functools.cache
def _repair_pooling(backend: str) -> torch.library.Library:
    """Replaces padded ``avg_pool2d``'s CUDA backward, which is silently wrong in channels-last.

    Any code may call it on activations that we have made channels-last, so it is replaced for the
    whole process, by the same op run contiguously. The cache keeps the registration alive.
    """

    def backward(grad_output: Tensor, input: Tensor, *options: Any) -> Tensor:
        _, _, padding, *_ = options
        template = input.new_empty(input.shape) if any(padding) else input  # values do not count
        gradient: Tensor = torch.ops.aten.avg_pool2d_backward.grad_input(
            grad_output, template, *options, grad_input=input.new_empty(0)
        )
        if template is input or input.is_contiguous():
            return gradient
        return torch.empty_like(input).copy_(gradient)

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is overridden
        library.impl("avg_pool2d_backward", backward, backend)
    return library
