"""``fuse(graph=True)``: gives an ``Entry`` to each module that holds a norm. No class changes.

The outermost entry that a call reaches traces all below it. The others take over where it cannot.
"""

import contextlib
import inspect
import weakref
from collections.abc import Iterator

from torch import nn

from ... import compat
from ...quirks import may_normalise, norm_modules, other_entrances
from ...report import Report
from . import binding
from .binding import Binding, Method
from .entry import Entry
from .ledger import Ledger, Reporter

_lent_bindings = weakref.WeakKeyDictionary[nn.Module, list[Binding]]()


def attach(roots: dict[str, nn.Module], named: dict[str, nn.Module]) -> Report:
    """Binds entries to the model, and returns its report. A second call returns the same one."""
    routers = {module: binding.router_of(module) for module in named.values()}
    earlier = {m: entry.reporter.places for m, entry in routers.items() if isinstance(entry, Entry)}
    for ledger in {ledger for places in earlier.values() for ledger, _ in places}:
        if ledger.is_for(named):
            return ledger.report
    for module in named.values():
        binding.unbind(module)
    ledger = Ledger(named)
    entries = list(_entries(roots, named, ledger, earlier))
    for module, entry, methods in entries:
        binding.bind(module, entry, methods)
    if not entries:
        ledger.report.notes.append("Nothing is traced: the model has no norm to fuse.")
    return ledger.report


@contextlib.contextmanager
def attached(root: nn.Module) -> Iterator[None]:
    """Fuses a shared model for the length of a ``with`` only."""
    if root not in _lent_bindings:
        named = dict(root.named_modules())
        _lent_bindings[root] = [
            lent
            for module, entry, methods in _entries({"": root}, named, Ledger(named), {})
            for lent in (entry, *(Method(module, name) for name in methods))
        ]
    with contextlib.ExitStack() as undo:
        for lent in _lent_bindings[root]:
            module = lent.module()
            if module is not None and lent.attribute not in vars(module):
                vars(module)[lent.attribute] = lent
                undo.callback(vars(module).pop, lent.attribute, None)
        yield


def _entries(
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
    module: nn.Module, norms: set[nn.Module], is_covered: bool = False
) -> Iterator[tuple[nn.Module, bool, list[str]]]:
    """Each module, whether to trace its calls, and the methods that are called directly.

    Those are the outermost ``forward``, and whatever ``encode`` and ``decode`` run.
    """
    coders, methods = other_entrances(module)
    inside = {part for coder in coders for part in coder.modules()}
    is_delegated = coders and norms.intersection(module.modules()) <= inside
    forward = type(module).forward
    takes_calls = forward is not nn.Module.forward and not is_delegated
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
            yield from _entry_points(
                child, norms, (is_covered or takes_calls) and child not in coders
            )
