"""Checks and times one case."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...functional import group_norm_silu
from ..accuracy import checked_error
from .cases import Case
from .timing import Work, device_microseconds, peak_bytes, wall_microseconds

MODES = {"forward": "Forward", "train": "Forward plus backward"}
BASELINES = ("eager", "compile")

_ROTATED_BYTES = 200e6  # of inputs, and again of outputs: several times the largest L2
_MOST_COPIES = 512
_LONE_BYTES = 2e9  # what L2 keeps of such a tensor from one replay to the next is lost in the noise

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
    copies = _copies(case) if on_gpu else 1
    inputs = [input.requires_grad_(training) for input in case.random_inputs(copies, device)]
    gradients = case.random_inputs(copies, device) if training else [None] * copies
    weight, bias = (case.random_affine(device).requires_grad_(training) for _ in range(2))
    error = checked_error(inputs[0], case.groups, weight, bias, gradients[0])

    def over_copies(work: Callable[..., object]) -> list[Work]:
        return [functools.partial(work, *pair) for pair in zip(inputs, gradients, strict=True)]

    with torch.no_grad():
        floor = min(clock(over_copies(op)) for op in (lambda x, _: x.clone(), lambda x, _: -x))
        floor += clock(over_copies(torch.add)) if training else 0
    microseconds, peaks = {"floor": floor}, {}
    for name in ("fused", *baselines):
        calls = over_copies(functools.partial(_step, _layer(name), case.groups, weight, bias))
        microseconds[name] = clock(calls)
        if on_gpu:
            peaks[name] = peak_bytes(calls[0])
    return Result(case, mode, error, microseconds, peaks)


def run_compiled_once(case: Case, mode: str, device: torch.device) -> None:
    """Runs the ``torch.compile`` baseline once, to cache the code that ``measure`` will need."""
    training = mode == "train"
    input, gradient = case.random_inputs(2, device)
    weight, bias = (case.random_affine(device).requires_grad_(training) for _ in range(2))
    input.requires_grad_(training)
    _step(_layer("compile"), case.groups, weight, bias, input, gradient if training else None)


def _copies(case: Case) -> int:
    if case.bytes > _LONE_BYTES:
        return 1
    return min(max(math.ceil(_ROTATED_BYTES / case.bytes), 2), _MOST_COPIES)


def _step(
    layer: Layer, groups: int, weight: Tensor, bias: Tensor, input: Tensor, gradient: Tensor | None
) -> object:
    output = layer(input, groups, weight, bias)
    if gradient is None:
        return output
    return output.detach(), torch.autograd.grad(output, (input, weight, bias), gradient)


def _layer(name: str) -> Layer:
    if name != "compile":
        return group_norm_silu if name == "fused" else eager
    torch.compiler.reset()  # or its limit on recompilation would turn later cases into eager ones
    # Tuned afresh: a choice saved by workers that shared the GPU could make the baseline slower.
    options: dict[str, Any] = {"autotune_local_cache": False}
    return torch.compile(eager, fullgraph=True, dynamic=False, options=options)
