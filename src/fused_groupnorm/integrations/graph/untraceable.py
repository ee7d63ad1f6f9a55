"""Stand-ins for the parts of a model that Dynamo traces badly, which give the same results."""

import collections
import contextlib
import sys
import threading
from collections.abc import Iterable, Iterator
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from ..source import fingerprint
from . import frame_caches

# The modules of this package only branch on their flags, so the type of a flag cannot show.
_BRANCHES_ON_FLAGS = "diffusers.models.autoencoders.autoencoder_kl_hunyuan"
_ABSENT = object()

_lock = threading.Lock()
_calls = collections.Counter[int]()  # that are using a module's stand-ins, by its id
_replaced: dict[int, dict[str, Any]] = {}


def stand_ins(module: nn.Module) -> dict[str, Any]:
    """By the name of the attribute that each replaces."""
    cls, own = type(module), vars(module)
    methods = {
        function.__name__: function
        for function, known in _FINGERPRINTS.items()
        if fingerprint(getattr(cls, function.__name__, None)) == known
    }
    if frame_caches.compares_with_placeholder(module):
        methods["forward"] = frame_caches.traceable(cls.forward)
    found: dict[str, Any] = {k: MethodType(v, module) for k, v in methods.items() if k not in own}
    # A branch on one of NumPy's booleans breaks the graph, as if it were on a tensor.
    if cls.__module__.startswith(_BRANCHES_ON_FLAGS):
        flag = sys.modules["numpy"].bool_
        found |= {name: bool(value) for name, value in own.items() if type(value) is flag}
    return found


@contextlib.contextmanager
def standing_in(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Puts these modules' stand-ins in place. Calls may nest, or come from several threads."""
    modules = list(modules)
    with _lock:
        for module in modules:
            _calls[id(module)] += 1
            if _calls[id(module)] == 1:
                found = stand_ins(module)
                _replaced[id(module)] = {name: vars(module).get(name, _ABSENT) for name in found}
                vars(module).update(found)
    try:
        yield
    finally:
        with _lock:
            for module in modules:
                _calls[id(module)] -= 1
                if not _calls[id(module)]:
                    del _calls[id(module)]
                    _put_back(module, _replaced.pop(id(module)))


def _put_back(module: nn.Module, replaced: dict[str, Any]) -> None:
    for name, value in replaced.items():
        if value is _ABSENT:
            vars(module).pop(name, None)
        else:
            vars(module)[name] = value


def prepare_causal_attention_mask(
    self: nn.Module, n_frame: int, n_hw: int, dtype: Any, device: Any, batch_size: int | None = None
) -> Tensor:
    """HunyuanVideo 1.5 fills its mask row by row, which is thousands of nodes for each size."""
    frames = torch.arange(n_frame * n_hw, device=device) // n_hw
    mask = torch.zeros(n_frame * n_hw, n_frame * n_hw, dtype=dtype, device=device)
    mask.masked_fill_(frames > frames[:, None], -torch.inf)
    return mask if batch_size is None else mask.expand(batch_size, -1, -1)


_FINGERPRINTS = {prepare_causal_attention_mask: "d161b011c2e8"}
