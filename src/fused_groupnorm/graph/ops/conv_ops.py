"""Other forms of a convolution, and of its weight and bias."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...norm.spec.dtypes import real_dtype


def pointwise_convolution(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A 1x1 convolution as a matrix product, which adds its bias without another pass."""
    return F.linear(input.movedim(1, -1), weight.flatten(1), bias).movedim(-1, 1)


def frame_convolution(input: Tensor, weight: Tensor, bias: Tensor | None, **options: Any) -> Tensor:
    """``conv3d`` where the input, the weight and the result all have a depth of one."""
    planar: Any = {k: v[-2:] if isinstance(v, tuple | list) else v for k, v in options.items()}
    return F.conv2d(input.squeeze(2), weight.squeeze(2), bias, **planar).unsqueeze(2)


def convolved_term(term: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """What a per-channel term of a pointwise convolution's input adds to its result."""
    shape = torch.broadcast_shapes(term.shape, (1, *weight.shape[1:]))
    return pointwise_convolution(term.to(weight.dtype).expand(shape), weight, bias)


def upsampling_weight(weight: Tensor) -> Tensor:
    """The 4x4 transposed kernel that equals nearest 2x upsampling and then this 3x3 one."""
    taps = F.pad(weight.flip(*range(2, weight.dim())), (1, 1, 1, 1)).to(real_dtype(weight))
    rows = taps[..., :-1, :] + taps[..., 1:, :]
    return (rows[..., :-1] + rows[..., 1:]).to(weight.dtype).transpose(0, 1)


def expanded_bias(bias: Tensor, like: Tensor) -> Tensor:
    return bias.to(like.dtype).view(-1, *[1] * (like.dim() - 2)).expand_as(like)
