"""The activations. Each has one row in ``DEFINITIONS``, and a struct in the kernels."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

DEFAULT_NEGATIVE_SLOPE = 0.01


class Activation(NamedTuple):
    """The activation that a call asks for, by its key in ``DEFINITIONS``."""

    name: str | None = None
    negative_slope: float = DEFAULT_NEGATIVE_SLOPE


class Definition(NamedTuple):
    struct: str  # in common/activations.cuh. The user's own text never reaches the source.
    op: str  # the name of the ATen op, which unlike a function of ``F`` is not monkey-patched
    slope: Callable[..., Tensor | float]  # the derivative, in ops that can be differentiated again
    options: Mapping[str, str] = {}  # keyword arguments of the op
    has_negative_slope: bool = False  # if so, the op and the derivative take it after ``z``


def _silu_slope(z: Tensor) -> Tensor:
    gate = z.sigmoid()
    return gate + gate * z * (1 - gate)


def _leaky_relu_slope(z: Tensor, negative_slope: float) -> Tensor:
    # z.sign() stands for 1, so that second derivatives are zeros, as PyTorch's are, and not None.
    return torch.where(z > 0, z.sign(), z.new_full((), negative_slope))


def _gelu_slope(z: Tensor) -> Tensor:
    below: Tensor = torch.special.ndtr(z)
    return below + z * torch.exp(-0.5 * z * z) / math.sqrt(2 * math.pi)


def _gelu_tanh_slope(z: Tensor) -> Tensor:
    linear, cubic = math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi)
    gate = (z * (linear + cubic * z * z)).sigmoid()
    return gate + z * gate * (1 - gate) * (linear + 3 * cubic * z * z)


def _mish_slope(z: Tensor) -> Tensor:
    gate: Tensor = torch.ops.aten.softplus(z, threshold=40).tanh()
    return gate + z * (1 - gate * gate) * z.sigmoid()


DEFINITIONS: dict[str | None, Definition] = {
    None: Definition("Identity", "", lambda z: 1.0),
    "silu": Definition("SiLU", "silu", _silu_slope),
    "relu": Definition("ReLU", "relu", lambda z: _leaky_relu_slope(z, 0)),
    "relu6": Definition("ReLU6", "relu6", lambda z: _leaky_relu_slope(z, 0) * (z < 6)),
    "leaky_relu": Definition("LeakyReLU", "leaky_relu", _leaky_relu_slope, has_negative_slope=True),
    "elu": Definition("ELU", "elu", lambda z: torch.where(z > 0, 0, z).exp()),
    "gelu": Definition("GELU", "gelu", _gelu_slope),
    "gelu_tanh": Definition("GELUTanh", "gelu", _gelu_tanh_slope, {"approximate": "tanh"}),
    "mish": Definition("Mish", "mish", _mish_slope),
}


def checked_activation(name: object, negative_slope: object = DEFAULT_NEGATIVE_SLOPE) -> Activation:
    if not (name is None or isinstance(name, str)):
        raise TypeError(f"activation must be None or a name, but got {name!r}")
    if name not in DEFINITIONS:
        raise ValueError(f"activation must be one of {list(DEFINITIONS)}, but got {name!r}")
    if not isinstance(negative_slope, (int, float)) and (
        isinstance(negative_slope, Tensor) or not hasattr(negative_slope, "__float__")
    ):
        raise TypeError(f"negative_slope must be a float, but got {negative_slope!r}")
    if not DEFINITIONS[name].has_negative_slope and negative_slope != DEFAULT_NEGATIVE_SLOPE:
        raise ValueError(f"negative_slope was given, but activation={name!r} has none")
    return Activation(name, float(negative_slope))  # type: ignore[arg-type, unused-ignore]


def activate(z: Tensor, name: str | None, negative_slope: float, in_place: bool = False) -> Tensor:
    """Returns the activation of ``z``. ``in_place`` overwrites ``z``, to save an allocation."""
    definition = DEFINITIONS[name]
    if not definition.op:
        return z
    op = getattr(torch.ops.aten, definition.op + "_" if in_place else definition.op)
    arguments = (z, negative_slope) if definition.has_negative_slope else (z,)
    output: Tensor = op(*arguments, **definition.options)
    return output


def derivative(z: Tensor, activation: Activation) -> Tensor | float:
    definition = DEFINITIONS[activation.name]
    if definition.has_negative_slope:
        return definition.slope(z, activation.negative_slope)
    return definition.slope(z)


def _scripted_activate(z: Tensor, name: str | None, negative_slope: float) -> Tensor:
    """``activate`` for TorchScript, which cannot use ``DEFINITIONS``. A test compares the two."""
    if name is None:
        return z
    if name == "silu":
        z = torch.ops.aten.silu(z)
    elif name == "relu":
        z = torch.ops.aten.relu(z)
    elif name == "relu6":
        z = torch.ops.aten.relu6(z)
    elif name == "leaky_relu":
        z = torch.ops.aten.leaky_relu(z, negative_slope)
    elif name == "elu":
        z = torch.ops.aten.elu(z)
    elif name == "gelu":
        z = torch.ops.aten.gelu(z)
    elif name == "gelu_tanh":
        z = torch.ops.aten.gelu(z, approximate="tanh")
    elif name == "mish":
        z = torch.ops.aten.mish(z)
    else:
        raise ValueError("unknown activation " + name)
    return z  # type: ignore[no-any-return]


activate.__prepare_scriptable__ = lambda: _scripted_activate  # type: ignore[attr-defined]
