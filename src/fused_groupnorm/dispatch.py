"""Runs a pass on real tensors: with a kernel, or with PyTorch's ops if no kernel can be had."""

import functools
import os
import warnings

import torch
from torch import Tensor

from . import reference
from .cuda import devices
from .cuda.call import KernelCall
from .cuda.errors import KernelError
from .cuda.memory import allocator
from .validation import checked_out_dtype

_CALLS_REMEMBERED = 2048

_calls: dict[tuple[object, ...], "Call"] = {}
_warned: set[str] = set()


class Call:
    """The checked arguments of a call, less their values, and how it runs."""

    __slots__ = (
        "failure",
        "is_for_kernels",
        "kernels",
        "new_statistics",
        "num_groups",
        "out_dtype",
    )

    def __init__(
        self,
        input: Tensor,
        num_groups: int,
        weight: Tensor | None,
        bias: Tensor | None,
        out_dtype: torch.dtype,
    ) -> None:
        self.num_groups = num_groups
        self.out_dtype = out_dtype
        self.new_statistics = functools.partial(
            allocator(input.device), *statistics_layout(input, num_groups)
        )
        self.failure: KernelError | None = None  # remembered, as a compilation is slow to fail
        self.kernels: KernelCall | None = None
        # Stays true if they fail: a checkpoint must save the same tensors when it runs again.
        self.is_for_kernels = devices.has_kernels(input.device) and input.numel() > 0
        if self.is_for_kernels:
            self.kernels = KernelCall(input, num_groups, weight, bias, out_dtype)

    def forward(
        self,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float,
        statistics: Tensor | None = None,
    ) -> Tensor:
        """The output. Fills ``statistics`` if it is given."""
        if self.kernels is not None:
            try:
                return self.kernels.forward(input, weight, bias, eps, statistics)
            except KernelError as error:
                self.give_up(error)
        output = reference.forward(input, self.num_groups, weight, bias, eps, self.out_dtype)
        if statistics is None or input.numel() == 0:
            return output
        statistics.copy_(reference.statistics(input, self.num_groups, eps))
        return output.clone()  # autograd forbids in-place ops on a view that a function returns

    def backward(
        self,
        grad_output: Tensor,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float,
        statistics: Tensor,
        needs: tuple[bool, bool, bool],
    ) -> reference.Gradients:
        if self.kernels is not None:
            try:
                return self.kernels.backward(grad_output, input, weight, bias, statistics, needs)
            except KernelError as error:
                self.give_up(error)
        return reference.backward(grad_output, input, self.num_groups, weight, bias, eps, needs)

    def give_up(self, error: KernelError) -> None:
        if os.environ.get("FUSED_GROUPNORM_STRICT", "") not in ("", "0"):
            raise error
        self.kernels, self.failure = None, error
        if str(error) not in _warned:
            _warned.add(str(error))
            warnings.warn(
                f"fused_groupnorm is using PyTorch's slower ops, because {error}.",
                RuntimeWarning,
                stacklevel=4,
            )


def look_up(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
    autocast: bool,
) -> Call:
    """Checks and plans once per signature. The key holds all that either step looks at."""
    try:
        key = (
            input.shape,
            input.stride(),
            input.dtype,
            input.device,
            input.layout,
            input.is_neg(),
            num_groups,
            out_dtype,
            autocast,
            weight is not None
            and (weight.shape, weight.stride(), weight.dtype, weight.device, weight.is_neg()),
            bias is not None
            and (bias.shape, bias.stride(), bias.dtype, bias.device, bias.is_neg()),
        )
        call = _calls.get(key)
    except (RuntimeError, TypeError):  # a tensor without strides, or an unhashable out_dtype
        checked_out_dtype(input, num_groups, weight, bias, out_dtype, autocast)
        raise
    if call is None:
        out_dtype = checked_out_dtype(input, num_groups, weight, bias, out_dtype, autocast)
        if len(_calls) >= _CALLS_REMEMBERED:
            _calls.clear()
        call = _calls[key] = Call(input, num_groups, weight, bias, out_dtype)
    return call


def statistics_layout(
    input: Tensor, num_groups: int
) -> tuple[tuple[int, ...], tuple[int, ...], torch.dtype]:
    """The shape, strides and dtype of what forward saves."""
    real = torch.float64 if input.dtype == torch.float64 else torch.float32
    return (input.shape[0], num_groups, 3), (3 * num_groups, 3, 1), real
