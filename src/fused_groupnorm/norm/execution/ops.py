"""The registered ops, through which compilers, modes and tensor subclasses see a call.

The ops in ``torch.ops.fused_groupnorm`` are private, and take arguments that were already checked.
Each takes the operands last, so that a new operand changes nothing in this file.
"""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import compat
from ..spec.activations import Activation
from ..spec.dtypes import sum_dtype
from ..spec.form import Form
from ..spec.layout import gradient_format, output_format
from ..spec.operands import NAMES, Operands, Summed, needs_from
from .dispatch import Call, look_up_checked, statistics_layout

library = torch.library.Library("fused_groupnorm", "DEF")
_TAGS = compat.KEEPS_STRIDES_TAG, torch.Tag.pt2_compliant_tag  # the output follows the strides
_OPTIONS = "int num_groups, float eps, str? activation, float negative_slope, str norm"
_OPERANDS = ", ".join(f"Tensor{'?' * (name in Operands._field_defaults)} {name}" for name in NAMES)
_FORWARD = f"({_OPTIONS}, ScalarType out_dtype, SymInt[] pad, str pad_mode, {_OPERANDS})"
_GRADIENTS = "Tensor grad_output, Tensor? grad_sum, ScalarType? other_dtype"
_BACKWARD = f"({_OPTIONS}, {_GRADIENTS}, Tensor statistics, bool[] needs, {_OPERANDS})"
# Returns the output, the sum and the statistics. Without a residual the sum is empty.
library.define(f"forward{_FORWARD} -> (Tensor, Tensor, Tensor)", tags=_TAGS)
# For calls that need the output alone. It has no Python layer for autograd.
library.define(f"infer{_FORWARD} -> Tensor", tags=_TAGS)
# Returns the gradients that are needed, in the operands' order: an op cannot return None.
library.define(f"backward{_BACKWARD} -> Tensor[]", tags=_TAGS)
infer_op = torch.ops.fused_groupnorm.infer.default
forward_op = torch.ops.fused_groupnorm.forward.default
backward_op = torch.ops.fused_groupnorm.backward.default


class ForwardArguments(NamedTuple):
    num_groups: int
    eps: float
    activation: Activation
    out_dtype: torch.dtype
    form: Form
    operands: Operands

    @staticmethod
    def parse(arguments: tuple[Any, ...]) -> "ForwardArguments":
        num_groups, eps, name, slope, norm, out_dtype, pad, pad_mode, *operands = arguments
        options = Activation(name, slope), out_dtype, Form(tuple(pad), pad_mode, norm)
        return ForwardArguments(num_groups, eps, *options, Operands(*operands))

    def flat(self) -> tuple[Any, ...]:
        num_groups, eps, activation, out_dtype, (pad, pad_mode, norm), operands = self
        return num_groups, eps, *activation, norm, out_dtype, list(pad), pad_mode, *operands

    def call(self) -> Call:
        num_groups, _, activation, out_dtype, form, operands = self
        return look_up_checked(operands, num_groups, activation, out_dtype, form)


def _infer(*arguments: Any) -> Tensor:
    given = ForwardArguments.parse(arguments)
    return given.call().forward(given.operands, given.eps)


def _forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    given = ForwardArguments.parse(arguments)
    call, total = given.call(), _new_sum(given.operands)
    statistics = call.new_statistics()
    return call.forward(given.operands, given.eps, statistics, total), total, statistics


def _backward(*arguments: Any) -> list[Tensor]:
    num_groups, eps, name, slope, norm, grad_output, grad_sum, other_dtype, *rest = arguments
    statistics, needs, *operands = rest
    options = num_groups, (name, slope), grad_output.dtype, Form(norm=norm)
    call = look_up_checked(tuple(operands), *options)
    summed = None if other_dtype is None else Summed(grad_sum, other_dtype)
    wanted = needs_from(tuple(needs))
    gradients = call.backward(grad_output, tuple(operands), eps, statistics, wanted, summed)
    results: list[Tensor] = []
    for gradient in (gradients[name] for name in NAMES if name in gradients):
        is_repeated = any(gradient.data_ptr() == result.data_ptr() for result in results)
        results.append(gradient.clone() if is_repeated else gradient)  # results may not alias
    return results


def _empty(
    input: Tensor, shape: Any, dtype: torch.dtype, memory_format: torch.memory_format | None = None
) -> Tensor:
    memory_format = memory_format or output_format(input)
    return torch.empty(shape, dtype=dtype, device=input.device, memory_format=memory_format)


def _new_sum(operands: Operands) -> Tensor:
    input, residual = operands.input, operands.residual
    if residual is None:
        return input.new_empty((0,))
    return _empty(input, input.shape, sum_dtype(input, residual))


def _fake_infer(*arguments: Any) -> Tensor:
    given = ForwardArguments.parse(arguments)
    input = given.operands.input
    return _empty(input, given.form.padded(input.shape), given.out_dtype)


def _fake_forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    given = ForwardArguments.parse(arguments)
    shape, strides, dtype = statistics_layout(given.operands, given.num_groups, given.form)
    statistics = given.operands.input.new_empty_strided(shape, strides, dtype=dtype)
    return _fake_infer(*arguments), _new_sum(given.operands), statistics


def _fake_backward(*arguments: Any) -> list[Tensor]:
    *_, other_dtype, _, needs = arguments[: -len(NAMES)]
    operands = Operands(*arguments[-len(NAMES) :])
    input, results = operands.input, []
    for name in itertools.compress(NAMES, needs):
        like = input if name == "residual" else getattr(operands, name)
        dtype = other_dtype if name == "residual" else like.dtype
        results.append(_empty(input, like.shape, dtype, gradient_format(like, input)))
    return results


library.impl("infer", _infer, "CompositeExplicitAutograd")
library.impl("forward", _forward, "CompositeExplicitAutograd")
library.impl("backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake(infer_op, _fake_infer, lib=library)
torch.library.register_fake(forward_op, _fake_forward, lib=library)
torch.library.register_fake(backward_op, _fake_backward, lib=library)
