"""Says how a call would run, without running it."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from .execution import context
from .execution.dispatch import look_up
from .planner.plan import Plan, Strategy
from .runtime import devices
from .runtime.call import KernelCall
from .runtime.errors import KernelError
from .runtime.launch import kernel_launches
from .spec.operands import NAMES, Operands, is_per_channel
from .spec.validation import checked_out_dtype, plain_numbers


@dataclass(frozen=True)
class Explanation:
    """Print it. Programs may rely on ``path``; the wording of ``details`` may change."""

    path: Literal["kernel", "pytorch"]
    details: str

    def __str__(self) -> str:
        return f"path: {self.path}\n{self.details}"

    __repr__ = __str__


def explain(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: str | None = "silu",
    add: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Explanation:
    """Which path and launch ``group_norm`` would take with these arguments, or why no kernel.

    Raises what that call would for bad arguments. Compiles the kernels, but launches nothing.
    """
    operands = input, weight, bias, add, scale, shift
    num_groups, eps = plain_numbers(num_groups, eps)
    autocast = context.is_autocast(input)
    checked_out_dtype(operands, num_groups, activation, out_dtype, autocast)
    if not devices.has_kernels(input.device):
        return _pytorch(f"the input is on {input.device}, which is not an NVIDIA GPU")
    if input.numel() == 0:
        return _pytorch("the input is empty")
    if context.is_transforming():
        return _pytorch("torch.func and forward-mode differentiation use PyTorch's ops")

    call = look_up(operands, num_groups, activation, out_dtype, autocast)
    if not call.has_per_channel_terms:
        pairs = zip(NAMES[3:], operands[3:], strict=True)
        names = " and ".join(name for name, term in pairs if not is_per_channel(term, input))
        return Explanation(
            "kernel", f"extra passes: PyTorch's ops apply {names}, not being per sample and channel"
        )
    if call.kernels is None:
        return _pytorch(str(call.failure))
    try:
        return Explanation("kernel", "\n".join(_kernel_lines(call.kernels, operands)))
    except KernelError as error:
        return _pytorch(str(error))


def _pytorch(reason: str) -> Explanation:
    return Explanation("pytorch", f"reason: {reason}")


def _kernel_lines(kernels: KernelCall, operands: Operands) -> list[str]:
    layout = "contiguous" if kernels.memory_format == torch.contiguous_format else "channels-last"
    lines = [f"output: {layout}, {kernels.out_dtype}"]
    if kernels.copies_input:
        lines.append("copy: the input is not dense in that layout, and is copied first")
    in_place = not kernels.copies_input and context.are_plain(operands)
    address = operands[0].data_ptr() if in_place else 0
    lines.append(f"forward: {_describe(kernels.launcher(address).plan)}")
    needs = [operand is not None and operand.requires_grad for operand in operands]
    if torch.is_grad_enabled() and any(needs):
        lines.append(f"backward: {_describe(kernels.launcher(address, needs).plan)}")
    return lines


def _describe(plan: Plan) -> str:
    place = "registers" if plan.register_steps else "shared memory"
    kept = f"{plan.kept_steps / plan.steps:.0%} of the input stays in {place}"
    if plan.strategy in (Strategy.LAGGED, Strategy.SPLIT):
        kept = "the input is read twice"
    sharing = plan.team_size * plan.replicas
    return (
        f"{plan.strategy.name.lower()} strategy, {len(kernel_launches(plan))} kernel(s); "
        f"{plan.blocks} blocks of {plan.threads} threads, {sharing} for every "
        f"{plan.partition.set_groups} group(s); {plan.partition.width} elements per load; {kept}; "
        f"{plan.shared_bytes} bytes of shared memory per block, {plan.scratch_bytes} of scratch"
    )
