"""Whether a module's call may be replaced by what it computes. Asked on every call.

Wherever there is doubt the answer is no, and stock code runs.
"""

import types
from collections.abc import Sequence
from typing import Any, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import compat, context
from ..jit import devices
from ..norm.spec.dtypes import FLOAT_DTYPES
from ..quirks.monai import is_meta_tensor
from ..quirks.offloading import is_own_forward
from ..recomputation import as_in_first_run
from .swapping import is_swapped, stock_class

Lookup = tuple[Any, str]  # an owner, and the name of a function that a call finds on it

GROUP_NORM_CALLS: list[Lookup] = [(F, "group_norm"), (torch, "group_norm")]
_CALL_METHODS = "__call__", compat.CALL_METHOD, "forward"
_ORDINARY_TENSORS = Tensor, nn.Parameter, compat.FakeTensor

_functions: dict[type, tuple[tuple[Any, str, Any], ...]] = {}
_activations: dict[type, str] = {}


def trust(
    cls: type[nn.Module], activation: str | None = None, calls: Sequence[Lookup] = ()
) -> None:
    """Records the class's present forward, and the functions that it ``calls``, as known code."""
    lookups = [*((cls, name) for name in _CALL_METHODS), *calls]
    functions = tuple((owner, name, getattr(owner, name, None)) for owner, name in lookups)
    if all(name == "forward" or is_pytorchs_own(name, function) for _, name, function in functions):
        _functions[cls] = functions
        if activation is not None:
            _activations[cls] = activation


def is_trusted(cls: type[nn.Module]) -> bool:
    """Whether ``trust`` recorded exactly this class, and none of its functions is now replaced."""
    functions = _functions.get(cls)
    if functions is None:
        return False
    for owner, name, function in functions:  # noqa: SIM110 (all() is slower, on a hot path)
        if getattr(owner, name) is not function:
            return False
    return True


def is_plain(module: nn.Module) -> bool:
    """Whether calling the module would run a forward that we know, and nothing else."""
    cls: Any = type(module)
    if is_swapped(module):
        is_known = cls.forward is cls._swapped_forward and is_trusted(cls._stock_class)
    else:
        is_known = is_trusted(cls)
    return as_in_first_run(module, is_known and not has_hooks(module))


def has_hooks(module: nn.Module) -> bool:
    """Whether the module may have hooks. A method replaced on the instance counts as one."""
    if compat.may_have_hooks(module):
        return True
    # Removing an offload hook leaves the module's own method behind as an attribute.
    return "forward" in module.__dict__ and not is_own_forward(module, module.forward)


def gets_kernels(module: nn.Module, input: object) -> bool:
    """Whether the module should use our kernels for this input, in place of stock code."""
    answer = (
        is_ordinary(input) and devices.is_usable(input.device) and not context.needs_stock_ops()
    )
    return as_in_first_run(module, answer)


def is_ordinary(tensor: object) -> TypeGuard[Tensor]:
    """Whether this is a dense float tensor that overrides no op. MONAI's only adds metadata."""
    cls = type(tensor)
    return (
        isinstance(tensor, Tensor)
        and (cls in _ORDINARY_TENSORS or is_meta_tensor(tensor))
        and tensor.dtype in FLOAT_DTYPES
        and tensor.layout == torch.strided
        and not tensor.is_nested
    )


def activation_name(module: nn.Module | None) -> str | None:
    """Returns ``group_norm``'s name for this activation module, or None if it has none."""
    if type(module) is nn.GELU and module.approximate == "tanh":
        return "gelu_tanh"
    return _activations.get(stock_class(type(module)))


def is_pytorchs_own(name: str, function: Any) -> bool:
    """Whether the function is PyTorch's own. A patch has other globals, even under ``wraps``."""
    if isinstance(function, types.BuiltinFunctionType):
        return function.__name__ == name
    origin = getattr(function, "__globals__", {}).get("__name__", "")
    return origin.startswith("torch.nn.") and name in (function.__name__, "__call__")


def trust_pytorch() -> None:
    """Trusts PyTorch's layers that are unpatched. Call it again to pick up restored functions."""
    known: dict[Any, tuple[str | None, list[Lookup]]] = {
        nn.SiLU: ("silu", [(F, "silu")]),
        nn.ReLU: ("relu", [(F, "relu"), (torch, "relu"), (torch, "relu_")]),
        nn.GELU: ("gelu", [(F, "gelu")]),
        nn.Mish: ("mish", [(F, "mish")]),
        nn.GroupNorm: (None, GROUP_NORM_CALLS),
        nn.Sequential: (None, []),
        nn.Identity: (None, []),
        nn.Dropout: (None, [(F, "dropout")]),
    }
    for cls in (nn.Conv1d, nn.Conv2d, nn.Conv3d):
        known[cls] = None, [(cls, compat.CONVOLUTION_METHOD), (F, cls.__name__.lower())]
    for cls, (activation, calls) in known.items():
        if is_pytorchs_own("forward", cls.forward) and cls.forward.__module__ == cls.__module__:
            trust(cls, activation, calls)


trust_pytorch()
