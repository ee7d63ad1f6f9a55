"""Tells ComfyUI how much memory a fused VAE needs, so that it unloads no more than it must.

ComfyUI has a formula for each VAE. It grows with the right sizes, so we scale it by what our graphs
took in their first runs. Until then it stands as it is.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..graph.strips.examples import bytes_in

_MARGIN = 1.25  # for the gaps between the allocator's blocks
_COPIES_OF_RESULT = 2  # a video's chunks, and what is joined of them


class _Sample(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    bytes: float  # for one of the batch, as ComfyUI counts


_samples = weakref.WeakKeyDictionary[nn.Module, dict[str, list[_Sample]]]()


def learn(module: nn.Module, method: str, input: Tensor, graph_bytes: int, result: Any) -> None:
    need = _MARGIN * (graph_bytes + _COPIES_OF_RESULT * bytes_in(result)) / len(input)
    known = _samples.setdefault(module, {}).setdefault(method, [])
    known.append(_Sample(input.shape, input.dtype, need))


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
        return functools.partial(_scaled, formula, samples) if samples else formula

    def __set__(self, vae: Any, formula: Any) -> None:
        vars(vae)[self._attribute] = formula


def _scaled(formula: Callable[..., float], samples: list[_Sample], shape: Any, dtype: Any) -> float:
    share = max(each.bytes / formula(each.shape, each.dtype) for each in samples)
    return min(share, 1) * formula(shape, dtype)
