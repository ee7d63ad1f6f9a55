"""The two ways into autograd: the registered op, and cheaper functions for plain eager calls."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ... import compat, context
from .. import reference
from ..spec.form import GROUP, PLAIN, Form
from ..spec.operands import (
    BEFORE_NORM,
    INPUT,
    NAMES,
    Gradients,
    InOrder,
    Needs,
    Operands,
    Summed,
    for_autograd,
    needs_from,
)
from . import ops
from .dispatch import Call, look_up


def apply_registered(
    arguments: ops.ForwardArguments, keeps_sum: bool
) -> tuple[Tensor, Tensor | None]:
    has_sum = keeps_sum and arguments.operands.residual is not None
    if not has_sum and not context.needs_autograd(arguments.operands):
        return ops.infer_op(*arguments.flat()), None
    output, total, _ = ops.forward_op(*arguments.flat())
    return output, total if has_sum else None


class FusedGroupNorm(torch.autograd.Function):
    """The autograd function for an eager GroupNorm without padding or a residual.

    It takes no operand after the last one given, since autograd spends time on each None.
    """

    @staticmethod
    def forward(ctx: Any, call: Call, eps: float, *operands: Any) -> Tensor:
        statistics = call.new_statistics()
        ctx.save_for_backward(statistics, *operands)
        ctx.options = call.num_groups, eps, call.activation
        return call.forward(operands, eps, statistics)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        saved, (needs, names, absent) = ctx.saved_tensors, _leading_operands(ctx.needs_input_grad)
        gradients = _gradients(grad_output, saved[1:] + absent, saved[0], ctx.options, needs)
        return None, None, *map(gradients.get, names)


@functools.cache
def _leading_operands(flags: tuple[bool, ...]) -> tuple[Needs, tuple[str, ...], tuple[None, ...]]:
    """Returns the needs, the passed operands' names, and a None for each operand not passed."""
    names = NAMES[: len(flags) - 2]  # after the call and eps
    absent = len(NAMES) - len(names)
    return needs_from(flags + (False,) * absent), names, (None,) * absent


class FusedNorm(torch.autograd.Function):
    """The autograd function for any eager call. Returns the output, and the sum or None."""

    @staticmethod
    def forward(ctx: Any, call: Call, eps: float, *tensors: Any) -> tuple[Tensor, Tensor | None]:
        operands, statistics = Operands(*tensors), call.new_statistics()
        total = None if operands.residual is None else call.new_sum()
        output = call.forward(operands, eps, statistics, total)
        _save(ctx, operands, total, statistics, (call.num_groups, eps, call.activation), call.form)
        return output, total

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return _differentiate(ctx, *gradients)


class NormOfSum(FusedNorm):
    """For an input that is a sum already, with ``add`` in it. Returns the output and that sum."""

    @staticmethod
    def forward(ctx: Any, call: Call, eps: float, *tensors: Any) -> tuple[Tensor, Tensor]:
        operands, statistics = Operands(*tensors), call.new_statistics()
        output = call.forward(operands._replace(add=None), eps, statistics)
        total, options = operands.input.detach(), (call.num_groups, eps, call.activation)
        _save(ctx, operands._replace(residual=total), total, statistics, options, call.form)
        return output, total


apply_to_sum: Callable[..., tuple[Tensor, Tensor]] = compat.direct_apply(NormOfSum)
apply_eagerly: Callable[..., Tensor] = compat.direct_apply(FusedGroupNorm)
apply_any_eagerly: Callable[..., tuple[Tensor, Tensor | None]] = compat.direct_apply(FusedNorm)


def _save(
    ctx: Any, operands: Operands, total: Any, statistics: Tensor, options: Any, form: Form
) -> None:
    summands = None
    if operands.residual is not None:
        summands = operands.input.dtype, operands.residual.dtype, total.dtype
        operands = operands._replace(input=total, residual=None)
    ctx.described = options, form, summands
    ctx.save_for_backward(statistics, *operands)
    ctx.set_materialize_grads(False)


