"""How far a step's results are from stock's."""

import dataclasses
import math
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

Results = list[list[Tensor]]  # each inner list is compared as one vector


def results_of(returned: object, parameters: Iterable[nn.Parameter]) -> Results:
    """Returns a step's tensors. Gradients form one vector, as a single one may be all rounding."""
    gradients = [_local(p.grad) for p in parameters if p.grad is not None]
    return [[tensor] for tensor in _tensors_in(returned)] + [gradients] * bool(gradients)


def on_host(results: Results) -> Results:
    return [[tensor.to("cpu", copy=True) for tensor in vector] for vector in results]


def difference(results: Results, stock: Results) -> float | None:
    """The largest relative L2 distance, or None if there is nothing to compare."""
    if _shapes(results) != _shapes(stock):
        return math.inf
    return max(map(_distance, results, stock), default=None)


def _distance(vector: list[Tensor], stock: list[Tensor]) -> float:
    errors, sizes = [], []
    for ours, on_cpu in zip(vector, stock, strict=True):
        dtype = torch.promote_types(ours.dtype, torch.float32)
        ours, theirs = ours.to(dtype), on_cpu.to(ours.device).to(dtype)
        is_same = (ours == theirs) | (ours.isnan() & theirs.isnan())
        errors.append(torch.where(is_same, 0, ours - theirs).norm().item())
        sizes.append(torch.where(theirs.isfinite(), theirs, 0).norm().item())
    error, size = math.hypot(*errors), math.hypot(*sizes)
    return error / size if size and math.isfinite(error) else math.inf if error else 0.0


def _shapes(results: Results) -> list[list[torch.Size]]:
    return [[tensor.shape for tensor in vector] for vector in results]


def _tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [_local(value)]
    if isinstance(value, float):
        return [torch.tensor(value)]
    if hasattr(value, "__array_interface__"):  # a pipeline's NumPy arrays and PIL images
        array = sys.modules["numpy"].array(value)
        return [torch.from_numpy(array)] if array.dtype.kind in "biufc" else []
    if isinstance(value, Mapping):
        value = list(value.values())
    elif dataclasses.is_dataclass(value):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    parts = value if isinstance(value, tuple | list) else ()
    return [tensor for part in parts for tensor in _tensors_in(part)]


def _local(tensor: Any) -> Tensor:
    local: Tensor = tensor.to_local() if hasattr(tensor, "device_mesh") else tensor
    return local.detach().to_dense()
