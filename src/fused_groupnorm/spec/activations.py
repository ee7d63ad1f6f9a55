"""The activations: their names in the API and in the kernels, and their forms in PyTorch's ops."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

# The structs of kernels/activation.cuh. A user's string selects one, and never reaches the source.
KERNEL_STRUCTS: dict[str | None, str] = {
    None: "Identity",
    "silu": "SiLU",
    "relu": "ReLU",
    "gelu": "GELU",
    "gelu_tanh": "GELUTanh",
    "mish": "Mish",
}


def check_activation(activation: object) -> None:
    if not (activation is None or isinstance(activation, str)):
        raise TypeError(f"activation must be None or a name, but got {activation!r}")
    if activation not in KERNEL_STRUCTS:
        raise ValueError(
            f"activation must be one of {list(KERNEL_STRUCTS)}, but got {activation!r}"
        )


def activate(z: Tensor, activation: str | None) -> Tensor:
    """In ATen's ops, which users do not replace, and in the subset that TorchScript compiles."""
    if activation is None:
        return z
    if activation == "silu":
        return torch.ops.aten.silu(z)
    if activation == "relu":
        return torch.ops.aten.relu(z)
    if activation == "gelu":
        return torch.ops.aten.gelu(z)
    if activation == "gelu_tanh":
        return torch.ops.aten.gelu(z, approximate="tanh")
    if activation == "mish":
        return torch.ops.aten.mish(z)
    raise ValueError(f"unknown activation {activation}")


def activate_in_place(z: Tensor, activation: str | None) -> Tensor:
    """May overwrite ``z``, which saves an allocation."""
    return torch._C._nn.silu_(z) if activation == "silu" else activate(z, activation)


def slope(z: Tensor, activation: str | None) -> Tensor | float:
    """The derivative at ``z``, in ops that can themselves be differentiated."""
    if activation is None:
        return 1.0
    if activation == "relu":
        return (z > 0).to(z.dtype)
    if activation == "gelu":
        below: Tensor = torch.special.ndtr(z)
        return below + z * torch.exp(-0.5 * z * z) / math.sqrt(2 * math.pi)
    if activation == "mish":
        gate = F.softplus(z, threshold=40).tanh()
        return gate + z * (1 - gate * gate) * z.sigmoid()
    if activation == "silu":
        gate = z.sigmoid()
        return gate + gate * z * (1 - gate)
    linear, cubic = math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi)
    gate = (z * (linear + cubic * z * z)).sigmoid()
    return gate + z * gate * (1 - gate) * (linear + 3 * cubic * z * z)
