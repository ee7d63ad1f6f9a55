"""The public functions, and their choice of path."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.fx import Proxy

from .compat import is_exporting, may_autocast
from .context import (
    PLAIN_TYPES,
    are_plain,
    is_autocast,
    is_compiling,
    is_jit_tracing,
    is_plain_eager,
    is_transforming,
)
from .norm import reference
from .norm.execution import autograd
from .norm.execution.dispatch import is_for_kernels, look_up
from .norm.execution.forms import Results, run_form
from .norm.execution.ops import ForwardArguments
from .norm.execution.spatial_terms import run_with_any_terms
from .norm.sharding import distributed
from .norm.spec.activations import DEFAULT_NEGATIVE_SLOPE, checked_activation
from .norm.spec.dtypes import default_out_dtype
from .norm.spec.form import PLAIN, checked_form
from .norm.spec.layout import output_format, spatial_terms
from .norm.spec.operands import INPUT, NAMES, InOrder, Operands, given
from .norm.spec.sizes import is_surely
from .norm.spec.validation import checked_out_dtype, plain_numbers

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_SILU = "silu", DEFAULT_NEGATIVE_SLOPE
_NO_TERMS = (None,) * (len(NAMES) - 3)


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
    pad: Sequence[int] | None = None,
    pad_mode: str = "constant",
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
        activation: None, "silu", "relu", "relu6", "leaky_relu", "elu", "gelu", "gelu_tanh" or
            "mish".
        negative_slope: The slope of "leaky_relu" below zero.
        add: Broadcasts against the input, and has any float dtype. The kernel applies it if it has
            the input's shape, or varies by sample and channel only, as ``[N, C, 1, 1]`` does.
        scale: Likewise.
        shift: Likewise.
        pad: Pads the result, with the amounts of ``F.pad``.
        pad_mode: "constant" for zeros, "replicate" or "reflect".
        out_dtype: The result's dtype. By default the input's, or float32 under a GPU's autocast.
        process_group: Its ranks each pass a spatial slice of one tensor, and get their slice of
            the whole's result. Gradients of shared operands are partial: sum them over the ranks.

    Returns:
        A tensor that is channels-last if the input is, otherwise contiguous.
    """
    operands = input, weight, bias, add, scale, shift, None, None, None
    asked = activation, negative_slope
    if pad is not None or pad_mode != "constant":
        options = num_groups, eps, asked, out_dtype, pad, pad_mode, process_group
        return _run_with_neighbours(group_norm, Operands(*operands), *options)  # type: ignore[no-any-return]
    if process_group is None:
        return run(operands, num_groups, eps, asked, out_dtype)
    return _run_across_ranks(Operands(*operands), num_groups, eps, asked, out_dtype, process_group)[
        0
    ]


def add_group_norm(
    input: Tensor,
    residual: Tensor,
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
    pad: Sequence[int] | None = None,
    pad_mode: str = "constant",
    out_dtype: torch.dtype | None = None,
    process_group: "ProcessGroup | None" = None,
) -> tuple[Tensor, Tensor]:
    """A residual sum and the ``group_norm`` that follows it, as one CUDA kernel.

    ``residual`` has the input's shape and any float dtype. The rest is as in ``group_norm``.

    Returns:
        ``(output, sum)``. The sum is ``input + residual + add``, rounded once to the dtype of
        ``input + residual``, and the output is the norm of that. Only the output is padded.
    """
    if residual is None:
        raise TypeError("residual must be a Tensor, but got None. Without one, call group_norm")
    operands = Operands(input, weight, bias, add, scale, shift, None, residual)
    options = num_groups, eps, (activation, negative_slope), out_dtype, pad, pad_mode, process_group
    return _run_with_neighbours(add_group_norm, operands, *options)  # type: ignore[no-any-return]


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
    return _run_across_ranks(Operands(*operands), num_groups, eps, _SILU, out_dtype, process_group)[
        0
    ]


group_norm.__prepare_scriptable__ = lambda: reference.standard_ops  # type: ignore[attr-defined]
add_group_norm.__prepare_scriptable__ = lambda: reference.standard_add_ops  # type: ignore[attr-defined]
group_norm_silu.__prepare_scriptable__ = lambda: reference.standard_silu_ops  # type: ignore[attr-defined]


def run(
    operands: InOrder,
    num_groups: int,
    eps: float,
    activation: tuple[str | None, float],
    out_dtype: torch.dtype | None,
) -> Tensor:
    """Runs a GroupNorm with no residual or padding. Kept lean: host time can outlast a kernel."""
    if not (is_plain_eager() and type(operands[INPUT]) in PLAIN_TYPES):
        return _run_observed(Operands(*operands), num_groups, eps, activation, out_dtype)

    if type(num_groups) is not int or type(eps) is not float:
        num_groups, eps = plain_numbers(num_groups, eps)
    autocast = may_autocast() and is_autocast(operands[INPUT])
    call = look_up(operands, num_groups, activation, out_dtype, autocast)
    if call is None:
        return _run_observed(Operands(*operands), num_groups, eps, activation, out_dtype)
    if not call.is_for_kernels:
        if not call.has_per_channel_terms:
            options = num_groups, eps, call.activation, call.out_dtype
            return run_with_any_terms(run, Operands(*operands), *options)
        if call.on_cpu is not None:
            return call.on_cpu.forward(Operands(*operands), eps)
    elif call.requires_grad and torch.is_grad_enabled():
        return autograd.apply_eagerly(call, eps, *operands[: call.operand_count])
    return call.forward(operands, eps)


