"""Switches one model between sides, without copying its weights or tracing a graph again."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import compat, quirks
from ..channels_last import optimizer_state, weights
from ..fusing.traced import binding


class _Setting(NamedTuple):
    """All that ``fuse`` can change in a module."""

    cls: type[nn.Module]
    attributes: list[tuple[dict[str, Any], dict[str, Any]]]  # attribute dicts, and their copies
    strides: tuple[int, ...] | None  # of a convolution's weight
    is_moved: bool  # whether ``fuse`` has changed that weight's layout


class Switchboard:
    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._parts = list(modules)
        self._saved: dict[object, list[_Setting]] = {}
        self._shared: dict[int, Tensor] = {}  # the weights' own memory, where others see it too

    def save(self, key: object) -> None:
        self._saved[key] = [_setting_of(module) for module in self._parts]

    def load(self, key: object) -> None:
        for module, setting in zip(self._parts, self._saved[key], strict=True):
            if type(module) is not setting.cls:
                module.__class__ = setting.cls
            binding.set_attributes(module, setting.attributes[0][0])
            for holder, attributes in setting.attributes:
                holder.update(attributes)
                for name in dict.keys(holder) - attributes.keys():
                    del holder[name]
            weight = weights.movable_weight(module)
            if weight is not None and setting.strides is not None:
                self.restride(weight, setting.strides)
                optimizer_state.mark(weight, setting.is_moved)

    def restride(self, weight: nn.Parameter, strides: tuple[int, ...]) -> None:
        """Changes the strides. Undoing it restores the address, which a CUDA graph may hold."""
        if weight.stride() == strides:
            return
        original = self._shared.pop(id(weight), None)
        with torch.inference_mode(weight.is_inference()), torch.no_grad():
            if original is not None and _describe(original) == (strides, *_describe(weight)[1:]):
                weight.data = original
            elif compat.is_only_owner(weight):
                values = weight.clone()
                try:
                    weight.data = weight.data.as_strided(weight.shape, strides)
                finally:
                    weight.data.copy_(values)
            else:
                self._shared[id(weight)] = weight.data
                weight.data = weights.copy_with(weight.data, strides)


def _setting_of(module: nn.Module) -> _Setting:
    weight = weights.movable_weight(module)
    attributes = [(holder, dict(dict.items(holder))) for holder in quirks.holders(module)]
    if weight is None:
        return _Setting(type(module), attributes, None, False)
    return _Setting(type(module), attributes, weight.stride(), optimizer_state.is_moved(weight))


def _describe(tensor: Tensor) -> tuple[object, ...]:
    return tensor.stride(), tensor.shape, tensor.dtype, tensor.device
