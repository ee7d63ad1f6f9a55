"""Checks and times one case."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..accuracy import checked_error
from ..functional import group_norm_silu
from .cases import Case
from .timing import Work, device_microseconds, peak_bytes, wall_microseconds

BASELINES = ("eager", "compile")

_ROTATED_BYTES = 200e6  # of inputs, and again of outputs: several times the largest L2
_MOST_COPIES = 512

Layer = Callable[[Tensor, int, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Result:
    case: Case
    mode: str  # "forward", or "train" for forward plus backward
    error: float
    microseconds: dict[str, float]  # of "fused", "floor" and each baseline
    peak_bytes: dict[str, int]  # empty without a GPU


def eager(input: Tensor, num_groups: int, weight: Tensor, bias: Tensor) -> Tensor:
    return F.silu(F.group_norm(input, num_groups, weight, bias))


def measure(case: Case, mode: str, baselines: Sequence[str], device: torch.device) -> Result:
    training, on_gpu = mode == "train", device.type == "cuda"
    clock = device_microseconds if on_gpu else wall_microseconds
    copies = min(max(math.ceil(_ROTATED_BYTES / case.bytes), 2), _MOST_COPIES) if on_gpu else 1
    inputs = [case.random_input(device).requires_grad_(training) for _ in range(copies)]
    gradients = [case.random_input(device) if training else None for _ in range(copies)]
    weight, bias = (case.random_affine(device).requires_grad_(training) for _ in range(2))
    error = checked_error(inputs[0], case.groups, weight, bias, gradients[0])

    def step(layer: Layer, input: Tensor, grad_output: Tensor | None) -> object:
        output = layer(input, case.groups, weight, bias)
        if grad_output is None:
            return output
        return output.detach(), torch.autograd.grad(output, (input, weight, bias), grad_output)

    def over_copies(work: Callable[..., object]) -> list[Work]:
        return [functools.partial(work, *pair) for pair in zip(inputs, gradients, strict=True)]

    with torch.no_grad():
        floor = min(clock(over_copies(op)) for op in (lambda x, _: x.clone(), lambda x, _: -x))
        floor += clock(over_copies(torch.add)) if training else 0
    microseconds, peaks = {"floor": floor}, {}
    for name in ("fused", *baselines):
        calls = over_copies(functools.partial(step, _layer(name)))
        microseconds[name] = clock(calls)
        if on_gpu:
            peaks[name] = peak_bytes(calls[0])
    return Result(case, mode, error, microseconds, peaks)


def _layer(name: str) -> Layer:
    if name != "compile":
        return group_norm_silu if name == "fused" else eager
    torch.compiler.reset()  # or its limit on recompilation would turn later cases into eager ones
    return torch.compile(eager, fullgraph=True, dynamic=False)