def _save_for_op(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    num_groups, eps, activation, _, form, operands = ops.ForwardArguments.parse(inputs)
    _, total, statistics = output
    _save(ctx, operands, total, statistics, (num_groups, eps, activation), form)
    ctx.mark_non_differentiable(statistics, *[total] * (operands.residual is None))


def _differentiate(
    ctx: Any, grad_output: Tensor | None, grad_sum: Tensor | None, *_: object
) -> tuple[Tensor | None, ...]:
    saved, flags, (options, form, summands) = ctx.saved_tensors, ctx.needs_input_grad, ctx.described
    statistics, operands = saved[0], saved[1:]
    needs, sources, other_dtype = _needs_of_sum(needs_from(flags), summands)
    summed = summands and Summed(grad_sum, other_dtype)

    if grad_output is not None:
        if form.pad:
            grad_output = reference.unpadded_gradient(grad_output, form)
        unpadded = None if form.norm == GROUP else form.without_padding()
        gradients = _gradients(grad_output, operands, statistics, options, needs, unpadded, summed)
    elif summed is not None and grad_sum is not None:
        only_sum = Operands(*operands), needs & BEFORE_NORM, summed._replace(gradient=None)
        gradients = reference.second_sweep(grad_sum, *only_sum)
    else:
        gradients = {}
    return for_autograd(gradients, flags, sources)


@functools.cache
def _needs_of_sum(
    needs: Needs, summands: tuple[torch.dtype, ...] | None
) -> tuple[Needs, tuple[str, ...], Any]:
    """Maps the gradients of the input and the residual onto their sum's, as ``Summed`` names them.

    ``summands`` has the dtypes of the input, residual and sum. Returns what to ask backward for,
    each operand's key in its result, and ``Summed.other_dtype``.
    """
    if summands is None:
        return needs, NAMES, None
    input, residual, total = summands
    dtypes = {"input": input, "residual": residual}
    sources = {name: "input" if dtype == total else "residual" for name, dtype in dtypes.items()}
    in_order = tuple(sources.get(name, name) if name in needs else "" for name in NAMES)
    return frozenset(filter(None, in_order)), in_order, residual if input == total else input


def _gradients(
    grad_output: Tensor,
    operands: InOrder,
    statistics: Tensor,
    options: Any,
    needs: Needs,
    form: Form | None = None,
    summed: Summed | None = None,
) -> Gradients:
    num_groups, eps, activation = options
    grad_sum = None if summed is None else summed.gradient
    if (
        context.is_plain_eager()
        and context.is_plain_gradient(grad_output)
        and (grad_sum is None or context.is_plain_gradient(grad_sum))
        and type(operands[INPUT]) in context.PLAIN_TYPES
        # Looked up anew: saved-tensor hooks may hand back other strides than forward saw.
        and (call := look_up(operands, num_groups, activation, grad_output.dtype, True, form))
    ):
        return call.backward(grad_output, operands, eps, statistics, needs, summed)
    if context.needs_differentiable_backward(grad_output) or (
        grad_sum is not None and context.needs_differentiable_backward(grad_sum)
    ):
        module, norm = reference.of_norm(form or PLAIN, num_groups)
        arguments = Operands(*operands), norm, eps, activation, needs, summed
        gradients: Gradients = module.backward(grad_output, *arguments)
        return gradients
    wanted = [name in needs for name in NAMES]
    results = ops.backward_op(
        *(num_groups, eps, *activation, (form or PLAIN).norm),
        *(grad_output, *(summed or (None, None)), statistics, wanted, *operands),
    )
    return dict(zip(itertools.compress(NAMES, wanted), results, strict=True))


def _differentiate_op(ctx: Any, *gradients: Tensor | None) -> tuple[Any, ...]:
    """The registered op's backward. A list argument, even an empty one, must get a list back."""
    results = _differentiate(ctx, *gradients)
    return tuple(
        [None] * len(flag) if isinstance(flag, list) else result
        for flag, result in zip(ctx.needs_input_grad, results, strict=True)
    )


torch.library.register_autograd(
    ops.forward_op, _differentiate_op, setup_context=_save_for_op, lib=ops.library
)
