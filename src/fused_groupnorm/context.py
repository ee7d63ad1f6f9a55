"""What PyTorch is doing around a call, which decides how the call may run."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .compat import (
    dispatch_modes,
    function_modes,
    has_dispatch_mode,
    has_dual_level,
    has_func_transform,
    has_function_mode,
    is_batched,
    is_exporting,
)
from .compat import is_jit_tracing as _is_jit_tracing

PLAIN_TYPES = Tensor, torch.nn.Parameter  # not a set, in which PyTorch 2.7 cannot trace a search
_AUTOCAST_WIDENS = frozenset({"cuda", "mps", "xpu", "mtia"})  # the CPU's leaves group_norm alone

is_compiling = torch.compiler.is_compiling
_is_dynamo_compiling = torch.compiler.is_dynamo_compiling


def is_plain_eager() -> bool:
    """Whether no compiler, tracer, mode or transform is active, so a kernel can run directly."""
    return not (
        _is_dynamo_compiling()  # the other compilers trace under a dispatch mode
        or has_dispatch_mode()
        or has_function_mode()
        or has_func_transform()
        or _is_jit_tracing()
        or has_dual_level()
    )


def sees_every_op() -> bool:
    """Like ``not is_plain_eager()``, but ignores function modes, such as a default device's."""
    return bool(is_compiling() or has_dispatch_mode() or is_transforming() or _is_jit_tracing())


def needs_stock_ops() -> bool:
    """Whether a model is being exported or transformed, or a mode might change what an op does.

    PyTorch's own modes change no result.
    """
    if is_compiling():
        return is_exporting() or is_transforming() or _has_foreign(function_modes())
    if is_plain_eager():
        return False
    modes = *function_modes(), *dispatch_modes()
    return is_transforming() or _is_jit_tracing() or _has_foreign(modes)


def may_launch() -> bool:
    """Like ``is_plain_eager``, but also under PyTorch's own function modes, such as a device's."""
    return is_plain_eager() or not (sees_every_op() or needs_stock_ops())


def _has_foreign(modes: Sequence[object]) -> bool:
    return any(
        not type(mode).__module__.startswith(("torch.", "fused_groupnorm.")) for mode in modes
    )


def are_plain(operands: Sequence[Tensor | None]) -> bool:
    """Whether these are ordinary tensors, not subclasses that must see each op."""
    for operand in operands:
        if operand is not None and type(operand) not in PLAIN_TYPES:
            return False
    return True


def is_jit_tracing() -> bool:
    return not is_compiling() and _is_jit_tracing()


def is_transforming() -> bool:
    """Whether ``torch.func`` or forward-mode AD is active. Our op has no rules for either."""
    return has_func_transform() or has_dual_level()


def needs_differentiable_backward(gradient: Tensor) -> bool:
    """Whether a backward pass is itself being differentiated or batched."""
    if torch.is_grad_enabled() or is_transforming():
        return True
    return not is_compiling() and is_batched(gradient)


def is_plain_gradient(gradient: Tensor) -> bool:
    """Whether a kernel may take this gradient: a plain, unbatched one, with no double backward."""
    return type(gradient) is Tensor and not (torch.is_grad_enabled() or is_batched(gradient))


def needs_autograd(operands: Sequence[Tensor | None]) -> bool:
    """Whether autograd has to record a call with these operands."""
    for operand in operands if torch.is_grad_enabled() else ():  # ``any`` would be slower
        if operand is not None and operand.requires_grad:
            return True
    return False


def is_autocast(input: object) -> bool:
    """Whether autocast makes PyTorch's group_norm return float32 for this input."""
    if not isinstance(input, Tensor):
        return False
    device = "cuda" if input.is_cuda else input.device.type
    return device in _AUTOCAST_WIDENS and torch.is_autocast_enabled(device)
