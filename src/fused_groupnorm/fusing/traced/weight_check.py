"""A graph's own check of its weights, which is quicker than Dynamo's and lets them be frozen."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ... import compat

_MOST_MATCHERS = 4


class WeightCheck:
    def __init__(self, weights: dict[int, Tensor], may_freeze: set[int]) -> None:
        """Both name weights by their place among the graph's inputs. It keeps none alive."""
        self._places, self._may_freeze = list(weights), may_freeze
        self._signature = self._signature_of(list(weights.values()))
        self._matchers: list[Callable[..., bool]] = []

    def holds(self, arguments: Sequence[Any]) -> bool:
        weights = list(map(arguments.__getitem__, self._places))
        for matches in self._matchers:
            if matches(*weights):
                return True
        if self._signature_of(weights) != self._signature:
            return False
        if weights:
            self._matchers = [compat.matcher(weights), *self._matchers][:_MOST_MATCHERS]
        return True

    def _signature_of(self, weights: list[Tensor]) -> list[object]:
        return [
            (x.shape, x.stride(), x.dtype, x.device, place in self._may_freeze or x.requires_grad)
            for place, x in zip(self._places, weights, strict=True)
        ]
