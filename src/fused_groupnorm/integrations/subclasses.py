"""Adapts norms with their own forward, which still runs: its ``F.group_norm`` gets the kernel."""

import operator
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..context import is_compiling
from ..norm.spec.sizes import is_surely
from ..recomputation import as_in_first_run
from . import norm
from .adapter import Adapter
from .guards import is_ordinary, is_trusted

# Under a mode, PyTorch's Python functions call themselves again by name, so a user's wrapper around
# one would be applied twice. Attention is often replaced, and is not such a function.
_NAMES = [
    name
    for name, value in vars(F).items()
    if isinstance(value, types.FunctionType) and name != "scaled_dot_product_attention"
]
_functions_now = operator.attrgetter(*_NAMES)
_PYTORCHS_FUNCTIONS = tuple(
    function if function.__globals__.get("__name__", "").split(".")[0] == "torch" else None
    for function in _functions_now(F)
)


class _Catcher(TorchFunctionMode):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self._module = module

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        output = None
        if func is F.group_norm or func is torch.group_norm:
            output = self._group_norm(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {})) if output is None else output

    def _group_norm(
        self,
        input: Tensor,
        num_groups: int,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        eps: float = 1e-5,
        cudnn_enabled: bool = True,
    ) -> Tensor | None:
        """Returns our result, or None to leave the call to PyTorch."""
        if not (
            norm.is_better_than_stock(self._module, input)
            and all(tensor is None or is_ordinary(tensor) for tensor in (weight, bias))
            and not is_surely(input.numel() <= num_groups)  # torch.group_norm takes these
        ):
            return None
        return norm.normalize_with(self._module, input, num_groups, weight, bias, eps)


def _run(stock: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    input = tensors[0] if tensors else None
    is_stock = is_trusted(nn.GroupNorm) and (
        is_compiling() or _functions_now(F) == _PYTORCHS_FUNCTIONS
    )
    if not (as_in_first_run(module, is_stock) and norm.is_better_than_stock(module, input)):
        return stock(module, *args, **kwargs)
    with _Catcher(module):
        return stock(module, *args, **kwargs)


ADAPTER = Adapter(_run, lambda forward: True, lambda module: [(module, None)], is_exact=False)
