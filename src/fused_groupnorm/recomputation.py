"""Makes a checkpoint's second run of a model take the decisions of its first.

A non-reentrant checkpoint runs its function again during backward, and needs the same tensors to be
saved. Fused and unfused code save different ones, and a hook may have come or gone meanwhile.
"""

import collections
import inspect
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from . import compat
from .context import is_compiling

_Log = dict[int, list[bool]]  # each module's answers in order, by its id
_Settle = Callable[[int, bool], bool]

_logs: "weakref.WeakKeyDictionary[object, _Log]" = weakref.WeakKeyDictionary()  # by checkpoint
_runs: "weakref.WeakKeyDictionary[object, _Settle]" = weakref.WeakKeyDictionary()  # by pack hook


def as_in_first_run(module: nn.Module, answer: bool) -> bool:
    """Returns ``answer``, or in a checkpoint's recomputation the answer given in the first run."""
    if is_compiling() or (pack := compat.saved_tensor_pack_hook()) is None:
        return answer
    if getattr(pack, "__module__", None) != "torch.utils.checkpoint":
        return answer
    if pack not in _runs:
        _runs[pack] = _start_run(pack)
    return _runs[pack](id(module), answer)


def _start_run(pack: Callable[..., Any]) -> _Settle:
    """Returns a function that records or replays the answers of the checkpoint behind ``pack``."""
    closure = inspect.getclosurevars(inspect.unwrap(pack)).nonlocals
    if "frame" in closure:
        log = _logs.setdefault(closure["frame"], collections.defaultdict(list))

        def record(module: int, answer: bool) -> bool:
            log[module].append(answer)
            return answer

        return record

    checkpoint = closure["target_frame_ref"]() if "target_frame_ref" in closure else None
    first_run = {} if checkpoint is None else _logs.get(checkpoint, {})
    answers = {module: iter(recorded) for module, recorded in first_run.items()}
    return lambda module, answer: next(answers[module], answer) if module in answers else answer
