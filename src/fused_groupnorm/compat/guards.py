"""Reads and edits the guards that decide whether one of Dynamo's graphs serves a call."""

import re
import weakref
from collections.abc import Callable, Iterable
from types import CodeType
from typing import Any

from torch._dynamo import eval_frame
from torch._dynamo.guards import GuardBuilder
from torch.fx import Node

_NO_MODEL = type("NoModel", (), {})


def graph_for(code: CodeType, variables: dict[str, Any]) -> CodeType | None:
    """The bytecode that Dynamo would run in place of ``code``, for these arguments."""
    for entry in eval_frame._debug_get_cache_entry_list(code):
        if entry.code is not None and entry.guard_manager.root.check(variables):
            return entry.code  # type: ignore[no-any-return]
    return None


def failed_guard(frame: Any, is_ours: Callable[[Any], bool]) -> str:
    """The text of a guard that keeps the frame from its nearest graph. Empty if it has none."""
    entries, variables = eval_frame._debug_get_cache_entry_list(frame.f_code), dict(frame.f_locals)
    managers = [entry.guard_manager for entry in entries if is_ours(entry.code)]
    if not managers:
        return ""
    checks = [(manager.check_verbose(variables), manager) for manager in managers]
    check, manager = max(checks, key=lambda pair: pair[0].num_guards_executed)
    parts = check.verbose_code_parts
    if len(parts) > 1:  # the guards on sizes are one function, which reports all of them
        parts = [part for part in parts if not _holds(part, manager, variables)]
    text = next(iter(parts), "an object that it was traced for exists")
    return _in_one_spelling(re.split(r"  #|\n", text)[0].strip())


def _holds(guard: str, manager: Any, variables: dict[str, Any]) -> bool:
    try:
        scope = {**(manager.closure_vars or {}), "L": variables}
        return bool(eval(guard, dict(manager.global_scope), scope))
    except Exception:
        return False


def name_of_input(node: Node) -> str:
    """How a guard's text names this input of a graph."""
    return text_of(node._dynamo_source)  # type: ignore[attr-defined]


def text_of(source: Any) -> str:
    return _in_one_spelling(source.name() if callable(source.name) else source.name)


def _in_one_spelling(text: str) -> str:
    return re.sub(r"\.__dict__\['(\w+)'\]", r".\1", text)


def has_alias(output: Any, name: str) -> bool:
    """Whether the traced code has also reached this input in another way."""
    return any(
        name in map(text_of, (guard.originating_source, *guard.create_fn.keywords.values()))
        for guard in output.guards
        if getattr(guard.create_fn, "func", None) is GuardBuilder.DUPLICATE_INPUT
    )


def guard_only_types(output: Any, inputs: Iterable[Node]) -> None:
    """Leaves all else about these tensors for the graph itself to check."""
    sources = {node._dynamo_source for node in inputs}  # type: ignore[attr-defined]
    for guard in list(output.guards):
        function = getattr(guard.create_fn, "func", guard.create_fn)
        if function is GuardBuilder.TENSOR_MATCH and guard.originating_source in sources:
            output.guards.inner.discard(guard)
            output.guards.add(guard.originating_source.make_guard(GuardBuilder.TYPE_MATCH))


def drop_idle_hook_guards(output: Any, has_gradients: bool) -> None:
    """Of the six dictionaries of hooks in a module that has none, only two can change a result.

    Two others only describe the hooks in those, and the last two are for backward.
    """
    says_empty = getattr(GuardBuilder, "EMPTY_NN_MODULE_HOOKS_DICT", None)
    found = [guard for guard in output.guards if guard.create_fn is says_empty]
    names = [text_of(guard.originating_source) for guard in found]
    idle = {f"{name}_with_kwargs" for name in names}
    for_backward = () if has_gradients else ("._backward_hooks", "._backward_pre_hooks")
    for guard, name in zip(found, names, strict=True):
        if name in idle or name.endswith(for_backward):
            output.guards.inner.discard(guard)


def exempt_from_limit(result: Any, frame: Any) -> None:
    """Keeps a graph out of the count that ends the user's own ``torch.compile`` of a function.

    Dynamo counts apart the graphs that it believes to be for another object in a variable.
    """
    others = dict.fromkeys(frame.f_locals, weakref.ref(_NO_MODEL))
    result.guarded_code.guard_manager.id_matched_objs = others
