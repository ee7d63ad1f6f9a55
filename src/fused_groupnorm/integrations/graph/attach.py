"""``fuse(graph=True)``: has a model's entry points compiled, without changing any class.

Each entry point becomes a bound method in the module's own ``__dict__``. So hooks run outside the
graph, a deep copy binds it to the copy, and a pickle holds the stock method.
"""

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

import torch
from torch import nn

from ... import compat
from .. import wrappers
from ..report import Report
from .entry import Entry, is_pytorchs
from .frame_caches import compares_with_placeholder
from .ledger import Ledger, norm_modules
from .untraceable import make_flags_plain, stand_ins

_MARK = "_fused_groupnorm_entry"
_CODERS = {"encode": "encoder", "decode": "decoder"}

_Methods = list[tuple[weakref.ref[nn.Module], Callable[..., Any]]]
_lent_methods = weakref.WeakKeyDictionary[nn.Module, _Methods]()


def attach(
    roots: dict[str, nn.Module], named: dict[str, nn.Module], is_channels_last: bool
) -> Report:
    """A second call goes on with the first one's report."""
    entries = [entry for module in named.values() for entry in _entries_of(module)]
    is_same_model = entries and entries[0].ledger.is_for(named)
    ledger = entries[0].ledger if is_same_model else Ledger(named)
    ledger.may_change_dropout |= is_channels_last
    if is_same_model:
        return ledger.report
    for module in named.values():
        detach(module)
    names = {module: name for name, module in named.items()}
    norms = norm_modules(names)
    for root_name, root in roots.items():
        if root_name and norms.isdisjoint(root.modules()):
            continue  # such as a pipeline's text encoder
        for module, method in _methods_to_wrap(root, norms):
            _wrap(module, method, ledger, names[module])
        for module in root.modules():
            make_flags_plain(module)
            for name, function in stand_ins(module).items():
                if name not in vars(module):
                    entry = Entry(function, ledger, names[module], True)
                    _bind(module, vars(module), name, _method(entry, name))
    return ledger.report


@contextlib.contextmanager
def attached(root: nn.Module) -> Iterator[None]:
    """For a model that others use unfused in between. Its graphs last from one time to the next."""
    if root not in _lent_methods:
        named = dict(root.named_modules())
        ledger, names = Ledger(named), {module: name for name, module in named.items()}
        _lent_methods[root] = [
            (weakref.ref(m), _method(Entry(getattr(type(m), name), ledger, names[m], True), name))
            for m, name in _methods_to_wrap(root, norm_modules(names))
        ]
    with contextlib.ExitStack() as undo:
        for reference, function in _lent_methods[root]:
            module, name = reference(), function.__name__
            if module is not None and name not in vars(module):
                vars(module)[name] = MethodType(function, module)
                undo.callback(vars(module).pop, name, None)
        yield


def detach(module: nn.Module) -> None:
    for holder, name in _places(module):
        entry = _entry_in(holder.get(name))
        if entry is None:
            continue
        if entry.is_own and holder is vars(module) and name == entry.function.__name__:
            del holder[name]
        else:
            holder[name] = MethodType(entry.function, module)
    if getattr(vars(module).get(compat.REPLICATE_METHOD), "__func__", None) is _replicate:
        del vars(module)[compat.REPLICATE_METHOD]


def _methods_to_wrap(root: nn.Module, norms: set[nn.Module]) -> list[tuple[nn.Module, str]]:
    repaired = [(m, "forward") for m in root.modules() if compares_with_placeholder(m)]
    return list(dict.fromkeys([*_entry_points(root, norms), *repaired]))


def _entry_points(
    module: nn.Module, norms: set[nn.Module], is_covered: bool = False
) -> Iterator[tuple[nn.Module, str]]:
    """The outermost ``forward``, and whatever ``encode`` and ``decode`` run, which bypass it.

    Also PyTorch's own norms and containers. After a graph break in a loop, Dynamo gives that
    function up and starts again in those that it calls, but never in one of PyTorch's.
    """
    coders = []
    for method, name in _CODERS.items():
        if not inspect.isfunction(getattr(type(module), method, None)):
            continue
        # The method itself loops over tiles or frames, which a graph would unroll.
        if isinstance(coder := getattr(module, name, None), nn.Module):
            coders.append(coder)
        else:
            yield module, method
    inside = {part for coder in coders for part in coder.modules()}
    is_delegated = coders and norms.intersection(module.modules()) <= inside
    is_outermost = not (is_covered or is_delegated)
    if _can_wrap_forward(module) and (is_outermost or is_pytorchs(type(module).forward)):
        is_covered = True
        yield module, "forward"
    for child in module.children():
        if child in coders or not norms.isdisjoint(child.modules()):
            yield from _entry_points(child, norms, is_covered and child not in coders)


def _can_wrap_forward(module: nn.Module) -> bool:
    has_forward = type(module).forward is not nn.Module.forward
    return (
        has_forward and inspect.isfunction(type(module).forward) and bool(_slots(module, "forward"))
    )


def _slots(module: nn.Module, name: str) -> list[tuple[dict[str, Any], str]]:
    """Where the method goes. Beneath offloading's wrappers, which should not be compiled."""
    present = vars(module).get(name)
    if present is None or (isinstance(present, MethodType) and present.__self__ is module):
        return [(vars(module), name)]
    return (
        wrappers.saved_forwards(module)
        if name == "forward" and wrappers.follows_class(module)
        else []
    )


def _wrap(module: nn.Module, name: str, ledger: Ledger, prefix: str) -> None:
    for holder, key in _slots(module, name):
        function = holder[key].__func__ if key in holder else getattr(type(module), name)
        _bind(
            module, holder, key, _method(Entry(function, ledger, prefix, key not in holder), name)
        )


def _bind(module: nn.Module, holder: dict[str, Any], key: str, method: Callable[..., Any]) -> None:
    holder[key] = MethodType(method, module)
    vars(module).setdefault(compat.REPLICATE_METHOD, MethodType(_replicate, module))


def _method(entry: Entry, name: str) -> Callable[..., Any]:
    function, traced = entry.function, entry.traced

    def method(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return traced(self, *args, **kwargs)
        return entry.call(self, *args, **kwargs)

    functools.update_wrapper(method, function, updated=())
    # accelerate would follow __wrapped__ past us. Pickle finds a method by its name.
    vars(method).update({"__signature__": inspect.signature(function), _MARK: entry})
    del vars(method)["__wrapped__"]
    method.__name__ = name
    return method


def _replicate(module: nn.Module) -> nn.Module:
    """DataParallel copies the module's attributes, whose methods are bound to the original."""
    replica: nn.Module = getattr(type(module), compat.REPLICATE_METHOD)(module)
    detach(replica)
    return replica


_replicate.__name__ = compat.REPLICATE_METHOD


def _places(module: nn.Module) -> list[tuple[dict[str, Any], str]]:
    return [(holder, name) for holder in wrappers.holders(module) for name in list(holder)]


def _entries_of(module: nn.Module) -> list[Entry]:
    return [entry for holder, name in _places(module) if (entry := _entry_in(holder[name]))]


def _entry_in(attribute: object) -> Entry | None:
    function = attribute.__func__ if isinstance(attribute, MethodType) else None
    entry = getattr(function, _MARK, None)
    return entry if entry and not hasattr(function, "__wrapped__") else None
