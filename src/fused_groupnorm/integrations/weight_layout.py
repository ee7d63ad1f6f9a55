"""Moves convolution weights to channels-last and back. cuDNN's output follows the weight."""

import torch
from torch import nn

from .. import compat

_MARK = "_was_contiguous_before_fuse"
_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}
_CONVOLUTIONS = nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d


def to_channels_last(module: nn.Module) -> str | None:
    """Returns why a convolution was left as it is."""
    if not isinstance(module, _CONVOLUTIONS):
        return None
    weight = compat.own_parameters(module).get("weight")
    if type(weight) is not nn.Parameter or weight.dim() not in _FORMATS:
        return "their weights are parametrized, sharded or quantised"
    if _is_shared(weight):
        return "their weights are in shared memory, which other processes may be using"
    strides = weight.stride()
    if weight.is_contiguous():
        _restride(weight, _FORMATS[weight.dim()])
    if weight.stride() != strides:
        vars(module)[_MARK] = True
    return None


def has_convolutions(model: nn.Module) -> bool:
    return any(isinstance(module, _CONVOLUTIONS) for module in model.modules())


def restore(module: nn.Module) -> None:
    weight = compat.own_parameters(module).get("weight")
    if vars(module).pop(_MARK, False) and weight is not None and not _is_shared(weight):
        _restride(weight, torch.contiguous_format)


def _is_shared(weight: nn.Parameter) -> bool:
    return weight.is_cpu and weight.is_shared()  # every GPU tensor says that it is


def _restride(weight: nn.Parameter, format: torch.memory_format) -> None:
    # A tensor made under inference_mode could never be trained.
    with torch.inference_mode(weight.is_inference()), torch.no_grad():
        weight.data = _copy(weight.data, format)
        if weight.grad is not None:
            weight.grad = _copy(weight.grad, format)


def _copy(tensor: torch.Tensor, format: torch.memory_format) -> torch.Tensor:
    # Not contiguous(), which leaves the strides of a 1x1 kernel, although cuDNN goes by them.
    is_pinned = tensor.is_cpu and tensor.is_pinned()
    return torch.empty_like(tensor, memory_format=format, pin_memory=is_pinned).copy_(tensor)
