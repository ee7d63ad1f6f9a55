"""The public functions, and their choice of path."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.fx import Proxy

from . import ops, reference
from .activations import activate
from .context import (
    any_autocast,
    are_plain,
    is_autocast,
    is_exporting,
    is_jit_tracing,
    is_plain_eager,
    is_transforming,
)
from .cuda import devices
from .dispatch import look_up
from .layout import output_format
from .operands import NAMES, Operands, is_per_channel
from .validation import checked_out_dtype, default_out_dtype, plain_numbers

_is_grad_enabled = torch.is_grad_enabled


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    add: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """``activation(F.group_norm(input + add, ...) * (1 + scale) + shift)`` as one CUDA kernel.

    Args:
        input: ``[N, C, *]``, of float16, bfloat16, float32 or float64, with any strides.
        num_groups: How many groups the ``C`` channels form.
        weight: ``[C]``, of the input's dtype, or float32 for 16-bit input.
        bias: Likewise.
        eps: Added to the variance.
        activation: None, "silu", "relu", "gelu", "gelu_tanh" or "mish".
        add: Broadcasts against the input, and has any float dtype. It costs no pass over the input
            if it varies by sample and channel only, as ``[C, 1, 1]`` and ``[N, C, 1, 1]`` do.
        scale: Likewise.
        shift: Likewise.
        out_dtype: The result's dtype. By default the input's, or float32 under CUDA autocast.

    Returns:
        A tensor that is channels-last if the input is, otherwise contiguous.
    """
    return _run((input, weight, bias, add, scale, shift), num_groups, eps, activation, out_dtype)


def group_norm_silu(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """``F.silu(F.group_norm(input, num_groups, weight, bias, eps))``: see ``group_norm``."""
    return _run((input, weight, bias, None, None, None), num_groups, eps, "silu", out_dtype)


group_norm.__prepare_scriptable__ = lambda: reference.standard_ops  # type: ignore[attr-defined]
group_norm_silu.__prepare_scriptable__ = lambda: reference.standard_silu_ops  # type: ignore[attr-defined]


def _run(
    operands: Operands,
    num_groups: int,
    eps: float,
    activation: str | None,
    out_dtype: torch.dtype | None,
) -> Tensor:
    if not (is_plain_eager() and are_plain(operands)):
        return _run_observed(operands, num_groups, eps, activation, out_dtype)

    if type(num_groups) is not int or type(eps) is not float:
        num_groups, eps = plain_numbers(num_groups, eps)
    autocast = any_autocast() and is_autocast(operands[0])
    call = look_up(operands, num_groups, activation, out_dtype, autocast)
    if not call.has_per_channel_terms:
        return _run_with_ops_around(operands, num_groups, eps, activation, call.out_dtype)
    if _is_grad_enabled() and call.is_for_kernels:
        for operand in operands:
            if operand is not None and operand.requires_grad:
                return ops.apply_eagerly(*operands, eps, call)
    return call.forward(operands, eps)


def _run_observed(
    operands: Operands,
    num_groups: int,
    eps: float,
    activation: str | None,
    out_dtype: torch.dtype | None,
) -> Tensor:
    """A call that a compiler, tracer, transform, mode or tensor subclass has to see."""
    input, weight, bias, add, scale, shift = operands
    for argument in (*operands, num_groups, eps, out_dtype):
        if isinstance(argument, Proxy):  # torch.fx knows no shapes, and records the call whole
            record: Callable[..., Tensor] = argument.tracer.create_proxy
            options = {"eps": eps, "activation": activation, "out_dtype": out_dtype}
            keywords = dict(zip(NAMES[1:], operands[1:], strict=True), **options)
            return record("call_function", group_norm, (input, num_groups), keywords)

    num_groups, eps = plain_numbers(num_groups, eps)
    arguments = input, num_groups, weight, bias, eps, activation, add, scale, shift
    if is_jit_tracing():  # sizes are tensors here, so the checks are left to PyTorch
        out_dtype = out_dtype or default_out_dtype(input, is_autocast(input))
        return reference.standard_ops(*arguments, out_dtype)

    out_dtype = checked_out_dtype(operands, num_groups, activation, out_dtype, is_autocast(input))
    if not all(is_per_channel(term, input) for term in (add, scale, shift)):
        return _run_with_ops_around(operands, num_groups, eps, activation, out_dtype)
    if is_exporting():
        output = reference.standard_ops(*arguments, out_dtype)
        return reference.in_format(output, output_format(input))
    if is_transforming() or not devices.has_kernels(input.device) or input.numel() == 0:
        return reference.forward(operands, num_groups, eps, activation, out_dtype)
    results: list[Tensor] = ops.forward_op(*operands, num_groups, eps, activation, out_dtype)
    return results[0]


def _run_with_ops_around(
    operands: Operands, num_groups: int, eps: float, activation: str | None, out_dtype: torch.dtype
) -> Tensor:
    """For terms that vary in space. All steps are in full precision, so there is one rounding."""
    input, weight, bias, add, scale, shift = operands
    real, memory_format = default_out_dtype(input, True), output_format(input)
    if add is not None and not is_per_channel(add, input):
        input, add = input + add.to(real), None
        weight, bias = (None if tensor is None else tensor.to(real) for tensor in (weight, bias))
    if is_per_channel(scale, input) and is_per_channel(shift, input):
        operands = input, weight, bias, add, scale, shift
        output = _run(operands, num_groups, eps, activation, out_dtype)
    else:
        z = _run((input, weight, bias, add, None, None), num_groups, eps, None, real)
        output = activate(reference.modulated(z, scale, shift), activation).to(out_dtype)
    return reference.in_format(output, memory_format)
