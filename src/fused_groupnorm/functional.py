"""The public function, and its choice of path."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.fx import Proxy

from . import ops, reference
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
from .validation import checked_out_dtype, plain_numbers


def group_norm_silu(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """``F.silu(F.group_norm(input, num_groups, weight, bias, eps))`` as one CUDA kernel.

    Args:
        input: ``[N, C, *]``, of float16, bfloat16, float32 or float64, with any strides.
        num_groups: How many groups the ``C`` channels form.
        weight: ``[C]``, of the input's dtype, or float32 for 16-bit input.
        bias: Likewise.
        eps: Added to the variance.
        out_dtype: The result's dtype. By default the input's, or float32 under CUDA autocast.

    Returns:
        A tensor of the input's shape: channels-last if the input is, otherwise contiguous.
    """
    if not (is_plain_eager() and are_plain(input, weight, bias)):
        return _observed_call(input, num_groups, weight, bias, eps, out_dtype)

    if type(num_groups) is not int or type(eps) is not float:
        num_groups, eps = plain_numbers(num_groups, eps)
    call = look_up(
        input, num_groups, weight, bias, out_dtype, any_autocast() and is_autocast(input)
    )
    if (
        torch.is_grad_enabled()
        and call.is_for_kernels
        and (
            input.requires_grad
            or (weight is not None and weight.requires_grad)
            or (bias is not None and bias.requires_grad)
        )
    ):
        return ops.apply_eagerly(input, weight, bias, num_groups, eps, call)
    return call.forward(input, weight, bias, eps)


group_norm_silu.__prepare_scriptable__ = lambda: reference.standard_ops  # type: ignore[attr-defined]


def _observed_call(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    out_dtype: torch.dtype | None,
) -> Tensor:
    """A call that a compiler, tracer, transform, mode or tensor subclass has to see."""
    arguments = (input, num_groups, weight, bias, eps)
    for argument in arguments:
        if isinstance(argument, Proxy):  # torch.fx knows no shapes, and records the call whole
            record: Callable[..., Tensor] = argument.tracer.create_proxy
            return record("call_function", group_norm_silu, arguments, {"out_dtype": out_dtype})

    num_groups, eps = plain_numbers(num_groups, eps)
    if is_jit_tracing():  # sizes are tensors here, so the checks are left to PyTorch
        if out_dtype is None and is_autocast(input) and input.dtype != torch.float64:
            out_dtype = torch.float32
        return reference.standard_ops(input, num_groups, weight, bias, eps, out_dtype)

    out_dtype = checked_out_dtype(input, num_groups, weight, bias, out_dtype, is_autocast(input))
    if is_exporting():
        output = reference.standard_ops(input, num_groups, weight, bias, eps, out_dtype)
        return reference.in_format(output, output_format(input))
    if is_transforming() or not devices.has_kernels(input.device) or input.numel() == 0:
        return reference.forward(input, num_groups, weight, bias, eps, out_dtype)
    results: tuple[Tensor, Tensor] = ops.forward_op(input, weight, bias, num_groups, eps, out_dtype)
    return results[0]
