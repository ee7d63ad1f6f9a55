"""Runs each stage on one part of a larger tensor: with a kernel, or else with PyTorch's ops.

Both give the same formats, so the parts of one tensor need not take the same path.
"""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from ... import context
from ...jit.errors import KernelError
from ..execution.dispatch import Call, look_up_part
from ..launching.call import KernelCall
from ..planner.constants import STATISTICS_NUMBERS, SUMS_NUMBERS
from ..planner.problem import Stage
from ..reference import shards
from ..spec.activations import Activation
from ..spec.operands import BEFORE_NORM, Gradients, Needs, Operands

_Result = TypeVar("_Result")


class ShardCall:
    """Runs the stages of a pass on one shard. Operands must be checked, and terms per channel."""

    def __init__(
        self, operands: Operands, num_groups: int, activation: Activation, out_dtype: torch.dtype
    ) -> None:
        self._operands = operands
        self._num_groups, self._activation, self._out_dtype = num_groups, activation, out_dtype
        self._call: Call | None = None  # stays None if PyTorch has to see each op
        if context.are_plain(operands) and not context.sees_every_op():
            self._call = look_up_part(operands, num_groups, activation, out_dtype)

    def moments(self) -> Tensor:
        """Returns this shard's moments, as ``[N, groups, 4]``."""
        return self._run(
            lambda kernels: kernels.moments(self._operands),
            lambda: shards.moments(self._operands, self._num_groups),
        )

    def forward(self, stack: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        """Returns the output and statistics, given a contiguous stack of all shards' moments."""

        def with_kernels(kernels: KernelCall) -> tuple[Tensor, Tensor]:
            statistics = stack.new_empty(*stack.shape[1:3], STATISTICS_NUMBERS)
            return kernels.forward(self._operands, eps, statistics, stack), statistics

        def with_ops() -> tuple[Tensor, Tensor]:
            statistics = shards.statistics(stack, eps)
            options = self._activation, self._out_dtype
            return shards.forward(self._operands, statistics, *options), statistics

        return self._run(with_kernels, with_ops)

    def backward(
        self,
        grad_output: Tensor,
        statistics: Tensor,
        needs: Needs,
        average: Callable[[Tensor], Tensor],
    ) -> Gradients:
        """Returns the gradients. Calls ``average`` once, to turn local sums into global means."""
        if type(grad_output) is not Tensor:
            self._call = None
        arguments = grad_output, self._operands, statistics
        early, late = needs - BEFORE_NORM, needs & BEFORE_NORM

        def sums_with_kernels(kernels: KernelCall) -> tuple[Tensor, Gradients]:
            sums = statistics.new_empty(1, *statistics.shape[:2], SUMS_NUMBERS)
            return sums, kernels.backward(*arguments, early, Stage.REDUCE, sums)

        sums, first = self._run(
            sums_with_kernels,
            lambda: shards.backward_sums(*arguments, self._activation, early),
        )
        means = average(sums)
        if not late:
            return first
        second = self._run(
            lambda kernels: kernels.backward(*arguments, late, Stage.APPLY, means),
            lambda: shards.backward_apply(*arguments, self._activation, late, means),
        )
        return first | second

    def _run(
        self, with_kernels: Callable[[KernelCall], _Result], with_ops: Callable[[], _Result]
    ) -> _Result:
        if self._call is not None and self._call.kernels is not None:
            try:
                return with_kernels(self._call.kernels)
            except KernelError as error:
                self._call.give_up(error)
        return with_ops()
