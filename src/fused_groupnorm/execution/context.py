"""What PyTorch is doing around a call. Several of these queries are private to it."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from ..spec.operands import Operands

_IS_BEFORE_2_10 = torch.__version__ < (2, 10)
_PLAIN = frozenset({Tensor, torch.nn.Parameter})
_PLAIN_OR_ABSENT = _PLAIN | {type(None)}
_AUTOCAST_WIDENS = frozenset({"cuda", "mps", "xpu", "mtia"})  # the CPU's leaves group_norm alone

is_compiling = torch.compiler.is_compiling
_jit_tracing = torch._C._is_tracing
_dispatch_modes = torch._C._len_torch_dispatch_stack
_function_modes = torch._C._is_torch_function_mode_enabled
_function_mode_stack = torch.overrides._get_current_function_mode_stack
_func_transforms = torch._C._are_functorch_transforms_active


def is_plain_eager() -> bool:
    """Whether nothing is watching the ops that run, so that a kernel may be launched unseen."""
    return not (
        is_compiling()
        or _dispatch_modes()
        or _function_modes()
        or _func_transforms()
        or _jit_tracing()
        or forward_ad._current_level >= 0
    )


def sees_every_op() -> bool:
    """Like ``not is_plain_eager()``, less function modes, such as that of a default device."""
    return bool(is_compiling() or _dispatch_modes() or is_transforming() or _jit_tracing())


def needs_stock_ops() -> bool:
    """Whether a model is being exported or transformed, or a mode might change what an op does.

    PyTorch's own modes change no result.
    """
    if is_compiling():
        return is_exporting() or is_transforming() or _has_foreign(_function_mode_stack())
    if is_plain_eager():
        return False
    modes = *_function_mode_stack(), *_get_current_dispatch_mode_stack()
    return is_transforming() or _jit_tracing() or _has_foreign(modes)


def _has_foreign(modes: Sequence[object]) -> bool:
    return any(
        not type(mode).__module__.startswith(("torch.", "fused_groupnorm.")) for mode in modes
    )


def are_plain(operands: Operands) -> bool:
    """Whether these are ordinary tensors, not subclasses that must see each op."""
    input, weight, bias, add, scale, shift = operands
    return (
        type(input) in _PLAIN
        and type(weight) in _PLAIN_OR_ABSENT
        and type(bias) in _PLAIN_OR_ABSENT
        and (add is None or type(add) in _PLAIN)
        and (scale is None or type(scale) in _PLAIN)
        and (shift is None or type(shift) in _PLAIN)
    )


def matcher(tensors: Sequence[Tensor | None]) -> Callable[..., bool]:
    """A test that is true only for tensors of the same shapes, strides, dtypes, devices and kind.

    It is torch.compile's, and five times as fast as comparing those in Python. It keeps no tensor
    alive, and may be false for other reasons too.
    """
    try:
        guards: Any = torch._C._dynamo.guards.TensorGuards
        return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check  # type: ignore[no-any-return]
    except (AttributeError, TypeError):  # a release of PyTorch that has changed it
        return lambda *_: False


def is_jit_tracing() -> bool:
    return not is_compiling() and _jit_tracing()


def is_transforming() -> bool:
    """Under ``torch.func`` or forward-mode differentiation, which our op has no rules for."""
    return _func_transforms() or forward_ad._current_level >= 0


def needs_differentiable_backward(gradient: Tensor) -> bool:
    """Whether a backward pass is itself being differentiated or batched."""
    if torch.is_grad_enabled() or is_transforming():
        return True
    # is_grads_batched=True uses an older vmap, which only the tensor itself reveals.
    return not is_compiling() and torch._C._functorch.is_legacy_batchedtensor(gradient)


def is_exporting() -> bool:
    if _IS_BEFORE_2_10 and "torch._dynamo" in sys.modules:  # a strict export may not say so yet
        translator = getattr(torch._dynamo.symbolic_convert.tls, "current_tx", None)
        if translator is not None and translator.export:
            return True
    return torch.compiler.is_exporting()


# Traced by Dynamo, the query is true under torch.compile as well (PyTorch 2.11). This mark has it
# called instead. torch.compiler.assume_constant_result sets it too, but takes seconds to import.
is_exporting._dynamo_marked_constant = True  # type: ignore[attr-defined]


def is_autocast(input: object) -> bool:
    """Whether autocast makes PyTorch's group_norm return float32 for this input."""
    if not isinstance(input, Tensor):
        return False
    device = "cuda" if input.is_cuda else input.device.type
    return device in _AUTOCAST_WIDENS and torch.is_autocast_enabled(device)
