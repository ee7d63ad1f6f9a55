"""Lets a module's call become one node of a graph, without Dynamo looking inside the module."""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from torch import Tensor, nn
from torch._dynamo import variables
from torch._dynamo.variables.builder import GraphArg, wrap_fx_proxy
from torch._dynamo.variables.nn_module import UnspecializedNNModuleVariable

from . import OBJECT_EXAMPLE
from .guards import text_of

# From a module, how a guard's text reaches it, and an example of its first argument. Returns the
# function that the graph is to call with the module's arguments, or None to trace the module.
OnModule = Callable[[nn.Module, str, Tensor], Callable[..., Tensor] | None]


class _NotPlainError(Exception):
    pass


@contextlib.contextmanager
def offering_modules(
    is_wanted: Callable[[nn.Module], bool], offer: OnModule, shared_keyword: str
) -> Iterator[None]:
    """A dictionary under the ``shared_keyword`` may hold anything. The node gets a pair for it:
    the real one, and the entries that the frame has set so far, which Dynamo has not yet written.
    """
    trace_inside = UnspecializedNNModuleVariable.call_function

    def call(variable: Any, frame: Any, args: Any, kwargs: Any) -> Any:
        is_outermost = frame.output.current_tracer.parent is None  # not inside a checkpoint
        if is_wanted(variable.value) and is_outermost and variable.source and args:
            with contextlib.suppress(_NotPlainError):
                given = list(map(_plain, args))
                named = {
                    name: _shared(frame, value) if name == shared_keyword else _plain(value)
                    for name, value in kwargs.items()
                }
                if isinstance(args[0].realize(), variables.TensorVariable):
                    example = given[0].node.meta["example_value"]
                    target = offer(variable.value, text_of(variable.source), example)
                    if target is not None:
                        proxy = frame.output.create_proxy("call_function", target, (*given,), named)
                        return wrap_fx_proxy(frame, proxy)
        return trace_inside(variable, frame, args, kwargs)

    with mock.patch.object(UnspecializedNNModuleVariable, "call_function", call):
        yield


def object_input(frame: Any, source: Any) -> Any:
    """Makes a Python object an input of the graph, without a look at it or a hold on it."""
    tracer = frame.output.root_tracer
    known = vars(tracer).setdefault("fused_groupnorm_objects", {})
    if source not in known:
        name = re.sub(r"\W+", "_", text_of(source)).lower()
        known[source] = tracer.create_graph_input(name, object, OBJECT_EXAMPLE, source=source)
        known[source].node.meta["grapharg"] = GraphArg(source, OBJECT_EXAMPLE, False, None, False)
    return known[source]


def _shared(frame: Any, variable: Any) -> tuple[Any, dict[str, Any]]:
    variable = variable.realize()
    if type(variable) is not variables.ConstDictVariable or not variable.source:
        raise _NotPlainError
    if not variable.original_items.keys() <= {key.vt for key in variable.items}:  # one is deleted
        raise _NotPlainError
    changes = {
        _plain(key.vt): _plain(value, takes_sizes=True)
        for key, value in variable.items.items()
        if variable.is_new_item(variable.original_items.get(key.vt), value)
    }
    return object_input(frame, variable.source), changes


def _plain(variable: Any, takes_sizes: bool = False) -> Any:
    """The argument for a node, if it is only tensors and numbers, in lists and dictionaries."""
    variable = variable.realize()
    kind = type(variable)
    # Not a size: the module's own trace would not know how it fits the tensors.
    is_number = kind is variables.SymNodeVariable
    if kind is variables.TensorVariable or (
        is_number and (takes_sizes or variable.python_type() is float)
    ):
        return variable.as_proxy()
    if kind is variables.ConstantVariable and isinstance(variable.value, int | float | str | None):
        return variable.value
    if kind in (variables.TupleVariable, variables.ListVariable):
        return variable.python_type()(_plain(item, takes_sizes) for item in variable.items)
    if kind is variables.ConstDictVariable and variable.python_type() is dict:
        variable.install_dict_keys_match_guard()
        items = {_plain(key.vt): _plain(value) for key, value in variable.items.items()}
        if all(type(key) is str for key in items):
            return items
    raise _NotPlainError
