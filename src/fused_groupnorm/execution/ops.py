"""The two ways into autograd: a registered op, and a cheaper function for plain eager calls.

The ops in ``torch.ops.fused_groupnorm`` are private, and take arguments that were already checked.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import reference
from ..spec.layout import output_format
from ..spec.operands import NAMES, Gradients, Operands
from . import context
from .dispatch import look_up_checked, statistics_layout

_library = torch.library.Library("fused_groupnorm", "DEF")
# The output's layout follows the input's strides. PyTorch 2.7 can only keep their order.
_KEEPS_STRIDES = getattr(torch.Tag, "needs_exact_strides", torch.Tag.needs_fixed_stride_order)
_TAGS = (_KEEPS_STRIDES, torch.Tag.pt2_compliant_tag)
_OPERANDS = "Tensor input, Tensor? weight, Tensor? bias, Tensor? add, Tensor? scale, Tensor? shift"
_OPTIONS = "int num_groups, float eps, str? activation"
_library.define(
    f"forward({_OPERANDS}, {_OPTIONS}, ScalarType out_dtype) -> (Tensor, Tensor)", tags=_TAGS
)
_library.define(
    f"backward({_OPERANDS}, {_OPTIONS}, Tensor grad_output, Tensor statistics, bool[] needs) "
    "-> Tensor[]",
    tags=_TAGS,
)
# For calls that need no gradient. It has neither statistics nor a Python layer for autograd.
_library.define(f"infer({_OPERANDS}, {_OPTIONS}, ScalarType out_dtype) -> Tensor", tags=_TAGS)
infer_op = torch.ops.fused_groupnorm.infer.default
forward_op = torch.ops.fused_groupnorm.forward.default
backward_op = torch.ops.fused_groupnorm.backward.default

_COUNT = len(NAMES)


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    operands, (num_groups, eps, activation, out_dtype) = arguments[:_COUNT], arguments[_COUNT:]
    call = look_up_checked(operands, num_groups, activation, out_dtype)
    statistics = call.new_statistics()
    return call.forward(operands, eps, statistics), statistics


def _fake_infer(input: Tensor, *arguments: Any) -> Tensor:
    return torch.empty_like(input, dtype=arguments[-1], memory_format=output_format(input))


def _fake_forward(input: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    *_, num_groups, _, _, _ = arguments
    shape, strides, dtype = statistics_layout(input, num_groups)
    return _fake_infer(input, *arguments), input.new_empty_strided(shape, strides, dtype=dtype)


def _infer(*arguments: Any) -> Tensor:
    operands, (num_groups, eps, activation, out_dtype) = arguments[:_COUNT], arguments[_COUNT:]
    return look_up_checked(operands, num_groups, activation, out_dtype).forward(operands, eps)


def _backward(*arguments: Any) -> list[Tensor]:
    """The gradients that are needed, and no others: an op cannot return None."""
    operands = arguments[:_COUNT]
    num_groups, eps, activation, grad_output, statistics, needs = arguments[_COUNT:]
    call = look_up_checked(operands, num_groups, activation, grad_output.dtype)
    gradients = call.backward(grad_output, operands, eps, statistics, needs)
    return [gradient for gradient in gradients if gradient is not None]


def _fake_backward(*arguments: Any) -> list[Tensor]:
    return [
        torch.empty_like(tensor, memory_format=output_format(tensor))
        for tensor, needed in zip(arguments[:_COUNT], arguments[-1], strict=True)
        if needed
    ]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:_COUNT], output[1])
    ctx.options = inputs[_COUNT:-1]
    ctx.mark_non_differentiable(output[1])


def _differentiate(ctx: Any, grad_output: Tensor, *_: Tensor) -> Gradients:
    saved = ctx.saved_tensors
    operands, statistics = saved[:_COUNT], saved[_COUNT]
    num_groups, eps, activation = ctx.options
    needs = ctx.needs_input_grad[:_COUNT]
    gradients: Sequence[Tensor | None]
    if context.needs_differentiable_backward(grad_output):
        gradients = reference.backward(grad_output, operands, num_groups, eps, activation, needs)
    elif context.is_plain_eager() and context.are_plain(operands) and type(grad_output) is Tensor:
        # Looked up anew: saved-tensor hooks may hand back other strides than forward saw.
        call = look_up_checked(operands, num_groups, activation, grad_output.dtype)
        gradients = call.backward(grad_output, operands, eps, statistics, needs)
    else:
        results = iter(backward_op(*operands, *ctx.options, grad_output, statistics, needs))
        gradients = [next(results) if needed else None for needed in needs]
    return *gradients, None, None, None, None


_library.impl("infer", _infer, "CompositeExplicitAutograd")
_library.impl("forward", _forward, "CompositeExplicitAutograd")
_library.impl("backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake(infer_op, _fake_infer, lib=_library)
torch.library.register_fake(forward_op, _fake_forward, lib=_library)
torch.library.register_fake(backward_op, _fake_backward, lib=_library)
torch.library.register_autograd(forward_op, _differentiate, setup_context=_save, lib=_library)


def apply_registered(operands: Operands, *options: Any) -> Tensor:
    needs_graph = any(operand is not None and operand.requires_grad for operand in operands)
    if needs_graph and torch.is_grad_enabled():
        results: list[Tensor] = forward_op(*operands, *options)
        return results[0]
    output: Tensor = infer_op(*operands, *options)
    return output


class FusedGroupNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        """Takes the operands, eps and their ``Call``."""
        operands, eps, call = arguments[:_COUNT], arguments[-2], arguments[-1]
        statistics = call.new_statistics()
        ctx.save_for_backward(*operands, statistics)
        ctx.options = call.num_groups, eps, call.activation
        output: Tensor = call.forward(operands, eps, statistics)
        return output

    backward = staticmethod(_differentiate)


# Function.apply spends microseconds on torch.func, which never comes this way.
apply_eagerly: Callable[..., Tensor] = super(torch.autograd.Function, FusedGroupNorm).apply
