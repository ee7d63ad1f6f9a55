"""Compiles a graph's kernels in parallel, before its first run would compile them one by one."""

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from ..jit import devices
from ..norm.launching import launcher
from ..norm.launching.signature import Signature
from ..norm.planner.problem import Problem
from ..norm.spec.activations import Activation
from ..norm.spec.form import NO_NORM, kernels_can_pad
from ..norm.spec.layout import kernels_take_terms
from ..norm.spec.operands import Operands
from .analysis.calls import NORM, SUM, name_of
from .analysis.norm_call import NormCall
from .analysis.values import known
from .ops.norm_ops import kernel_arguments
from .ops.orders import channels_last, strides_in
from .program import Program


def compile_kernels(programs: list[Program]) -> None:
    """Compiles the kernels that these graphs should need. A wrong guess costs only time."""
    problems: dict[torch.device, set[Problem]] = {}
    for program in programs:
        for norm in program.nodes(NORM, SUM):
            if devices.is_usable(device := known(norm).device):
                problems.setdefault(device, set()).update(_problems(program, norm))
    for device, of_device in problems.items():
        with contextlib.suppress(RuntimeError):
            launcher.precompile(of_device, devices.open_device(device))


def _problems(program: Program, norm: Node) -> list[Problem]:
    options: dict[str, Any] = dict(map_arg(norm.kwargs, _traced_number))
    if name_of(norm) == SUM:
        options |= {"kind": NO_NORM, "num_groups": 1, "eps": 0.0, "out_dtype": known(norm).dtype}
    asked: Any = NormCall(**options)
    given = asked.tensors()
    tensors = {name: _stand_in(node, norm in program.channels_last) for name, node in given.items()}
    front = tensors.pop("front", None)
    operands, form = kernel_arguments(
        Operands(**tensors), asked.kind, asked.length, asked.pad, asked.pad_mode, front
    )
    if not (kernels_take_terms(operands) and kernels_can_pad(form, operands.input.shape)):
        return []
    groups = asked.num_groups or operands.input.shape[1]
    call = Signature(operands, groups, Activation(asked.activation), asked.out_dtype, form)
    needs = frozenset(name for name in tensors if known(given[name]).requires_grad)
    backward = [call.backward_problem(0, needs)] if needs and known(norm).requires_grad else []
    return [call.problem_for(0, None), *backward]


def _traced_number(node: Node) -> Any:
    """The number that a symbolic argument was in the call that was traced."""
    example = node.meta.get("example_value")
    if isinstance(example, torch.SymInt | torch.SymFloat):
        hint: Any = example.node.hint or 0
        return int(hint) if isinstance(example, torch.SymInt) else float(hint)
    return example if isinstance(example, int | float) else node


def _stand_in(node: Node, is_channels_last: bool) -> Tensor:
    value = known(node)
    order = value.order or tuple(range(value.rank))
    if is_channels_last and value.rank > 3:
        order = channels_last(value.rank)
    strides = strides_in(order, value.shape)
    return torch.empty_strided(value.shape, strides, dtype=value.dtype, device="meta")
