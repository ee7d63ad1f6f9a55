"""The two ways into autograd: a registered op, and a cheaper function for plain eager calls.

The ops in ``torch.ops.fused_groupnorm`` are private, and take arguments that were already checked.
Each function here takes the operands last, so that a new operand changes nothing in this file.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import compat, reference
from ..spec.activations import Activation
from ..spec.layout import output_format
from ..spec.operands import NAMES, Gradients, Operands, for_autograd, needs_from
from . import context
from .dispatch import Call, look_up, look_up_checked, statistics_layout

_library = torch.library.Library("fused_groupnorm", "DEF")
_TAGS = compat.KEEPS_STRIDES_TAG, torch.Tag.pt2_compliant_tag  # the output follows the strides
_OPTIONS = "int num_groups, float eps, str? activation, float negative_slope"
_OPERANDS = ", ".join(f"Tensor{'?' * (name in Operands._field_defaults)} {name}" for name in NAMES)
_FORWARD = f"({_OPTIONS}, ScalarType out_dtype, {_OPERANDS})"
_BACKWARD = f"({_OPTIONS}, Tensor grad_output, Tensor statistics, bool[] needs, {_OPERANDS})"
_library.define(f"forward{_FORWARD} -> (Tensor, Tensor)", tags=_TAGS)
# For calls that need no gradient. It has neither statistics nor a Python layer for autograd.
_library.define(f"infer{_FORWARD} -> Tensor", tags=_TAGS)
# Returns the gradients that are needed, in the operands' order: an op cannot return None.
_library.define(f"backward{_BACKWARD} -> Tensor[]", tags=_TAGS)
infer_op = torch.ops.fused_groupnorm.infer.default
forward_op = torch.ops.fused_groupnorm.forward.default
backward_op = torch.ops.fused_groupnorm.backward.default


def _infer(
    num_groups: int, eps: float, name: str | None, slope: float, dtype: torch.dtype, *operands: Any
) -> Tensor:
    return look_up_checked(operands, num_groups, (name, slope), dtype).forward(operands, eps)


def _forward(
    num_groups: int, eps: float, name: str | None, slope: float, dtype: torch.dtype, *operands: Any
) -> tuple[Tensor, Tensor]:
    call = look_up_checked(operands, num_groups, (name, slope), dtype)
    statistics = call.new_statistics()
    return call.forward(operands, eps, statistics), statistics


def _backward(
    num_groups: int,
    eps: float,
    name: str | None,
    slope: float,
    grad_output: Tensor,
    statistics: Tensor,
    needs: list[bool],
    *operands: Any,
) -> list[Tensor]:
    call = look_up_checked(operands, num_groups, (name, slope), grad_output.dtype)
    gradients = call.backward(grad_output, operands, eps, statistics, needs_from(tuple(needs)))
    return [gradients[name] for name in NAMES if name in gradients]


def _by_name(schema: str, arguments: tuple[Any, ...]) -> dict[str, Any]:
    names = (argument.split()[1] for argument in schema.strip("()").split(", "))
    return dict(zip(names, arguments, strict=True))


def _fake_infer(*arguments: Any) -> Tensor:
    named = _by_name(_FORWARD, arguments)
    input = named["input"]
    return torch.empty_like(input, dtype=named["out_dtype"], memory_format=output_format(input))


def _fake_forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    named = _by_name(_FORWARD, arguments)
    shape, strides, dtype = statistics_layout(named["input"], named["num_groups"])
    return _fake_infer(*arguments), named["input"].new_empty_strided(shape, strides, dtype=dtype)


def _fake_backward(*arguments: Any) -> list[Tensor]:
    named = _by_name(_BACKWARD, arguments)
    return [
        torch.empty_like(named[name], memory_format=output_format(named[name]))
        for name in itertools.compress(NAMES, named["needs"])
    ]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    num_groups, eps, name, negative_slope, _, *operands = inputs
    _, statistics = output
    ctx.save_for_backward(statistics, *operands)
    ctx.options = num_groups, eps, Activation(name, negative_slope)
    ctx.mark_non_differentiable(statistics)


def _differentiate(ctx: Any, grad_output: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    statistics, operands = saved[0], saved[1:]
    num_groups, eps, activation = ctx.options
    flags = ctx.needs_input_grad
    needs = needs_from(flags)
    gradients: Gradients
    if context.needs_differentiable_backward(grad_output):
        named = Operands(*operands)
        gradients = reference.backward(grad_output, named, num_groups, eps, activation, needs)
    elif (
        type(grad_output) is Tensor
        and type(operands[0]) in context.PLAIN_TYPES
        and context.is_plain_eager()
        # Looked up anew: saved-tensor hooks may hand back other strides than forward saw.
        and (call := look_up(operands, num_groups, activation, grad_output.dtype, True))
    ):
        gradients = call.backward(grad_output, operands, eps, statistics, needs)
    else:
        wanted = [name in needs for name in NAMES]
        results = backward_op(
            num_groups, eps, *activation, grad_output, statistics, wanted, *operands
        )
        gradients = dict(zip(itertools.compress(NAMES, wanted), results, strict=True))
    return for_autograd(gradients, flags)


_library.impl("infer", _infer, "CompositeExplicitAutograd")
_library.impl("forward", _forward, "CompositeExplicitAutograd")
_library.impl("backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake(infer_op, _fake_infer, lib=_library)
torch.library.register_fake(forward_op, _fake_forward, lib=_library)
torch.library.register_fake(backward_op, _fake_backward, lib=_library)
torch.library.register_autograd(forward_op, _differentiate, setup_context=_save, lib=_library)


def apply_registered(
    operands: Operands, num_groups: int, eps: float, activation: Activation, out_dtype: torch.dtype
) -> Tensor:
    arguments = num_groups, eps, *activation, out_dtype, *operands
    output: Tensor = (
        forward_op(*arguments)[0] if context.needs_graph(operands) else infer_op(*arguments)
    )
    return output


class FusedGroupNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, eps: float, *operands: Any) -> Tensor:
        statistics = call.new_statistics()
        ctx.save_for_backward(statistics, *operands)
        ctx.options = call.num_groups, eps, call.activation
        return call.forward(operands, eps, statistics)

    backward = staticmethod(_differentiate)


apply_eagerly: Callable[..., Tensor] = compat.direct_apply(FusedGroupNorm)
