"""Says how a call would run, without running it."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from . import context
from .cuda import devices
from .cuda.call import KernelCall
from .cuda.errors import KernelError
from .cuda.geometry import Plan
from .cuda.launch import kernel_launches
from .dispatch import look_up
from .validation import checked_out_dtype, plain_numbers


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
    out_dtype: torch.dtype | None = None,
) -> Explanation:
    """Which path and launch ``group_norm_silu`` would take with these arguments, or why no kernel.

    Raises what that call would for bad arguments. Compiles the kernels, but launches nothing.
    """
    num_groups, eps = plain_numbers(num_groups, eps)
    autocast = context.is_autocast(input)
    checked_out_dtype(input, num_groups, weight, bias, out_dtype, autocast)
    if not devices.has_kernels(input.device):
        return _pytorch(f"the input is on {input.device}, which is not an NVIDIA GPU")
    if input.numel() == 0:
        return _pytorch("the input is empty")
    if context.is_transforming():
        return _pytorch("torch.func and forward-mode differentiation use PyTorch's ops")

    call = look_up(input, num_groups, weight, bias, out_dtype, autocast)
    if call.kernels is None:
        return _pytorch(str(call.failure))
    try:
        return Explanation("kernel", "\n".join(_kernel_lines(call.kernels, input, weight, bias)))
    except KernelError as error:
        return _pytorch(str(error))


def _pytorch(reason: str) -> Explanation:
    return Explanation("pytorch", f"reason: {reason}")


def _kernel_lines(
    kernels: KernelCall, input: Tensor, weight: Tensor | None, bias: Tensor | None
) -> list[str]:
    layout = "contiguous" if kernels.memory_format == torch.contiguous_format else "channels-last"
    lines = [f"output: {layout}, {kernels.out_dtype}"]
    if kernels.copies_input:
        lines.append("copy: the input is not dense in that layout, and is copied first")
    in_place = not kernels.copies_input and context.are_plain(input, None, None)
    address = input.data_ptr() if in_place else 0
    lines.append(f"forward: {_describe(kernels.forward_launcher(address).plan)}")
    trains_affine = any(t is not None and t.requires_grad for t in (weight, bias))
    if torch.is_grad_enabled() and (input.requires_grad or trains_affine):
        lines.append(
            f"backward: {_describe(kernels.backward_launcher(address, trains_affine).plan)}"
        )
    return lines


def _describe(plan: Plan) -> str:
    return (
        f"{plan.strategy.name.lower()} strategy, {len(kernel_launches(plan))} kernel(s); "
        f"{plan.blocks} blocks of {plan.threads} threads, {plan.team_size} for every "
        f"{plan.cut.slab_groups} group(s); {plan.cut.width} elements per load; "
        f"{plan.ring_steps / plan.steps:.0%} of the input stays on chip; "
        f"{plan.shared_bytes} bytes of shared memory per block, {plan.scratch_bytes} of scratch"
    )
