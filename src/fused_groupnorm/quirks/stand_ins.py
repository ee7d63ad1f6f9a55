"""Stand-ins for the parts of a model that Dynamo traces badly, which give the same results."""

import collections
import contextlib
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from . import hunyuan, wan

_ABSENT = object()

_lock = threading.Lock()
_calls = collections.Counter[int]()  # that are using a module's stand-ins, by its id
_replaced: dict[int, dict[str, Any]] = {}


def needs_stand_ins(module: nn.Module) -> bool:
    return bool(_stand_ins(module))


def _stand_ins(module: nn.Module) -> dict[str, Any]:
    """The module's stand-ins, by the name of the attribute that each replaces."""
    return hunyuan.stand_ins(module) | wan.stand_ins(module)


@contextlib.contextmanager
def standing_in(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Puts these modules' stand-ins in place. Calls may nest, or come from several threads."""
    modules = list(modules)
    with _lock:
        for module in modules:
            _calls[id(module)] += 1
            if _calls[id(module)] == 1:
                found = _stand_ins(module)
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
