"""Fuses a module for one call, steps aside where that does not pay, and tells ComfyUI's log."""

import contextlib
import logging
import weakref
from collections.abc import Hashable, Iterator

import torch
from torch import nn

from ..fusing.traced.entry import is_watched
from ..fusing.traced.lending import Lent
from ..quirks import norm_modules

_MOST_SETUPS = 32  # of one module

_log = logging.getLogger("fused_groupnorm")
_lent = weakref.WeakKeyDictionary[nn.Module, dict[Hashable, Lent]]()
_said = weakref.WeakKeyDictionary[nn.Module, set[str]]()


def has_norms(module: nn.Module) -> bool:
    found = bool(norm_modules(module.modules()))
    if not found:
        _say(module, logging.WARNING, f"{type(module).__name__} runs unchanged: it has no norm")
    return found


@contextlib.contextmanager
def fused(
    module: nn.Module, name: str, setup: Hashable, most_breaks: int, is_used: bool = True
) -> Iterator[Lent | None]:
    """Each ``setup`` of a module is judged apart. Unless it ``is_used``, it may not be called."""
    # Backward would read weights that ComfyUI has taken back.
    if torch.is_grad_enabled() or is_watched():
        doing = "it is trained" if torch.is_grad_enabled() else "another tool traces or hooks it"
        _say(module, logging.WARNING, f"{name} runs unchanged while {doing}")
        yield None
        return
    setups = _lent.setdefault(module, {})
    if setup not in setups:
        if len(setups) >= _MOST_SETUPS:
            del setups[next(iter(setups))]
        setups[setup] = Lent(module, most_breaks)
    lent = setups[setup]
    is_news = not lent.why_aside and not lent.norms
    with lent.for_one_call():
        yield lent
    if not (lent.norms or lent.why_aside) and (is_used or lent.why_idle):
        lent.step_aside(lent.why_idle or "none of its norms has run")
    if lent.why_aside:
        _say(module, logging.WARNING, f"{name} runs unchanged: {lent.why_aside}")
    elif is_news and lent.norms:
        graphs = f"{lent.graphs} graph{'s' * (lent.graphs > 1)}"
        _say(module, logging.INFO, f"{name} has {lent.norms} norms fused, in {graphs}")


def _say(module: nn.Module, level: int, line: str) -> None:
    said = _said.setdefault(module, set())
    if line not in said:
        said.add(line)
        _log.log(level, "Fused GroupNorm: %s.", line)
