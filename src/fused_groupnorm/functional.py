"""The public functions, and their choice of path."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.fx import Proxy

from . import reference
from .compat import is_exporting, may_autocast
from .execution import ops
from .execution.context import (
    PLAIN_TYPES,
    is_autocast,
    is_compiling,
    is_jit_tracing,
    is_plain_eager,
    is_transforming,
)
from .execution.dispatch import look_up
from .execution.spatial_terms import run_with_any_terms
from .runtime import devices
from .sharding import distributed
from .spec.activations import DEFAULT_NEGATIVE_SLOPE, checked_activation
from .spec.dtypes import default_out_dtype
from .spec.layout import output_format, spatial_terms
from .spec.operands import TERMS, InOrder, Operands, given
from .spec.sizes import is_surely
from .spec.validation import checked_out_dtype, plain_numbers

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_is_grad_enabled = torch.is_grad_enabled
_SILU = "silu", DEFAULT_NEGATIVE_SLOPE
_NO_TERMS = (None,) * len(TERMS)


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    negative_slope: float = DEFAULT_NEGATIVE_SLOPE,
    add: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    process_group: "ProcessGroup | None" = None,
) -> Tensor:
    """``activation(F.group_norm(input + add, ...) * (1 + scale) + shift)`` as one CUDA kernel.

    Args:
        input: ``[N, C, *]``, of float16, bfloat16, float32 or float64, with any strides.
            A DTensor may be replicated, or sharded on the batch or on spatial dimensions.
        num_groups: How many groups the ``C`` channels form.
        weight: ``[C]``, of the input's dtype, or float32 for 16-bit input.
        bias: Likewise.
        eps: Added to the variance.
        activation: None, "silu", "relu", "relu6", "leaky_relu", "gelu", "gelu_tanh" or "mish".
        negative_slope: The slope of "leaky_relu" below zero.
        add: Broadcasts against the input, and has any float dtype. It costs no pass over the input
            if it varies by sample and channel only, as ``[C, 1, 1]`` and ``[N, C, 1, 1]`` do.
        scale: Likewise.
        shift: Likewise.
        out_dtype: The result's dtype. By default the input's, or float32 under a GPU's autocast.
        process_group: Its ranks each pass a spatial slice of one tensor, and get their slice of
            the whole's result. The gradients of what they share are each rank's part of a sum.

    Returns:
        A tensor that is channels-last if the input is, otherwise contiguous.
    """
    operands, asked = (input, weight, bias, add, scale, shift, None), (activation, negative_slope)
    if process_group is None:
        return run(operands, num_groups, eps, asked, out_dtype)
    return _run_across_ranks(Operands(*operands), num_groups, eps, asked, out_dtype, process_group)


def group_norm_silu(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    out_dtype: torch.dtype | None = None,
    process_group: "ProcessGroup | None" = None,
) -> Tensor:
    """``F.silu(F.group_norm(input, num_groups, weight, bias, eps))``: see ``group_norm``."""
    operands: Any = (input, weight, bias) + _NO_TERMS  # noqa: RUF005 (faster than unpacking)
    if process_group is None:
        return run(operands, num_groups, eps, _SILU, out_dtype)
    return _run_across_ranks(Operands(*operands), num_groups, eps, _SILU, out_dtype, process_group)


group_norm.__prepare_scriptable__ = lambda: reference.standard_ops  # type: ignore[attr-defined]
group_norm_silu.__prepare_scriptable__ = lambda: reference.standard_silu_ops  # type: ignore[attr-defined]


def run(
    operands: InOrder,
    num_groups: int,
    eps: float,
    activation: tuple[str | None, float],
    out_dtype: torch.dtype | None,
) -> Tensor:
    """Each line here shows in the host time of a call, which can outlast a small kernel."""
    if not (is_plain_eager() and type(operands[0]) in PLAIN_TYPES):
        return _run_observed(Operands(*operands), num_groups, eps, activation, out_dtype)

    if type(num_groups) is not int or type(eps) is not float:
        num_groups, eps = plain_numbers(num_groups, eps)
    autocast = may_autocast() and is_autocast(operands[0])
    call = look_up(operands, num_groups, activation, out_dtype, autocast)
    if call is None:
        return _run_observed(Operands(*operands), num_groups, eps, activation, out_dtype)
    if call.kernels is None:
        if not call.has_per_channel_terms:
            options = num_groups, eps, call.activation, call.out_dtype
            return run_with_any_terms(run, Operands(*operands), *options)
        if call.on_cpu is not None:
            return call.on_cpu.forward(Operands(*operands), eps)
    if _is_grad_enabled() and call.is_for_kernels:
        for operand in operands:
            if operand is not None and operand.requires_grad:
                return ops.apply_eagerly(call, eps, *operands)
    return call.forward(operands, eps)


def _run_observed(
    operands: Operands,
    num_groups: int,
    eps: float,
    asked: tuple[str | None, float],
    out_dtype: torch.dtype | None,
) -> Tensor:
    """A call that a compiler, tracer, transform, mode or tensor subclass has to see."""
    input = operands.input
    for argument in (*operands, num_groups, eps, *asked, out_dtype):
        if isinstance(argument, Proxy):  # torch.fx knows no shapes, and records the call whole
            record: Callable[..., Tensor] = argument.tracer.create_proxy
            keywords = dict(given(operands), eps=eps, out_dtype=out_dtype)
            keywords["activation"], keywords["negative_slope"] = asked
            return record(
                "call_function", group_norm, (keywords.pop("input"), num_groups), keywords
            )

    if distributed.has_dtensor(operands):
        return _run_across_ranks(operands, num_groups, eps, asked, out_dtype, None)

    num_groups, eps = plain_numbers(num_groups, eps)
    activation = checked_activation(*asked)
    if is_jit_tracing():  # sizes are tensors here, so the checks are left to PyTorch
        out_dtype = out_dtype or default_out_dtype(input, is_autocast(input))
        return reference.in_standard_ops(operands, num_groups, eps, activation, out_dtype)

    out_dtype = checked_out_dtype(operands, num_groups, out_dtype, is_autocast(input))
    options = num_groups, eps, activation, out_dtype
    if spatial_terms(operands):
        return run_with_any_terms(run, operands, *options)
    if is_exporting():
        output = reference.in_standard_ops(operands, *options)
        return reference.in_format(output, output_format(input))
    if is_transforming() or not devices.has_kernels(input.device) or is_surely(input.numel() == 0):
        return reference.forward(operands, *options)
    return ops.apply_registered(operands, *options)


def _run_across_ranks(
    operands: Operands,
    num_groups: int,
    eps: float,
    asked: tuple[str | None, float],
    out_dtype: torch.dtype | None,
    process_group: "ProcessGroup | None",
) -> Tensor:
    """For a slice with its ``process_group``, or for a DTensor, which brings its own."""
    distributed.refuse_tracing(operands)
    if is_compiling():  # breaks the graph, and comes back here
        uncompiled: Callable[..., Tensor] = torch.compiler.disable(_run_across_ranks)
        return uncompiled(operands, num_groups, eps, asked, out_dtype, process_group)

    if process_group is not None:
        distributed.check_process_group_of(operands, process_group)
    try:
        num_groups, eps = plain_numbers(num_groups, eps)
        activation = checked_activation(*asked)
        autocast, is_shard = is_autocast(operands.input), process_group is not None
        dtype = checked_out_dtype(operands, num_groups, out_dtype, autocast, is_shard=is_shard)
    except (RuntimeError, TypeError, ValueError):
        if process_group is not None:
            distributed.report_bad_arguments(operands.input, process_group)
        raise

    def run_locally(local: Operands, process_groups: Sequence["ProcessGroup"]) -> Tensor:
        options = num_groups, eps, activation, dtype
        if process_groups or local.input.numel() <= num_groups:  # run refuses a tensor this small
            return distributed.run_on_slice(local, *options, process_groups)
        return run(local, *options)

    if process_group is None:
        from .sharding import dtensor

        return dtensor.run_on_local(run_locally, operands)
    return run_locally(operands, [process_group])
