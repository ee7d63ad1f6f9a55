"""Moves convolution weights to channels-last and back. cuDNN's output follows the weight."""

import torch
from torch import nn

_MARK = "_was_contiguous_before_fuse"
_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}
_CONVOLUTIONS = nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d


def to_channels_last(module: nn.Module) -> None:
    weight = module._parameters.get("weight")
    if not isinstance(module, _CONVOLUTIONS) or type(weight) is not nn.Parameter:
        return
    strides = weight.stride()
    if weight.dim() in _FORMATS and weight.is_contiguous():
        _restride(weight, _FORMATS[weight.dim()])
    if weight.stride() != strides:
        vars(module)[_MARK] = True


def restore(module: nn.Module) -> None:
    weight = module._parameters.get("weight")
    if vars(module).pop(_MARK, False) and weight is not None:
        _restride(weight, torch.contiguous_format)


def _restride(weight: nn.Parameter, format: torch.memory_format) -> None:
    # clone, unlike contiguous, also sets the strides of a 1x1 kernel, which cuDNN goes by.
    weight.data = weight.data.clone(memory_format=format)
    if weight.grad is not None:
        weight.grad = weight.grad.clone(memory_format=format)
