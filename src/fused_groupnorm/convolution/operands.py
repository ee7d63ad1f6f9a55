"""The tensors of one call, and its results.

a = activation(group_norm(input))        if it has a ``GroupNorm``
s = convolution(pad(cat(front, a))) + bias + add + residual
y = activation(rms_norm(s))              if it has an ``RmsNorm``
"""

from typing import NamedTuple

from torch import Tensor

from ..norm.spec.activations import Activation


class GroupNorm(NamedTuple):
    """Applied as the input is loaded. The terms vary by sample and channel at most."""

    moments: Tensor  # that the convolution which wrote the input gathered
    groups: int
    eps: float
    activation: Activation
    weight: Tensor | None = None
    bias: Tensor | None = None
    scale: Tensor | None = None
    factor: Tensor | None = None  # in place of ``1 + scale``
    shift: Tensor | None = None
    add: Tensor | None = None  # comes before the norm


class RmsNorm(NamedTuple):
    """Applied as the result is stored, once. On loading, each tap in time would apply it again."""

    eps: float
    clamps: bool  # whether ``eps`` is a lower bound on the L2 norm
    activation: Activation
    weight: Tensor | None = None
    bias: Tensor | None = None
    gain: float = 1.0  # of the weight
    keeps_sum: bool = True
    kept_frames: int = 0  # how many of the last frames are also wanted as a tensor of their own


class Load(NamedTuple):
    input: Tensor  # images or volumes
    front: Tensor | None = None  # cached frames, which are already activated
    norm: GroupNorm | None = None


class Store(NamedTuple):
    add: Tensor | None = None  # varies by sample and channel at most
    residual: Tensor | None = None
    gathers_moments: bool = False
    norm: RmsNorm | None = None
    target: Tensor | None = None  # for the sum: channels-last and aligned. It may be the residual


class Results(NamedTuple):
    """The tensors are channels-last, and None unless they were asked for."""

    sum: Tensor | None
    moments: Tensor | None
    normalised: Tensor | None
    kept: Tensor | None
