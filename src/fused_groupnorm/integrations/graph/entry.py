"""One compiled method of a model, and the choice in each call between it and stock code."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ... import compat
from ...execution import context
from . import frame_caches
from .ledger import Ledger
from .targets import is_target

_ACCELERATE_HOOK = "_hf_hook"
_IGNORES_METADATA = "torch.nn.", "monai.networks."  # the packages of such modules


class Entry:
    """The copies of a module share it."""

    def __init__(self, function: Any, ledger: Ledger, prefix: str, is_own: bool) -> None:
        self.function, self.ledger, self.prefix = function, ledger, prefix
        self.is_own = is_own  # whether the module had no such attribute before
        self.traced = frame_caches.traceable(function)
        self._has_caches = frame_caches.has_caches(function)
        self._compiled: Callable[..., Any] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return bool, ()  # accelerate copies a function's attributes onto wrappers that it pickles

    def call(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if context.sees_every_op():
            return self.function(module, *args, **kwargs)
        tensors = compat.tensors_in((args, kwargs))
        wrapped = [tensor for tensor in tensors if type(tensor) not in context.PLAIN_TYPES]
        reason = _why_stock(module, tensors, wrapped)
        del tensors  # or no cached frames could be freed during the call
        if reason:
            self.ledger.skip_waiting(self.prefix, reason)
            return self.function(module, *args, **kwargs)
        if not wrapped:
            return self._run_compiled(module, args, kwargs)
        args, kwargs = compat.map_tensors(lambda x: x.as_subclass(Tensor), (args, kwargs))
        output = self._run_compiled(module, args, kwargs)
        return compat.map_tensors(lambda x: _with_metadata_of(wrapped[0], x), output)

    def _run_compiled(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if self._compiled is None:
            # PyTorch's own classes share their code, so that a common backend shares graphs too.
            prefix = "" if is_pytorchs(self.function) else self.prefix
            backend = self.ledger.backend(prefix, self._has_caches)
            self._compiled = torch.compile(self.traced, backend=backend)
        with compat.dynamo_settings(), frame_caches.lend(kwargs if self._has_caches else {}):
            return self._compiled(module, *args, **kwargs)


def is_pytorchs(method: Callable[..., Any]) -> bool:
    return method.__module__.startswith("torch.nn.")


def _why_stock(module: nn.Module, tensors: list[Tensor], wrapped: list[Tensor]) -> str:
    if not _reaches_gpu(module, tensors):
        return "it is not on an NVIDIA GPU"
    # Dynamo can fail inside its hooks. If any module has one, the outermost ones have.
    if any(_ACCELERATE_HOOK in vars(child) for child in module.children()):
        return "accelerate has wrapped the modules around it"
    # Dynamo can confuse one op of a subclass with another, whatever the backend.
    if wrapped and not (len(wrapped) == 1 and _only_carries_metadata(wrapped[0], module)):
        return f"an input is a {type(wrapped[0]).__name__}. Pass a plain tensor"
    return ""


def _reaches_gpu(module: nn.Module, inputs: list[Tensor]) -> bool:
    """Offloading may leave either the inputs or the weights elsewhere."""
    if any(is_target(input.device) for input in inputs):
        return True
    tensors = *module.parameters(), *module.buffers()
    return any(t.is_meta or is_target(t.device) for t in tensors) or not (tensors or inputs)


def _only_carries_metadata(tensor: Tensor, module: nn.Module) -> bool:
    return type(tensor).__module__ == "monai.data.meta_tensor" and all(
        type(part).__module__.startswith(_IGNORES_METADATA) for part in module.modules()
    )


def _with_metadata_of(source: Any, result: Tensor) -> Any:
    """What MONAI does after each op."""
    return source.update_meta([result.as_subclass(type(source))], torch.clone, [source], {})[0]
