"""Moves convolution weights to channels-last and back. cuDNN's output follows the weight."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from .. import compat
from ..norm.spec.layout import CHANNELS_LAST
from . import optimizer_state

_MARK = "_was_contiguous_before_fuse"
_CONVOLUTIONS = nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d


class Moved:
    """Marks a convolution, and its weight, also in each copy. Pickles name this class."""

    def __init__(self, parameters: Mapping[str, nn.Parameter | None]) -> None:
        self._parameters_of_module = parameters
        if (weight := parameters.get("weight")) is not None:
            optimizer_state.mark(weight, True)

    def __reduce__(self) -> tuple[Any, ...]:
        return Moved, (self._parameters_of_module,)


def to_channels_last(module: nn.Module) -> str | None:
    """Makes a convolution's weight channels-last. Returns the reason if it cannot, or else None."""
    if not isinstance(module, _CONVOLUTIONS):
        return None
    weight = movable_weight(module)
    if weight is None or weight.dim() not in CHANNELS_LAST:
        return "their weights are parametrized, sharded or quantised"
    if _is_shared(weight):
        return "their weights are in shared memory, which other processes may be using"
    strides = weight.stride()
    if weight.is_contiguous():
        _restride(weight, CHANNELS_LAST[weight.dim()])
    if weight.stride() != strides:
        vars(module)[_MARK] = Moved(compat.own_parameters(module))
    return None


def movable_weight(module: nn.Module) -> nn.Parameter | None:
    weight = compat.own_parameters(module).get("weight")
    return weight if isinstance(module, _CONVOLUTIONS) and type(weight) is nn.Parameter else None


def has_convolutions(model: nn.Module) -> bool:
    return any(isinstance(module, _CONVOLUTIONS) for module in model.modules())


def restore(module: nn.Module) -> None:
    weight = compat.own_parameters(module).get("weight")
    if vars(module).pop(_MARK, False) and weight is not None and not _is_shared(weight):
        _restride(weight, torch.contiguous_format)
        optimizer_state.mark(weight, False)


def _is_shared(weight: nn.Parameter) -> bool:
    return weight.is_cpu and weight.is_shared()  # every GPU tensor says that it is


def _restride(weight: nn.Parameter, format: torch.memory_format) -> None:
    # Not contiguous(), which leaves the strides of a 1x1 kernel, although cuDNN goes by them.
    _mover.get()(weight, torch.empty(weight.shape, device="meta", memory_format=format).stride())


def _move_to_new_memory(weight: nn.Parameter, strides: tuple[int, ...]) -> None:
    # A tensor made under inference_mode could never be trained.
    with torch.inference_mode(weight.is_inference()), torch.no_grad():
        weight.data = copy_with(weight.data, strides)
        if weight.grad is not None:
            weight.grad = copy_with(weight.grad, strides)


def copy_with(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    is_pinned = tensor.is_cpu and tensor.is_pinned()
    return tensor.new_empty_strided(tensor.shape, strides, pin_memory=is_pinned).copy_(tensor)


Mover = Callable[[nn.Parameter, tuple[int, ...]], None]
_mover: ContextVar[Mover] = ContextVar("mover", default=_move_to_new_memory)


@contextlib.contextmanager
def moved_by(mover: Mover) -> Iterator[None]:
    """Has ``mover`` change weights' strides inside the block, for a caller that will undo that."""
    token = _mover.set(mover)
    try:
        yield
    finally:
        _mover.reset(token)
