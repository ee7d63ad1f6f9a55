"""The pieces that adapters are made of. Each calls the modules one by one when it has to.

A hook may be added or removed between any two checks in guards.py. So each step makes its own,
and ``norm_act`` adds a bias that an earlier step left out, whether or not it uses a kernel.
"""

from typing import Any

import torch
from torch import Tensor, nn

from .. import compat
from .guards import activation_name, gets_kernels, is_ordinary, is_plain
from .layouts import has_channels_last_weight, keeps_channels_last
from .norm import GroupNorm, has_ordinary_parameters, normalize

_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d


def is_plain_norm(module: nn.Module | None) -> bool:
    return type(module) is GroupNorm and is_plain(module) and has_ordinary_parameters(module)


def is_plain_convolution(module: Any) -> bool:
    return type(module) in _CONVOLUTIONS and is_plain(module) and has_ordinary_parameters(module)


def has_movable_bias(conv: Any) -> bool:
    """Whether the convolution has a bias that may be added somewhere else."""
    return is_plain_convolution(conv) and conv.bias is not None


def does_nothing(module: nn.Module) -> bool:
    """Whether the module is an identity or an inactive dropout, without hooks or patches."""
    if type(module) is nn.Dropout:
        return (module.p == 0 or not module.training) and is_plain(module)
    return type(module) is nn.Identity and is_plain(module)


def fusable_activation(module: nn.Module | None) -> str | None:
    name = activation_name(module)
    return name if module is not None and name is not None and is_plain(module) else None


def autocast_dtype(input: Tensor) -> torch.dtype | None:
    """What autocast would cast this tensor to for a convolution, if anything."""
    device = "cuda" if input.is_cuda else input.device.type
    if not torch.is_autocast_enabled(device) or input.dtype == torch.float64:
        return None
    return torch.get_autocast_dtype(device)


def convolve_apart(norm: nn.Module, conv: Any, input: Tensor) -> tuple[Tensor, Tensor | None]:
    """Returns ``conv(input)`` without its bias, and that bias, if the norm can add it for free.

    Otherwise it returns the full result and None. cuDNN spends a pass over its output on a bias.
    """
    if not (is_plain_norm(norm) and gets_kernels(conv, input) and has_movable_bias(conv)):
        return conv(input), None
    return compat.convolve(conv, input, None), conv.bias


def convolve_for(norm: nn.Module, conv: Any, input: Tensor) -> tuple[Tensor, Tensor | None]:
    """Like ``convolve_apart``, with the bias shaped to be the norm's ``add``."""
    output, bias = convolve_apart(norm, conv, input)
    return output, None if bias is None else bias.view((-1,) + (1,) * len(conv.kernel_size))


def norm_act(
    norm: Any,
    activation: Any,
    input: Tensor,
    *,
    add: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    consumer: nn.Module | None = None,
    any_layout: bool = False,
) -> Any:
    """``activation(norm(input + add) * (1 + scale) + shift)``.

    ``consumer`` is the module that gets the result, if nothing else does. With ``any_layout``, the
    caller promises that the layout of a plain convolution's result there would show nowhere.
    """
    terms: dict[str, Any] = {"add": add, "scale": scale, "shift": shift}
    if not (
        is_plain_norm(norm)
        and gets_kernels(norm, input)
        and all(term is None or is_ordinary(term) for term in terms.values())
    ):
        if add is not None:  # under autocast, a convolution would have rounded its bias
            input = input + (add if autocast_dtype(input) is None else add.to(input.dtype))
        output = norm(input)
        if scale is not None:
            output = output * (1 + scale)
        if shift is not None:
            output = output + shift
        return output if activation is None else activation(output)

    name = fusable_activation(activation)
    if name is None and activation is not None:
        return activation(normalize(norm, input, **terms))
    dtype = autocast_dtype(input)
    may_change_layout = not (keeps_channels_last(norm) or input.is_contiguous())
    if (dtype is not None or may_change_layout) and is_plain_convolution(consumer):
        any_layout = any_layout or has_channels_last_weight(consumer)
    else:
        dtype, any_layout = None, False
    return normalize(norm, input, any_layout=any_layout, activation=name, out_dtype=dtype, **terms)
