"""Whether a module's call may be replaced by what it computes. Asked on every call."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.modules import module as global_hooks

_forwards: dict[type, Callable[..., Any]] = {}
_activations: dict[type, str] = {}


def trust(cls: type[nn.Module], activation: str | None = None) -> None:
    """Records that we know what the class's present forward computes."""
    _forwards[cls] = cls.forward
    if activation is not None:
        _activations[cls] = activation


def is_trusted(cls: type[nn.Module]) -> bool:
    """False for a subclass of a trusted class, and once its forward is monkey-patched."""
    return _forwards.get(cls) is cls.forward


def is_plain(module: nn.Module) -> bool:
    """Whether calling the module would run a forward that we know, and nothing else."""
    cls = type(module)
    return _forwards.get(cls) is cls.forward and not has_hooks(module)


def has_hooks(module: nn.Module) -> bool:
    """Counts a wrapper around the module's forward as a hook."""
    if (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or global_hooks._global_forward_hooks
        or global_hooks._global_forward_pre_hooks
        or global_hooks._global_backward_hooks
        or global_hooks._global_backward_pre_hooks
    ):
        return True
    # Removing an offload hook leaves the module's own method behind as an attribute.
    return "forward" in module.__dict__ and not is_own_forward(module, module.forward)


def is_own_forward(module: nn.Module, function: Any) -> bool:
    return getattr(function, "__func__", None) is type(module).forward and (
        function.__self__ is module
    )


def activation_name(module: nn.Module | None) -> str | None:
    """What ``group_norm`` calls this activation, if it has it."""
    if type(module) is nn.GELU and module.approximate == "tanh":
        return "gelu_tanh"
    return _activations.get(type(module))


def _trust_pytorch() -> None:
    cls: Any
    activations = {nn.SiLU: "silu", nn.ReLU: "relu", nn.GELU: "gelu", nn.Mish: "mish"}
    others = nn.GroupNorm, nn.Sequential, nn.Identity, nn.Dropout, nn.Conv1d, nn.Conv2d, nn.Conv3d
    for cls in (*activations, *others):
        # A patch made before our import has other globals, even under functools.wraps.
        if getattr(cls.forward, "__globals__", {}).get("__name__") == cls.__module__:
            trust(cls, activations.get(cls))


_trust_pytorch()
