"""Runs a pass on real tensors: with a kernel, or with PyTorch's ops if none is available."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from ... import compat, context
from ...jit import devices
from ...jit.allocation import allocator
from ...jit.errors import KernelError, recover
from .. import reference
from ..launching import trials
from ..launching.call import KernelCall
from ..planner.constants import STATISTICS_NUMBERS
from ..spec.activations import Activation, checked_activation
from ..spec.dtypes import real_dtype
from ..spec.form import GROUP, PLAIN, Form, kernels_can_pad
from ..spec.layout import dense_strides, kernels_take_terms, output_format, spatial_terms
from ..spec.operands import (
    INPUT,
    NAMES,
    Gradients,
    InOrder,
    Needs,
    Operands,
    Picker,
    Summed,
    given,
    picker,
)
from ..spec.validation import checked_out_dtype
from .cpu import CpuCall

_CALLS_REMEMBERED = 2048
_RECENT_PER_OUTLINE = 8

# The absent operands' indices, a picker of the others, a test that those match, and the call.
_Recent = tuple[list[int], Picker, Callable[..., bool], "Call"]

_calls: dict[tuple[object, ...], "Call"] = {}
_recent: dict[tuple[object, ...], tuple[_Recent, ...]] = {}


class Call:
    """Runs calls of one checked signature: the same options, shapes, strides and dtypes."""

    __slots__ = (
        "activation",
        "failure",
        "form",
        "has_per_channel_terms",
        "is_for_kernels",
        "kernels",
        "new_statistics",
        "new_sum",
        "num_groups",
        "on_cpu",
        "operand_count",
        "out_dtype",
        "requires_grad",
    )

    def __init__(
        self,
        operands: Operands,
        num_groups: int,
        activation: Activation,
        out_dtype: torch.dtype,
        form: Form = PLAIN,
    ) -> None:
        input = operands.input
        self.num_groups = num_groups
        self.activation = activation
        self.out_dtype = out_dtype
        self.form = form
        tensors = given(operands)
        self.operand_count = 1 + max(map(NAMES.index, tensors))  # the later ones are absent
        self.requires_grad = any(operand.requires_grad for operand in tensors.values())
        self.has_per_channel_terms = not spatial_terms(operands)
        self.new_statistics = functools.partial(
            allocator(input.device), *statistics_layout(operands, num_groups, form)
        )
        self.failure: KernelError | None = None  # remembered, as a compilation is slow to fail
        self.kernels: KernelCall | None = None
        # Stays true if the kernels fail: a checkpoint must save the same tensors when it reruns.
        self.is_for_kernels = input.numel() > 0 and is_for_kernels(operands, form)
        if self.is_for_kernels:
            kind = trials.TuningCall if trials.open_blocks else KernelCall
            self.kernels = kind(operands, num_groups, activation, out_dtype, form)
            self.new_sum = self.kernels.new_sum
        self.on_cpu: CpuCall | None = None
        is_for_cpu = (
            input.is_cpu and input.numel() > 0 and tensors.keys().isdisjoint(("factor", "slope"))
        )
        if is_for_cpu and not self.is_for_kernels:
            self.on_cpu = CpuCall(input, num_groups, activation, out_dtype)

    def forward(
        self,
        operands: InOrder,
        eps: float,
        statistics: Tensor | None = None,
        total: Tensor | None = None,
    ) -> Tensor:
        """Returns the output. Fills ``statistics``, and ``total`` with the sum, if given."""
        if self.kernels is not None:
            try:
                return self.kernels.forward(operands, eps, statistics, None, total)
            except KernelError as error:
                self.give_up(error)
        operands, form = Operands(*operands), self.form
        memory_format = output_format(operands.input)
        if operands.residual is not None:
            operands = reference.after_sum(operands)
            if total is not None:
                total.copy_(operands.input)
        module, norm = reference.of_norm(form, self.num_groups)
        output: Tensor = module.forward(operands, norm, eps, self.activation, self.out_dtype)
        if form.pad:
            output = reference.padded(output, list(form.pad), form.pad_mode)
            output = reference.in_format(output, memory_format)
        if statistics is None or output.numel() == 0:
            return output
        statistics.copy_(module.statistics(operands, norm, eps))
        return output.clone()  # autograd forbids in-place ops on a view that a function returns

    def backward(
        self,
        grad_output: Tensor,
        operands: InOrder,
        eps: float,
        statistics: Tensor,
        needs: Needs,
        summed: Summed | None = None,
    ) -> Gradients:
        """Returns the gradients in ``needs``. ``grad_output`` must have its padding removed."""
        if self.kernels is not None:
            try:
                return self.kernels.backward(
                    grad_output, operands, statistics, needs, summed=summed
                )
            except KernelError as error:
                self.give_up(error)
        module, norm = reference.of_norm(self.form, self.num_groups)
        gradients: Gradients = module.backward(
            grad_output, Operands(*operands), norm, eps, self.activation, needs, summed
        )
        return gradients

    def give_up(self, error: KernelError) -> None:
        recover(error)
        self.kernels, self.failure = None, error


def is_for_kernels(operands: Operands, form: Form) -> bool:
    """Whether one kernel does all of the call."""
    input = operands.input
    return (
        devices.is_nvidia(input.device)
        and kernels_take_terms(operands)
        and kernels_can_pad(form, input.shape)
    )


def look_up(
    operands: InOrder,
    num_groups: int,
    activation: tuple[str | None, float],
    out_dtype: torch.dtype | None,
    autocast: bool,
    form: Form | None = None,
) -> Call | None:
    """Returns the cached ``Call`` for these arguments, or checks them and makes a new one.

    The input must be a plain tensor. Returns None if another operand is not. A ``form`` of None is
    the plain one, and faster to hash.
    """
    try:
        outline = operands[INPUT].shape, num_groups, activation, out_dtype, autocast, form
        recent = _recent.get(outline, ())
        for absent, pick, matches, call in recent:
            for place in absent:
                if operands[place] is not None:
                    break
            else:
                if matches(*pick(operands)):
                    return call
        if not context.are_plain(operands):
            return None
        operands = Operands(*operands)
        call = _look_up_in_full(operands, *outline[1:])
    except (RuntimeError, TypeError):  # maybe a tensor without strides, or an unhashable argument
        checked_activation(*activation)
        checked_out_dtype(Operands(*operands), num_groups, out_dtype, autocast, form=form or PLAIN)
        raise
    absent = [place for place, operand in enumerate(operands) if operand is None]
    pick = picker(tuple(given(operands)))
    newest = absent, pick, compat.matcher(pick(operands)), call
    _recent[outline] = newest, *recent[: _RECENT_PER_OUTLINE - 1]
    return call


def look_up_checked(
    operands: InOrder,
    num_groups: int,
    activation: tuple[str | None, float],
    out_dtype: torch.dtype,
    form: Form | None = None,
) -> Call:
    """``look_up`` for checked arguments. It assumes autocast, whose dtype rules are the loosest."""
    options = num_groups, activation, out_dtype, True, form
    call = look_up(operands, *options) if type(operands[INPUT]) in context.PLAIN_TYPES else None
    return call or _look_up_in_full(Operands(*operands), *options)


def look_up_part(
    operands: Operands,
    num_groups: int,
    activation: Activation,
    out_dtype: torch.dtype,
    form: Form = PLAIN,
) -> Call:
    """Like ``look_up_checked``, but also takes a shard too small to be valid as a whole tensor."""
    if operands.input.numel() <= num_groups:
        return Call(operands, num_groups, activation, out_dtype, form)
    return look_up_checked(operands, num_groups, activation, out_dtype, form)


def _look_up_in_full(
    operands: Operands,
    num_groups: int,
    activation: tuple[str | None, float],
    out_dtype: torch.dtype | None,
    autocast: bool,
    form: Form | None,
) -> Call:
    """Finds or makes the ``Call``, by a key of everything that checking and planning depend on."""
    signatures = (
        t is not None
        and (t.layout, t.shape, t.stride(), t.dtype, t.device, t.is_neg(), t.requires_grad)
        for t in operands
    )
    form = form or PLAIN
    key = *signatures, num_groups, activation, out_dtype, autocast, form
    call = _calls.get(key)
    if call is None:
        out_dtype = checked_out_dtype(operands, num_groups, out_dtype, autocast, form=form)
        if len(_calls) >= _CALLS_REMEMBERED:
            forget_calls()
        call = _calls[key] = Call(
            operands, num_groups, checked_activation(*activation), out_dtype, form
        )
    return call


def forget_calls() -> None:
    _calls.clear()
    _recent.clear()


def statistics_layout(
    operands: Operands, num_groups: int, form: Form
) -> tuple[tuple[int, ...], tuple[int, ...], torch.dtype]:
    """The shape, strides and dtype of what forward saves."""
    input, residual = operands.input, operands.residual
    shape: tuple[int, ...] = input.shape[0], num_groups, STATISTICS_NUMBERS
    if form.norm != GROUP:
        shape = input.shape[0], math.prod(input.shape[2:])
    wider = residual if residual is not None and residual.dtype == torch.float64 else input
    return shape, dense_strides(shape), real_dtype(wider)
