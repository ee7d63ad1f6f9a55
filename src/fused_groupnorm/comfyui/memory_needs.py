"""Tells ComfyUI how much memory a fused VAE needs, so that it unloads no more than it must.

ComfyUI has a formula for each VAE. It grows with the right sizes, so we scale it by what our graphs
took in their first runs. Until then, and for a longer clip than those, it stands as it is.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..fusing.traced.calls_in_memory import COPIES_OF_RESULT
from ..graph.strips.examples import bytes_in

_VIDEO = 5  # dimensions
_MARGIN = 1.25  # for the gaps between the allocator's blocks


class _Sample(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    bytes: float  # for one of the batch, as ComfyUI counts


_samples = weakref.WeakKeyDictionary[nn.Module, dict[str, list[_Sample]]]()
_stock_shapes = weakref.WeakKeyDictionary[nn.Module, dict[str, set[torch.Size]]]()


def learn(module: nn.Module, method: str, input: Tensor, graph_bytes: int, result: Any) -> None:
    need = _MARGIN * (graph_bytes + COPIES_OF_RESULT * bytes_in(result)) / len(input)
    known = _samples.setdefault(module, {}).setdefault(method, [])
    known.append(_Sample(input.shape, input.dtype, need))


def note_stock(module: nn.Module, method: str, shapes: set[torch.Size]) -> None:
    """Stock code runs for inputs of these shapes, and needs all that the formula says."""
    _stock_shapes.setdefault(module, {})[method] = shapes


class _AnotherNodes(functools.partial[float]):
    """A formula that was set after our node. It is meant as it is."""


class Need:
    """Stands for a VAE's attribute that holds such a formula."""

    def __init__(self, method: str, module_attribute: str) -> None:
        self._method, self._module = method, module_attribute
        self._attribute = f"memory_used_{method}"

    def __get__(self, vae: Any, _: Any) -> Any:
        if vae is None:
            return self
        formula, module = vars(vae)[self._attribute], vars(vae)[self._module]
        samples = _samples.get(module, {}).get(self._method) if module is not None else None
        if not samples or isinstance(formula, _AnotherNodes):
            return formula
        stock_shapes = _stock_shapes.get(module, {}).get(self._method, set())
        return functools.partial(_scaled, formula, samples, stock_shapes)

    def __set__(self, vae: Any, formula: Any) -> None:
        vars(vae)[self._attribute] = _AnotherNodes(formula)


def _scaled(
    formula: Callable[..., float],
    samples: list[_Sample],
    stock_shapes: set[torch.Size],
    shape: Any,
    dtype: Any,
) -> float:
    def by_pixels(sample: _Sample) -> float:
        """The formulas' own rules for a clip's length are not ours."""
        alike = (*shape[:2], sample.shape[2], *shape[3:]) if len(shape) == _VIDEO else shape
        return sample.bytes * formula(alike, dtype) / formula(sample.shape, sample.dtype)

    if any(each[1:] == tuple(shape[1:]) for each in stock_shapes):  # ComfyUI may split the batch
        return formula(shape, dtype)
    known = [sample for sample in samples if len(sample.shape) == len(shape)]
    if not any(len(shape) != _VIDEO or shape[2] <= sample.shape[2] for sample in known):
        return formula(shape, dtype)
    return min(max(map(by_pixels, known)), formula(shape, dtype))
