"""How ComfyUI's diffusion models let other nodes in.

- ``forward`` only runs their wrappers around another method, which is the one to trace.
- Transformer blocks get a dictionary of options, which holds their patches. Blocks with patches run
  their own Python, so any patch works there, and none needs a trace.
- The model keeps writing its position into those options, for the sake of patches. Blocks without
  any can share a graph only if that does not depend on the position.
"""

import inspect
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

OPTIONS = "transformer_options"
_PACKAGES = {"comfy", "einops", "fused_groupnorm", "torch", *sys.stdlib_module_names}
_RUNS_WRAPPERS = "WrapperExecutor"
_BY_POSITION = "patches_replace"
_PATCHES = "patches", _BY_POSITION, "optimized_attention_override"


def _end_trace(*arguments: Any) -> Any:
    torch.compiler.disable(id)(arguments)  # a graph break
    raise TypeError("the position of a block is not known to its graph")


class _Position:
    """Stands for any part of a position. To compare or test it ends a block's trace."""

    def __getitem__(self, index: object) -> "_Position":
        return self

    __eq__ = __ne__ = __hash__ = __bool__ = __len__ = __iter__ = __contains__ = _end_trace
    __str__ = __repr__ = __format__ = _end_trace


class _NoPatches:
    """An empty dictionary of empty dictionaries, which does not look at a key."""

    def get(self, key: object, default: object = None) -> object:
        return self if isinstance(default, dict) and not default else default

    def __contains__(self, key: object) -> bool:
        return False

    def __len__(self) -> int:
        return 0


_ANY_POSITION, _NO_PATCHES = _Position(), _NoPatches()


def wrapped_methods(module: nn.Module) -> list[str]:
    cls = type(module)
    names = _code_of(cls.forward).co_names if _code_of(cls.forward) else ()
    if _RUNS_WRAPPERS not in names:
        return []
    return [name for name in names if inspect.isfunction(inspect.getattr_static(cls, name, None))]


def takes_options(module: nn.Module) -> bool:
    code = _code_of(type(module).forward)
    return bool(code) and OPTIONS in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


def has_patches(options: dict[str, Any]) -> bool:
    return any(map(options.get, _PATCHES))


def is_patch(scope: dict[str, Any]) -> bool:
    """Whether the code with these globals is another node's, if it runs inside a model."""
    return str(scope.get("__name__")).partition(".")[0] not in _PACKAGES


def at_any_position(options: dict[str, Any], written: Iterable[str]) -> dict[str, Any]:
    """The options for a block's graph, given the keys that the model has written."""
    return options | dict.fromkeys(written, _ANY_POSITION) | {_BY_POSITION: _NO_PATCHES}


def _code_of(function: Any) -> Any:
    return getattr(function, "__code__", None)
