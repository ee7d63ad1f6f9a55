"""Lets a module's call become one node of a graph, without Dynamo looking inside the module."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from torch import Tensor, nn
from torch._dynamo import variables
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch._dynamo.variables.nn_module import UnspecializedNNModuleVariable

from .guards import text_of

# From a module, how a guard's text reaches it, and an example of its first argument. Returns the
# function that the graph is to call with the module's arguments, or None to trace the module.
OnModule = Callable[[nn.Module, str, Tensor], Callable[..., Tensor] | None]


class _NotPlainError(Exception):
    pass


@contextlib.contextmanager
def offering_modules(is_wanted: Callable[[nn.Module], bool], offer: OnModule) -> Iterator[None]:
    trace_inside = UnspecializedNNModuleVariable.call_function

    def call(variable: Any, frame: Any, args: Any, kwargs: Any) -> Any:
        is_outermost = frame.output.current_tracer.parent is None  # not inside a checkpoint
        if is_wanted(variable.value) and is_outermost and variable.source and args:
            with contextlib.suppress(_NotPlainError):
                given, named = list(map(_plain, args)), {k: _plain(v) for k, v in kwargs.items()}
                if isinstance(args[0].realize(), variables.TensorVariable):
                    example = given[0].node.meta["example_value"]
                    target = offer(variable.value, text_of(variable.source), example)
                    if target is not None:
                        proxy = frame.output.create_proxy("call_function", target, (*given,), named)
                        return wrap_fx_proxy(frame, proxy)
        return trace_inside(variable, frame, args, kwargs)

    with mock.patch.object(UnspecializedNNModuleVariable, "call_function", call):
        yield


def _plain(variable: Any) -> Any:
    """The argument for a node, if it is only tensors and numbers, in lists and dictionaries."""
    variable = variable.realize()
    kind = type(variable)
    # Not a size: the module's own trace would not know how it fits the tensors.
    is_float = kind is variables.SymNodeVariable and variable.python_type() is float
    if kind is variables.TensorVariable or is_float:
        return variable.as_proxy()
    if kind is variables.ConstantVariable and isinstance(variable.value, int | float | str | None):
        return variable.value
    if kind in (variables.TupleVariable, variables.ListVariable):
        return variable.python_type()(map(_plain, variable.items))
    if kind is variables.ConstDictVariable and variable.python_type() is dict:
        variable.install_dict_keys_match_guard()
        items = {_plain(key.vt): _plain(value) for key, value in variable.items.items()}
        if all(type(key) is str for key in items):
            return items
    raise _NotPlainError