def _run_observed(
    operands: Operands,
    num_groups: int,
    eps: float,
    asked: tuple[str | None, float],
    out_dtype: torch.dtype | None,
) -> Tensor:
    """Runs a call that a compiler, tracer, transform, mode or tensor subclass has to see."""
    input = operands.input
    if proxy := recorded(
        group_norm, operands, asked, num_groups=num_groups, eps=eps, out_dtype=out_dtype
    ):
        return proxy[0]  # type: ignore[no-any-return]
    if distributed.has_dtensor(operands):
        return _run_across_ranks(operands, num_groups, eps, asked, out_dtype, None)[0]

    num_groups, eps = plain_numbers(num_groups, eps)
    activation = checked_activation(*asked)
    if is_jit_tracing():  # sizes are tensors here, so the checks are left to PyTorch
        out_dtype = out_dtype or default_out_dtype(input.dtype, is_autocast(input))
        return reference.in_standard_ops(operands, num_groups, eps, activation, out_dtype)

    out_dtype = checked_out_dtype(operands, num_groups, out_dtype, is_autocast(input))
    options = num_groups, eps, activation, out_dtype
    needs_ops = is_transforming() or is_surely(input.numel() == 0)
    if not (needs_ops or is_exporting()) and is_for_kernels(operands, PLAIN):
        return autograd.apply_registered(ForwardArguments(*options, PLAIN, operands), False)[0]
    if spatial_terms(operands):
        return run_with_any_terms(run, operands, *options)
    if is_exporting():
        output = reference.in_standard_ops(operands, *options)
        return reference.in_format(output, output_format(input))
    return reference.forward(operands, *options)


def _run_with_neighbours(
    function: Callable[..., Any],
    operands: Operands,
    num_groups: int,
    eps: float,
    asked: tuple[str | None, float],
    out_dtype: torch.dtype | None,
    pad: Sequence[int] | None,
    pad_mode: str,
    process_group: "ProcessGroup | None",
) -> Any:
    """Runs a call of the public ``function`` that has a residual or padding."""
    options = num_groups, eps, asked, out_dtype
    is_sharded = process_group is not None
    if is_sharded or not are_plain(operands):
        is_sharded = is_sharded or distributed.has_dtensor(operands)
        keywords = {"eps": eps, "out_dtype": out_dtype, "pad": pad, "pad_mode": pad_mode}
        if not is_sharded and (
            proxy := recorded(function, operands, asked, num_groups=num_groups, **keywords)
        ):
            return proxy[0]
    form = checked_form(pad, pad_mode)
    if is_sharded:
        distributed.refuse_padding(form)
        output, total = _run_across_ranks(operands, *options, process_group)
    else:
        output, total = run_form(run, operands, *options, form)
    return output if operands.residual is None else (output, total)


def recorded(
    function: Callable[..., Any],
    operands: Operands,
    asked: tuple[str | None, float],
    **options: Any,
) -> list[Any]:
    """Records the call as one torch.fx node. Returns ``[proxy]``, or ``[]`` if it is not traced."""
    keywords = dict(given(operands), **options, activation=asked[0], negative_slope=asked[1])
    for argument in keywords.values():
        if isinstance(argument, Proxy):
            first = (keywords.pop("input"),)
            return [argument.tracer.create_proxy("call_function", function, first, keywords)]
    return []


def _run_across_ranks(
    operands: Operands,
    num_groups: int,
    eps: float,
    asked: tuple[str | None, float],
    out_dtype: torch.dtype | None,
    process_group: "ProcessGroup | None",
) -> Results:
    """Runs a call on a slice with its ``process_group``, or on a DTensor, which has its own.

    With a residual, PyTorch's ops make the sum.
    """
    distributed.refuse_tracing(operands)
    if is_compiling():  # breaks the graph, and comes back here
        uncompiled: Callable[..., Results] = torch.compiler.disable(_run_across_ranks)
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

    if operands.residual is not None:
        operands = reference.after_sum(operands)
        output, _ = _run_across_ranks(operands, num_groups, eps, asked, dtype, process_group)
        return output, operands.input

    def run_locally(local: Operands, process_groups: Sequence["ProcessGroup"]) -> Tensor:
        options = num_groups, eps, activation, dtype
        if process_groups or local.input.numel() <= num_groups:  # run refuses a tensor this small
            return distributed.run_on_slice(local, *options, process_groups)
        return run(local, *options)

    if process_group is None:
        from .norm.sharding import dtensor

        return dtensor.run_on_local(run_locally, operands), None
    return run_locally(operands, [process_group]), None
