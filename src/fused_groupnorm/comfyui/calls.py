"""Fuses a module for one call, steps aside where that does not pay, and tells ComfyUI's log."""

import contextlib
import functools
import inspect
import logging
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from .. import compat
from ..fusing.traced.binding import Binding
from ..fusing.traced.entry import is_watched
from ..fusing.traced.lending import Lent
from ..quirks import is_patch, norm_modules
from .pacing import Pacer

VAE_METHODS = "encode", "decode", "encode_tiled", "decode_tiled"
_MOST_SETUPS = 32  # of one module


class Setup(NamedTuple):
    lent: Lent
    pacer: Pacer


_log = logging.getLogger("fused_groupnorm")
_setups = weakref.WeakKeyDictionary[nn.Module, dict[Hashable, Setup]]()
_said = weakref.WeakKeyDictionary[nn.Module, set[str]]()
_rebuilt = WeakIdKeyDictionary()  # the latest set-ups and lines, by what a module is built from


def carry_over(source: object, module: nn.Module) -> None:
    """Gives a module that each run builds anew from ``source`` the verdicts on the last one."""
    if module not in _setups:
        setups, _said[module] = _rebuilt.get(source, ({}, set()))
        _setups[module] = {key: _taken_over(setup, module) for key, setup in setups.items()}
        _rebuilt[source] = _setups[module], _said[module]


def _taken_over(setup: Setup, module: nn.Module) -> Setup:
    lent = Lent(module, setup.lent.most_breaks)
    lent.step_aside(setup.lent.why_aside)
    setup.pacer.traces = lent.traces
    return Setup(lent, setup.pacer)


def has_norms(module: nn.Module) -> bool:
    found = bool(norm_modules(module.modules()))
    if not found:
        _say(module, logging.WARNING, f"{type(module).__name__} runs unchanged: it has no norm")
    return found


@contextlib.contextmanager
def fused(
    module: nn.Module,
    name: str,
    key: Hashable,
    most_breaks: int,
    is_used: bool = True,
    choice: Callable[..., Any] | None = None,
) -> Iterator[Setup | None]:
    """Each ``key`` of a module is judged apart. Unless it ``is_used``, it may not be called.

    The ``choice`` is one for ``Lent``, but gets the set-up first.
    """
    # Backward would read weights that ComfyUI has taken back.
    if torch.is_grad_enabled() or is_watched():
        doing = "it is trained" if torch.is_grad_enabled() else "another tool traces or hooks it"
        _say(module, logging.WARNING, f"{name} runs unchanged while {doing}")
        yield None
        return
    setups = _setups.setdefault(module, {})
    if key not in setups:
        if len(setups) >= _MOST_SETUPS:
            del setups[next(iter(setups))]
        lent = Lent(module, most_breaks)
        setups[key] = Setup(lent, Pacer(lent.traces))
    lent, pacer = setup = setups[key]
    is_news = not lent.why_aside and not lent.norms
    with lent.for_one_call(choice and functools.partial(choice, setup)):
        yield setup
    if not (lent.norms or lent.why_aside) and (is_used or lent.why_idle):
        lent.step_aside(lent.why_idle or "none of its norms has run")
    if lent.why_aside:
        _say(module, logging.WARNING, f"{name} runs unchanged: {lent.why_aside}")
    elif is_news and lent.norms:
        graphs = f"{lent.graphs} graph{'s' * (lent.graphs > 1)}"
        _say(module, logging.INFO, f"{name} has {lent.norms} norms fused, in {graphs}")
    if pacer.loss:
        ours, stock = (f"{1e3 * seconds:.0f} ms" for seconds in pacer.loss)
        times = f"a call took {ours} fused, and {stock} without"
        _say(module, logging.WARNING, f"{name} runs unchanged at sizes that gain little: {times}")


def is_judging() -> bool:
    """Whether calls are still being timed, and may be made twice."""
    return any(each.pacer.is_judging for setups in _setups.values() for each in setups.values())


def has_foreign_code(module: nn.Module, lent: Lent) -> bool:
    """Whether another node's code runs in the module, and so may count or remember its calls.

    Traces tell of any function that they meet. For code outside graphs there are only the layers.
    """
    parts = list(module.modules())
    classes = {base for cls in set(map(type, parts)) for base in cls.__mro__} - {nn.Module}
    functions = (each for cls in classes for each in vars(cls).values() if inspect.isfunction(each))
    return (
        lent.has_met_patch
        or any(is_patch(function.__globals__) for function in functions)
        or any(map(compat.forward_hooks, parts))
        or any(map(_has_own_method, parts))
    )


def _has_own_method(module: nn.Module) -> bool:
    own = (name for name, x in vars(module).items() if callable(x) and not isinstance(x, Binding))
    # Such a wrapper around a VAE's method is outside the call that is timed.
    return any(callable(getattr(type(module), x, None)) for x in own if x not in VAE_METHODS)


def _say(module: nn.Module, level: int, line: str) -> None:
    said = _said.setdefault(module, set())
    if line not in said:
        said.add(line)
        _log.log(level, "Fused GroupNorm: %s.", line)
