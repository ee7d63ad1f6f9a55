"""Linear upsampling by two, as a rewritten graph calls it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ... import compat
from ...context import is_plain_eager, is_plain_gradient
from ...doubling import launch
from ...jit.errors import KernelError, recover
from .autograd_ops import reordered
from .copies import upsampled
from .orders import channels_last

MODES = {4: "bilinear", 5: "trilinear"}  # by rank


def doubled(input: Tensor, aligns_corners: bool, dtype: torch.dtype) -> Tensor:
    """``dtype`` is the result's, which autocast may widen."""
    if is_plain_eager() and type(input) is Tensor and launch.takes(input, dtype):
        try:
            return _double(input, aligns_corners, dtype)
        except KernelError as error:
            recover(error)
    return upsampled(input, **_options(input, aligns_corners))


def _options(input: Tensor, aligns_corners: bool) -> dict[str, Any]:
    mode = MODES[input.dim()]
    return {"size": None, "scale_factor": 2.0, "mode": mode, "align_corners": aligns_corners}


class _Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, aligns_corners: bool, dtype: torch.dtype) -> Tensor:
        ctx.described = input.shape, input.dtype, aligns_corners
        return launch.resampled(
            reordered(input, channels_last(input.dim())), dtype, aligns_corners, False
        )

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        shape, dtype, aligns_corners = ctx.described
        is_lazy = gradient.is_neg() or compat.may_have_no_memory(gradient)
        if is_plain_eager() and is_plain_gradient(gradient) and not is_lazy:
            try:
                dense = reordered(gradient, channels_last(len(shape)))
                return launch.resampled(dense, dtype, aligns_corners, True), None, None
            except KernelError as error:
                recover(error)
        op = getattr(torch.ops.aten, f"upsample_{MODES[len(shape)]}{len(shape) - 2}d_backward")
        return (
            op(gradient.contiguous(), gradient.shape[2:], shape, aligns_corners).to(dtype),
            None,
            None,
        )


_double: Callable[..., Tensor] = compat.direct_apply(_Double)
