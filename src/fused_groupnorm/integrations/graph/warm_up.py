"""Compiles a graph's kernels in parallel, before its first run would compile them one by one."""

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ...planner.problem import Problem
from ...runtime import precompile
from ...runtime.call import KernelCall
from ...spec.activations import Activation
from ...spec.operands import NAMES, Operands
from .program import Program
from .values import channels_last, known, strides_in


def compile_kernels(programs: list[Program]) -> None:
    """A wrong guess of a layout costs only time, and so does any failure here."""
    problems: dict[torch.device, set[Problem]] = {}
    for program in programs:
        for norm in program.norms():
            problems.setdefault(known(norm).device, set()).update(_problems(program, norm))
    for device, of_device in problems.items():
        with contextlib.suppress(RuntimeError):
            precompile.load_kernels(of_device, device)


def _problems(program: Program, norm: Node) -> list[Problem]:
    given: dict[str, Any] = {name: norm.kwargs[name] for name in NAMES if norm.kwargs.get(name)}
    tensors = {name: _stand_in(node, norm in program.channels_last) for name, node in given.items()}
    if _is_transposed_sequence(given["input"]):
        by_position = {name: t.unsqueeze(-1) for name, t in tensors.items() if t.dim() > 1}
        tensors |= by_position | {
            "input": by_position["input"].to(memory_format=torch.channels_last)
        }
    options: dict[str, Any] = dict(norm.kwargs)
    groups = options["num_groups"]
    call = KernelCall(
        Operands(**tensors),
        groups if isinstance(groups, int) else tensors["input"].shape[1],
        Activation(options.get("activation")),
        options["out_dtype"],
    )
    needs = frozenset(name for name, node in given.items() if known(node).requires_grad)
    passes = [None, needs] if known(norm).requires_grad else [None]
    return [call.problem_for(0, needs) for needs in passes]


def _stand_in(node: Node, is_channels_last: bool) -> Tensor:
    value = known(node)
    order = value.order or tuple(range(value.rank))
    if is_channels_last and value.rank > 3:
        order = channels_last(value.rank)
    strides = strides_in(order, value.shape)
    return torch.empty_strided(value.shape, strides, dtype=value.dtype, device="meta")


def _is_transposed_sequence(node: Node) -> bool:
    return known(node).order == channels_last(3)
