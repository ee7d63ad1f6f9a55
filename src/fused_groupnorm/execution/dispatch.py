"""Runs a pass on real tensors: with a kernel, or with PyTorch's ops if no kernel can be had."""

import functools
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from .. import compat, reference
from ..planner.constants import STATISTICS_NUMBERS
from ..runtime import devices
from ..runtime.call import KernelCall
from ..runtime.errors import KernelError, is_strict
from ..runtime.memory import allocator
from ..spec.activations import Activation, checked_activation
from ..spec.dtypes import real_dtype
from ..spec.layout import dense_strides, spatial_terms
from ..spec.operands import Gradients, InOrder, Needs, Operands, Picker, given, picker
from ..spec.validation import checked_out_dtype
from . import context
from .cpu import CpuCall

_CALLS_REMEMBERED = 2048
_RECENT_PER_OUTLINE = 8

# The places of the absent operands, what picks the others, a test of those, and the call.
_Recent = tuple[list[int], Picker, Callable[..., bool], "Call"]

_calls: dict[tuple[object, ...], "Call"] = {}
_recent: dict[tuple[object, ...], tuple[_Recent, ...]] = {}
_warned: set[str] = set()


class Call:
    """The checked arguments of a call, less their values, and how it runs."""

    __slots__ = (
        "activation",
        "failure",
        "has_per_channel_terms",
        "is_for_kernels",
        "kernels",
        "new_statistics",
        "num_groups",
        "on_cpu",
        "out_dtype",
    )

    def __init__(
        self, operands: Operands, num_groups: int, activation: Activation, out_dtype: torch.dtype
    ) -> None:
        input = operands.input
        self.num_groups = num_groups
        self.activation = activation
        self.out_dtype = out_dtype
        # Neither pass may be run without this.
        self.has_per_channel_terms = not spatial_terms(operands)
        self.new_statistics = functools.partial(
            allocator(input.device), *statistics_layout(input, num_groups)
        )
        self.failure: KernelError | None = None  # remembered, as a compilation is slow to fail
        self.kernels: KernelCall | None = None
        # Stays true if they fail: a checkpoint must save the same tensors when it runs again.
        self.is_for_kernels = devices.has_kernels(input.device) and input.numel() > 0
        if self.is_for_kernels and self.has_per_channel_terms:
            self.kernels = KernelCall(operands, num_groups, activation, out_dtype)
        self.on_cpu: CpuCall | None = None
        is_for_cpu = input.is_cpu and input.numel() > 0 and operands.factor is None
        if is_for_cpu and not self.is_for_kernels:
            self.on_cpu = CpuCall(input, num_groups, activation, out_dtype)

    def forward(self, operands: InOrder, eps: float, statistics: Tensor | None = None) -> Tensor:
        """The output. Fills ``statistics`` if it is given."""
        if self.kernels is not None:
            try:
                return self.kernels.forward(operands, eps, statistics)
            except KernelError as error:
                self.give_up(error)
        operands = Operands(*operands)
        output = reference.forward(operands, self.num_groups, eps, self.activation, self.out_dtype)
        if statistics is None or output.numel() == 0:
            return output
        statistics.copy_(reference.statistics(operands, self.num_groups, eps))
        return output.clone()  # autograd forbids in-place ops on a view that a function returns

    def backward(
        self,
        grad_output: Tensor,
        operands: InOrder,
        eps: float,
        statistics: Tensor,
        needs: Needs,
    ) -> Gradients:
        if self.kernels is not None:
            try:
                return self.kernels.backward(grad_output, operands, statistics, needs)
            except KernelError as error:
                self.give_up(error)
        return reference.backward(
            grad_output, Operands(*operands), self.num_groups, eps, self.activation, needs
        )

    def give_up(self, error: KernelError) -> None:
        if is_strict():
            raise error
        self.kernels, self.failure = None, error
        if str(error) not in _warned:
            _warned.add(str(error))
            warnings.warn(
                f"fused_groupnorm is using PyTorch's slower ops, because {error}.",
                RuntimeWarning,
                stacklevel=5,
            )


def look_up(
    operands: InOrder,
    num_groups: int,
    activation: tuple[str | None, float],
    out_dtype: torch.dtype | None,
    autocast: bool,
) -> Call | None:
    """Checks and plans once per signature, and tries recent calls before spelling that out.

    The input must be a plain tensor. Returns None if another operand is not.
    """
    try:
        outline = operands[0].shape, num_groups, activation, out_dtype, autocast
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
        call = _look_up_in_full(Operands(*operands), num_groups, activation, out_dtype, autocast)
    except (RuntimeError, TypeError):  # maybe a tensor without strides, or an unhashable argument
        checked_activation(*activation)
        checked_out_dtype(Operands(*operands), num_groups, out_dtype, autocast)
        raise
    absent = [place for place, operand in enumerate(operands) if operand is None]
    pick = picker(tuple(given(Operands(*operands))))
    newest = absent, pick, compat.matcher(pick(operands)), call
    _recent[outline] = newest, *recent[: _RECENT_PER_OUTLINE - 1]
    return call


def look_up_checked(
    operands: InOrder, num_groups: int, activation: tuple[str | None, float], out_dtype: torch.dtype
) -> Call:
    """For arguments that were checked before: autocast's rules admit whatever passed then."""
    options = num_groups, activation, out_dtype, True
    call = look_up(operands, *options) if type(operands[0]) in context.PLAIN_TYPES else None
    return call or _look_up_in_full(Operands(*operands), *options)


def look_up_part(
    operands: Operands, num_groups: int, activation: Activation, out_dtype: torch.dtype
) -> Call:
    """Like ``look_up_checked``, for what may be a part of a tensor, and too small for a whole."""
    if operands.input.numel() <= num_groups:
        return Call(operands, num_groups, activation, out_dtype)
    return look_up_checked(operands, num_groups, activation, out_dtype)


def _look_up_in_full(
    operands: Operands,
    num_groups: int,
    activation: tuple[str | None, float],
    out_dtype: torch.dtype | None,
    autocast: bool,
) -> Call:
    """The key holds all that checking and planning look at."""
    signatures = (
        t is not None and (t.layout, t.shape, t.stride(), t.dtype, t.device, t.is_neg())
        for t in operands
    )
    key = *signatures, num_groups, activation, out_dtype, autocast
    call = _calls.get(key)
    if call is None:
        out_dtype = checked_out_dtype(operands, num_groups, out_dtype, autocast)
        if len(_calls) >= _CALLS_REMEMBERED:
            forget_calls()
        call = _calls[key] = Call(operands, num_groups, checked_activation(*activation), out_dtype)
    return call


def forget_calls() -> None:
    _calls.clear()
    _recent.clear()


def statistics_layout(
    input: Tensor, num_groups: int
) -> tuple[tuple[int, ...], tuple[int, ...], torch.dtype]:
    """The shape, strides and dtype of what forward saves."""
    shape = input.shape[0], num_groups, STATISTICS_NUMBERS
    return shape, dense_strides(shape), real_dtype(input)
