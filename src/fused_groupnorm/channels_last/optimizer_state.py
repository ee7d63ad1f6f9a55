"""Keeps the state of fused optimizers in the layout of weights that we have moved.

Such an optimizer goes through a weight and its state in the order of memory, and checks no
strides. ``load_state_dict`` keeps the saved layout, and moving a weight does not move its state.
"""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

_MARK = "_was_moved_by_fuse"

_saving_in_stock_layout = weakref.WeakSet[Optimizer]()


def mark(weight: nn.Parameter, moved: bool) -> None:
    """Records whether ``fuse`` has moved the weight out of its stock layout."""
    vars(weight).pop(_MARK, None)
    if moved:
        vars(weight)[_MARK] = True


def is_moved(weight: Tensor) -> bool:
    return _MARK in vars(weight)


@functools.cache
def watch_steps() -> None:
    """Hooks every optimizer's step, to match its state's layout: a weight does not know its own."""
    register_optimizer_step_pre_hook(_match_weights)


def _match_weights(optimizer: Optimizer, *_: object) -> None:
    is_fused = "Fused" in type(optimizer).__name__  # as in Apex and DeepSpeed
    for group in optimizer.param_groups:
        for weight in group["params"] if is_fused or group.get("fused") else ():
            if weight.dim() < 4 or type(weight) is not nn.Parameter:
                continue
            if _is_like(weight.grad, weight) and not _has_layout_of(weight, weight.grad):
                weight.grad = _in_layout_of(weight, weight.grad)
            state = optimizer.state.get(weight, {})
            for name, value in state.items():
                if _is_like(value, weight) and not _has_layout_of(weight, value):
                    state[name] = _in_layout_of(weight, value)
            if is_moved(weight) and optimizer not in _saving_in_stock_layout:
                _saving_in_stock_layout.add(optimizer)
                optimizer.register_state_dict_post_hook(_save_in_stock_layout)


def _has_layout_of(weight: Tensor, value: Any) -> bool:
    return bool(value.layout != torch.strided or value.stride() == weight.stride())


def _in_layout_of(weight: Tensor, value: Any) -> Tensor:
    with torch.no_grad():
        return torch.empty_like(weight, dtype=value.dtype, device=value.device).copy_(value)


def _save_in_stock_layout(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """Makes moved weights' saved state contiguous, so that it also suits the stock model."""
    for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        for weight, key in zip(group["params"], saved_group["params"], strict=True):
            if is_moved(weight) and key in saved["state"]:
                saved["state"][key] = {
                    name: value.contiguous() if _is_like(value, weight) else value
                    for name, value in saved["state"][key].items()
                }


def _is_like(value: object, weight: Tensor) -> bool:
    return type(value) is Tensor and value.shape == weight.shape
