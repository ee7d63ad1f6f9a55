"""Says how a call would run, without running it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import torch
from torch import Tensor

from . import context
from .jit import devices
from .jit.errors import KernelError
from .norm.execution.dispatch import is_for_kernels, look_up_part
from .norm.launching.call import KernelCall
from .norm.launching.launcher import kernel_launches
from .norm.planner.plan import Plan, Strategy
from .norm.planner.problem import Stage
from .norm.sharding import distributed
from .norm.spec.activations import DEFAULT_NEGATIVE_SLOPE, checked_activation
from .norm.spec.form import Form, checked_form
from .norm.spec.layout import spatial_terms
from .norm.spec.operands import BEFORE_NORM, TERMS, Needs, Operands, given
from .norm.spec.validation import checked_out_dtype, plain_numbers

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


@dataclass(frozen=True)
class Explanation:
    """The result of ``explain``. Programs may rely on ``path``, but not on ``details``."""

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
    negative_slope: float = DEFAULT_NEGATIVE_SLOPE,
    add: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    residual: Tensor | None = None,
    pad: Sequence[int] | None = None,
    pad_mode: str = "constant",
    out_dtype: torch.dtype | None = None,
    process_group: "ProcessGroup | None" = None,
) -> Explanation:
    """Which path and launch ``group_norm`` would take with these arguments, or why no kernel.

    With a ``residual``, the call is ``add_group_norm``. Raises what the call would for bad
    arguments. Compiles the kernels, but launches nothing, and does not talk to other ranks.
    """
    operands = Operands(input, weight, bias, add, scale, shift, None, residual)
    form = checked_form(pad, pad_mode)
    process_groups: Sequence[ProcessGroup] = []
    if process_group is not None:
        distributed.check_process_group_of(operands, process_group)
        process_groups = [process_group]
    num_groups, eps = plain_numbers(num_groups, eps)
    asked, autocast = checked_activation(activation, negative_slope), context.is_autocast(input)
    is_shard = process_group is not None
    out_dtype = checked_out_dtype(
        operands, num_groups, out_dtype, autocast, is_shard=is_shard, form=form
    )
    is_sharded = is_shard or distributed.has_dtensor(operands)
    if is_sharded:
        distributed.refuse_padding(form)
    if distributed.has_dtensor(operands):
        from .norm.sharding import dtensor

        operands, process_groups = dtensor.local_stand_ins(operands)
        input = operands.input

    if not devices.is_nvidia(input.device):
        return _pytorch(f"the input is on {input.device}, which is not an NVIDIA GPU")
    if input.numel() == 0:
        return _pytorch("the input is empty")
    if context.is_transforming():
        return _pytorch("torch.func and forward-mode differentiation use PyTorch's ops")

    operands, form, left = _kernels_part(operands, form, is_sharded)
    lines = [f"extra passes: PyTorch's ops apply {' and '.join(left)}"] if left else []
    call = look_up_part(operands, num_groups, asked, out_dtype, form)
    if call.kernels is None:
        return _pytorch(str(call.failure))
    parts = [_part_name(name, operands) for name in given(operands, (*TERMS, "residual"))]
    parts += [f"{form.pad_mode} padding"] if form.pad else []
    lines += [f"in the kernel: {', '.join(parts)}"] if parts else []
    if left:  # the kernel's tensors are results of those passes
        return Explanation("kernel", "\n".join(lines))
    try:
        ranks = [group.size() for group in process_groups]
        lines += _kernel_lines(call.kernels, operands, ranks)
    except KernelError as error:
        return _pytorch(str(error))
    return Explanation("kernel", "\n".join(lines))


def _kernels_part(
    operands: Operands, form: Form, is_sharded: bool
) -> tuple[Operands, Form, list[str]]:
    """Returns the operands and form that the kernel gets, and names what PyTorch's ops apply."""
    left: list[str] = []  # in the order of norm/execution/forms.py

    def is_too_much() -> bool:
        return is_sharded or not is_for_kernels(operands, form)

    def leave(*names: str) -> Operands:
        left.extend(given(operands, names))
        return operands._replace(**dict.fromkeys(names))  # type: ignore[arg-type]

    if form.pad and is_too_much():
        form = form.without_padding()
        left.append("pad")
    if operands.residual is not None and is_too_much():
        operands = leave("residual", "add")
    if is_too_much():
        spatial = set(spatial_terms(operands))
        operands = leave(*spatial & {"add"}, *(("scale", "shift") if spatial - {"add"} else ()))
    return operands, form, left


def _part_name(name: str, operands: Operands) -> str:
    return f"full-size {name}" if name in spatial_terms(operands) else name


def _pytorch(reason: str) -> Explanation:
    return Explanation("pytorch", f"reason: {reason}")


def _kernel_lines(kernels: KernelCall, operands: Operands, ranks: list[int]) -> list[str]:
    """Describes the output, copies and plans. ``ranks`` has the size of each process group."""
    layout = "contiguous" if kernels.memory_format == torch.contiguous_format else "channels-last"
    lines = [f"output: {layout}, {kernels.out_dtype}"]
    for name in kernels.not_dense:
        lines.append(f"copy: the {name} is not dense in that layout, and is copied first")
    address = 0
    for name in ("input", *kernels.full_size.names) if context.are_plain(operands) else ():
        address |= 0 if name in kernels.not_dense else getattr(operands, name).data_ptr()
    needs = frozenset(name for name, tensor in given(operands).items() if tensor.requires_grad)
    has_backward = context.needs_autograd(operands)

    def add_line(title: str, needs: Needs | None, stage: Stage) -> None:
        if needs is None:
            plan = kernels.launcher_for(kernels.problem_for(address, needs, stage)).plan
        else:
            plan = kernels.launcher_for(kernels.backward_problem(address, needs, stage)).plan
        lines.append(f"{title}: {_describe(plan)}")

    if not ranks:
        add_line("forward", None, Stage.WHOLE)
        if has_backward:
            add_line("backward", needs, Stage.WHOLE)
        return lines
    sizes = " and then ".join(map(str, ranks))
    lines.append(f"ranks: each pass has two stages, with an all-gather over {sizes} between them")
    add_line("forward, first stage", None, Stage.REDUCE)
    add_line("forward, second stage", None, Stage.APPLY)
    if has_backward:
        add_line("backward, first stage", needs - BEFORE_NORM, Stage.REDUCE)
    if has_backward and needs & BEFORE_NORM:
        add_line("backward, second stage", needs & BEFORE_NORM, Stage.APPLY)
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
