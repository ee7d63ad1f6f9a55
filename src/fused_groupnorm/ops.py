"""The two ways into autograd: a registered op, and a cheaper function for plain eager calls.

The ops in ``torch.ops.fused_groupnorm`` are private, and take arguments that were already checked.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import context, reference
from .dispatch import Call, look_up, statistics_layout
from .layout import output_format

_library = torch.library.Library("fused_groupnorm", "DEF")
_TAGS = (torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag)  # the layout follows strides
_library.define(
    "forward(Tensor input, Tensor? weight, Tensor? bias, int num_groups, float eps, "
    "ScalarType out_dtype) -> (Tensor, Tensor)",
    tags=_TAGS,
)
_library.define(
    "backward(Tensor grad_output, Tensor input, Tensor? weight, Tensor? bias, Tensor statistics, "
    "int num_groups, float eps, bool[3] needs) -> Tensor[]",
    tags=_TAGS,
)
forward_op = torch.ops.fused_groupnorm.forward.default
backward_op = torch.ops.fused_groupnorm.backward.default


def _checked_call(
    input: Tensor, num_groups: int, weight: Tensor | None, bias: Tensor | None, dtype: torch.dtype
) -> Call:
    # As under autocast, which admits every mix of dtypes that may have come this far.
    return look_up(input, num_groups, weight, bias, dtype, True)


def _forward(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    num_groups: int,
    eps: float,
    out_dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    call = _checked_call(input, num_groups, weight, bias, out_dtype)
    statistics = call.new_statistics()
    return call.forward(input, weight, bias, eps, statistics), statistics


def _fake_forward(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    num_groups: int,
    eps: float,
    out_dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    output = torch.empty_like(input, dtype=out_dtype, memory_format=output_format(input))
    shape, strides, dtype = statistics_layout(input, num_groups)
    return output, input.new_empty_strided(shape, strides, dtype=dtype)


def _backward(
    grad_output: Tensor,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    statistics: Tensor,
    num_groups: int,
    eps: float,
    needs: Sequence[bool],
) -> list[Tensor]:
    """The gradients that are needed, and no others: an op cannot return None."""
    call = _checked_call(input, num_groups, weight, bias, grad_output.dtype)
    mask = needs[0], needs[1], needs[2]
    gradients = call.backward(grad_output, input, weight, bias, eps, statistics, mask)
    return [gradient for gradient in gradients if gradient is not None]


def _fake_backward(
    grad_output: Tensor,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    statistics: Tensor,
    num_groups: int,
    eps: float,
    needs: Sequence[bool],
) -> list[Tensor]:
    return [
        torch.empty_like(tensor, memory_format=output_format(tensor))
        for tensor, needed in zip((input, weight, bias), needs, strict=True)
        if needed and tensor is not None
    ]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    input, weight, bias, num_groups, eps, _ = inputs
    ctx.save_for_backward(input, weight, bias, output[1])
    ctx.numbers = num_groups, eps
    ctx.mark_non_differentiable(output[1])


def _differentiate(ctx: Any, grad_output: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    input, weight, bias, statistics = ctx.saved_tensors
    num_groups, eps = ctx.numbers
    needs = ctx.needs_input_grad[:3]
    gradients: Sequence[Tensor | None]
    if torch.is_grad_enabled() or context.is_batched(grad_output):
        gradients = reference.backward(grad_output, input, num_groups, weight, bias, eps, needs)
    elif (
        context.is_plain_eager()
        and context.are_plain(input, weight, bias)
        and type(grad_output) is Tensor
    ):
        # Looked up anew: saved-tensor hooks may hand back other strides than forward saw.
        call = _checked_call(input, num_groups, weight, bias, grad_output.dtype)
        gradients = call.backward(grad_output, input, weight, bias, eps, statistics, needs)
    elif context.is_transforming():
        gradients = reference.backward(grad_output, input, num_groups, weight, bias, eps, needs)
    else:
        results = iter(
            backward_op(grad_output, input, weight, bias, statistics, num_groups, eps, needs)
        )
        gradients = [next(results) if needed else None for needed in needs]
    return *gradients, None, None, None


_library.impl("forward", _forward, "CompositeExplicitAutograd")
_library.impl("backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake(forward_op, _fake_forward, lib=_library)
torch.library.register_fake(backward_op, _fake_backward, lib=_library)
torch.library.register_autograd(forward_op, _differentiate, setup_context=_save, lib=_library)


class FusedGroupNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        num_groups: int,
        eps: float,
        call: Call,
    ) -> Tensor:
        statistics = call.new_statistics()
        ctx.save_for_backward(input, weight, bias, statistics)
        ctx.numbers = num_groups, eps
        return call.forward(input, weight, bias, eps, statistics)

    backward = staticmethod(_differentiate)


# Function.apply spends microseconds on torch.func, which never comes this way.
apply_eagerly: Callable[..., Tensor] = super(torch.autograd.Function, FusedGroupNorm).apply
