"""GroupNorm of a tensor whose slices are on several ranks: the collectives, and autograd."""

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.fx import Proxy

from ... import compat, context
from ..execution.spatial_terms import run_with_any_terms
from ..spec.activations import Activation
from ..spec.form import Form
from ..spec.operands import NAMES, Operands, for_autograd, given, needs_from
from .gathering import Header, gather
from .shard import ShardCall

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def check_process_group(group: object) -> None:
    if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        raise TypeError(
            "process_group must be a torch.distributed.ProcessGroup that this rank belongs to, "
            f"but got {group!r}"
        )


def check_process_group_of(operands: Operands, group: object) -> None:
    check_process_group(group)
    if has_dtensor(operands):
        raise ValueError("process_group must be None for a DTensor, whose mesh names the ranks")


def has_dtensor(operands: Operands) -> bool:
    """Whether any operand is a DTensor. It avoids importing that class, which is slow."""
    return any(isinstance(t, Tensor) and hasattr(t, "device_mesh") for t in operands)


def check_stored_process_group(group: object) -> None:
    """Checks a module's process group. A rank outside it may build the module, but not call it."""
    if group is not None and not (
        dist.is_available() and group == dist.GroupMember.NON_GROUP_MEMBER
    ):
        check_process_group(group)


def refuse_padding(form: Form) -> None:
    if form.pad:
        raise ValueError(
            "pad does not work with a process_group or a DTensor, since a slice's border belongs "
            "to its neighbours. Pad the result yourself"
        )


def refuse_tracing(operands: Operands) -> None:
    """Raises under export or tracing, whose standard ops would normalise each slice alone."""
    is_fx = any(isinstance(operand, Proxy) for operand in operands)
    if is_fx or compat.is_exporting() or context.is_jit_tracing():
        raise NotImplementedError(
            "group_norm with a process_group or a DTensor cannot be exported or traced"
        )


def report_bad_arguments(input: object, group: "ProcessGroup") -> None:
    """Joins the other ranks' collective, so that they raise too instead of waiting."""
    if isinstance(input, Tensor) and input.dim() >= 2:
        nothing = torch.empty(0, device=input.device)
        with contextlib.suppress(RuntimeError):  # this rank's own error says more
            gather(nothing, Header(False, *input.shape[:2]), group)


def run_on_slice(
    operands: Operands,
    num_groups: int,
    eps: float,
    activation: Activation,
    out_dtype: torch.dtype,
    process_groups: Sequence["ProcessGroup"],
) -> Tensor:
    """Normalises this rank's slice. Takes checked arguments, and a process group for each split."""
    if context.is_transforming():
        raise NotImplementedError(
            "torch.func and forward-mode differentiation do not support group_norm across ranks"
        )

    def run(fused: Operands, *options: Any) -> Tensor:
        input = fused.input
        header = Header(
            batch_size=input.shape[0],
            channels=input.shape[1],
            has_valid_arguments=True,
            num_groups=num_groups,
            eps=eps,
            is_float64=input.dtype == torch.float64,
            needs_gradients=context.needs_autograd(operands),
        )
        # A term may be fused on one rank and applied outside on another. Passing it in either
        # case gives all ranks a backward, and so its collective, if only that term needs one.
        unfused = [tensor for name, tensor in given(operands).items() if name not in given(fused)]
        output: Tensor = _AcrossRanks.apply(options, process_groups, header, *unfused, *fused)
        return output

    return run_with_any_terms(run, operands, num_groups, eps, activation, out_dtype)


class _AcrossRanks(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        options: tuple[Any, ...],
        process_groups: Sequence["ProcessGroup"],
        header: Header,
        *tensors: Any,
    ) -> Tensor:
        operands = Operands(*tensors[-len(NAMES) :])
        num_groups, eps, activation, out_dtype = options
        shard = ShardCall(operands, num_groups, activation, out_dtype)
        stack = shard.moments()[None]
        for group in process_groups:  # gathered rather than reduced: a stable merge is not a sum
            stack = gather(stack, header, group)
        output, statistics = shard.forward(stack, eps)
        ctx.save_for_backward(statistics, stack, *operands)
        ctx.options, ctx.process_groups = (num_groups, activation, out_dtype), process_groups
        ctx.header = header._replace(is_backward=True)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        if context.needs_differentiable_backward(grad_output):
            raise NotImplementedError(
                "group_norm across ranks supports neither double backward (create_graph=True) "
                "nor batched gradients"
            )
        statistics, stack, *operands = ctx.saved_tensors

        def average(sums: Tensor) -> Tensor:
            # Runs even if this rank needs no input gradient, since another rank may.
            for group in ctx.process_groups:
                sums = gather(sums, ctx.header, group).sum(0, keepdim=True)
            return sums.div_(stack[..., :1].sum(0))

        shard, flags = ShardCall(Operands(*operands), *ctx.options), ctx.needs_input_grad
        gradients = shard.backward(grad_output, statistics, needs_from(flags), average)
        return for_autograd(gradients, flags)
