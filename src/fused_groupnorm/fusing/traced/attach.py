"""``fuse(graph=True)``: gives an ``Entry`` to each module that holds a norm. No class changes.

The outermost entry that a call reaches traces all below it. The others take over where it cannot.
"""

import inspect
from collections.abc import Iterator

from torch import nn

from ... import compat
from ...quirks import (
    looping_methods,
    may_normalise,
    norm_modules,
    other_entrances,
    splits_by_memory,
    wrapped_methods,
)
from ...report import Report
from . import binding
from .entry import Entry, Loops
from .ledger import NO_NORM, Ledger, Reporter


def attach(
    roots: dict[str, nn.Module], named: dict[str, nn.Module], memory_limit: int | None
) -> Report:
    """Binds entries to the model, and returns its report. A second call returns the same one."""
    routers = {module: binding.router_of(module) for module in named.values()}
    earlier = {m: entry.reporter.places for m, entry in routers.items() if isinstance(entry, Entry)}
    for ledger in {ledger for places in earlier.values() for ledger, _ in places}:
        if ledger.is_for(named):
            _set_limit(ledger, named, memory_limit)
            return ledger.report
    for module in named.values():
        binding.unbind(module)
    ledger = Ledger(named)
    entries = list(entries_for(roots, named, ledger, earlier))
    for module, entry, methods in entries:
        binding.bind(module, entry, methods)
    if memory_limit and not entries:
        raise ValueError("memory_limit cannot be kept: the model has no norm, so it is not traced")
    if not entries:
        ledger.report.notes.append("Nothing is traced: the model has no norm to fuse.")
    _set_limit(ledger, named, memory_limit)
    return ledger.report


def _set_limit(ledger: Ledger, named: dict[str, nn.Module], memory_limit: int | None) -> None:
    ledger.memory_limit = memory_limit
    if memory_limit:  # which only graphs can keep
        ledger.withdraw_stock(NO_NORM)
    for name, module in named.items() if memory_limit else ():
        if (methods := looping_methods(module)) and binding.router_of(module) is None:
            binding.bind(module, Loops(module, Reporter([(ledger, name)]), False), methods)


def entries_for(
    roots: dict[str, nn.Module],
    named: dict[str, nn.Module],
    ledger: Ledger,
    earlier: dict[nn.Module, list[tuple[Ledger, str]]],
) -> Iterator[tuple[nn.Module, Entry, list[str]]]:
    """``earlier`` has the reports that a module is in already, and its names there."""
    names = {module: name for name, module in named.items()}
    norms = norm_modules(names)
    for root_name, root in roots.items():
        # A pipeline's text encoder may spell an RMS norm, but has no convolution beside it.
        if norms.isdisjoint(root.modules()) and (root_name or not may_normalise(root.modules())):
            continue
        for module, takes_calls, methods in _entry_points(root, norms):
            reporter = Reporter([*earlier.get(module, ()), (ledger, names[module])])
            yield module, Entry(module, reporter, takes_calls), methods


def _entry_points(
    module: nn.Module, norms: set[nn.Module], is_covered: bool = False, is_loop: bool = False
) -> Iterator[tuple[nn.Module, bool, list[str]]]:
    """Each module, whether to trace its calls, and the methods that are called directly.

    Those are the outermost ``forward``, and whatever ``encode`` and ``decode`` run.
    """
    coders, methods = other_entrances(module)
    inside = {part for coder in coders for part in coder.modules()}
    is_delegated = coders and norms.intersection(module.modules()) <= inside
    forward = type(module).forward
    wrapped = wrapped_methods(module)
    takes_calls = forward is not nn.Module.forward and not (is_delegated or wrapped or is_loop)
    methods += wrapped
    if takes_calls and not is_covered and inspect.isfunction(forward):
        methods.append("forward")
    # ``Module.compile`` is the user's own choice for this module.
    is_free = (
        vars(module).get(compat.CALL_OVERRIDE) is None or binding.router_of(module) is not None
    )
    if (takes_calls or methods) and is_free:
        yield module, takes_calls, methods
    for child in module.children():
        if child in coders or not norms.isdisjoint(child.modules()):
            is_inside = (is_covered or takes_calls) and child not in coders
            yield from _entry_points(
                child, norms, is_inside, child in coders and splits_by_memory(module)
            )
