"""Runs each stage on one part of a larger tensor: with a kernel, or else with PyTorch's ops.

Both give the same formats, so the parts of one tensor need not take the same path.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from ..execution import context
from ..execution.dispatch import Call, look_up_checked
from ..planner.problem import Stage
from ..reference import shards as shard_reference
from ..runtime.call import KernelCall
from ..runtime.errors import KernelError
from ..spec.operands import Gradients, Operands

_Result = TypeVar("_Result")


class ShardCall:
    """Takes checked operands, whose terms are per channel."""

    def __init__(
        self, operands: Operands, num_groups: int, activation: str | None, out_dtype: torch.dtype
    ) -> None:
        self._operands = operands
        self._num_groups, self._activation, self._out_dtype = num_groups, activation, out_dtype
        self._call: Call | None
        if context.sees_every_op() or not context.are_plain(operands):
            self._call = None
        elif operands[0].numel() <= num_groups:  # look_up refuses a whole tensor this small
            self._call = Call(operands, num_groups, activation, out_dtype)
        else:
            self._call = look_up_checked(operands, num_groups, activation, out_dtype)

    def moments(self) -> Tensor:
        """``[N, groups, 4]``."""
        return self._run(
            lambda kernels: kernels.moments(self._operands),
            lambda: shard_reference.moments(self._operands, self._num_groups),
        )

    def forward(self, stack: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        """The output and the statistics, from a contiguous stack of every shard's moments."""

        def with_kernels(kernels: KernelCall) -> tuple[Tensor, Tensor]:
            statistics = stack.new_empty(*stack.shape[1:3], 3)
            return kernels.forward(self._operands, eps, statistics, stack), statistics

        def with_ops() -> tuple[Tensor, Tensor]:
            statistics = shard_reference.statistics(stack, eps)
            options = self._activation, self._out_dtype
            return shard_reference.forward(self._operands, statistics, *options), statistics

        return self._run(with_kernels, with_ops)

    def backward(
        self,
        grad_output: Tensor,
        statistics: Tensor,
        needs: Sequence[bool],
        average: Callable[[Tensor], Tensor],
    ) -> Gradients:
        """Calls ``average`` exactly once, to turn this shard's sums into the whole's means."""
        if type(grad_output) is not Tensor:
            self._call = None
        arguments = grad_output, self._operands, statistics
        early = False, needs[1], needs[2], False, needs[4], needs[5]
        late = needs[0], False, False, needs[3], False, False

        def sums_with_kernels(kernels: KernelCall) -> tuple[Tensor, Gradients]:
            sums = statistics.new_empty(1, *statistics.shape[:2], 2)
            return sums, kernels.backward(*arguments, early, Stage.REDUCE, sums)

        sums, first = self._run(
            sums_with_kernels,
            lambda: shard_reference.backward_sums(*arguments, self._activation, early),
        )
        means = average(sums)
        if not any(late):
            return first
        second = self._run(
            lambda kernels: kernels.backward(*arguments, late, Stage.APPLY, means),
            lambda: shard_reference.backward_apply(*arguments, self._activation, late, means),
        )
        return second[0], first[1], first[2], second[3], first[4], first[5]

    def _run(
        self, with_kernels: Callable[[KernelCall], _Result], with_ops: Callable[[], _Result]
    ) -> _Result:
        if self._call is not None and self._call.kernels is not None:
            try:
                return with_kernels(self._call.kernels)
            except KernelError as error:
                self._call.give_up(error)
        return with_ops()
