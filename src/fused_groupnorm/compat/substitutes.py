"""Answers some of a traced frame's questions in place of the code that Dynamo would follow."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

from torch import nn
from torch._dynamo import exc, variables
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, DictGetItemSource
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch._dynamo.variables.nn_module import UnspecializedNNModuleVariable

from .calls import object_input

_GET_ATTRIBUTE = next(
    name
    for name in ("var_getattr", "getattro_impl", "tp_getattro_impl")
    if name in vars(UnspecializedNNModuleVariable)
)
_UNKNOWN = object()


class Substitutes(NamedTuple):
    """Those that have a result answer None to leave the matter to Dynamo."""

    # From a module and the name of an attribute, to its value. No guard will check it.
    attribute: Callable[[nn.Module, str], bool | None]
    may_replace: Callable[[Any], bool]  # whether to offer a function's calls to ``call``
    # From a function of a layer and all its arguments, with examples for tensors, to the function
    # of one node. That gets only the layer, whose weight and bias are guarded by type and shape.
    call: Callable[[Any, Any, Any], Callable[[Any], Any] | None]
    breaks_at: Callable[[nn.Module], bool]  # whether to call a module between two graphs
    on_thread: Callable[[], None]  # the frame has asked for its thread, and no guard checks that


@contextlib.contextmanager
def substituting(substitutes: Substitutes) -> Iterator[None]:
    get_attribute = getattr(UnspecializedNNModuleVariable, _GET_ATTRIBUTE)
    trace_inside = variables.UserFunctionVariable.call_function
    call_module = UnspecializedNNModuleVariable.call_function
    call_builtin = variables.SkipFunctionVariable.call_function

    def attribute(variable: Any, frame: Any, name: str) -> Any:
        answer = substitutes.attribute(variable.value, name)
        if answer is None:
            return get_attribute(variable, frame, name)
        return variables.ConstantVariable.create(answer)

    def function(variable: Any, frame: Any, args: Any, kwargs: Any) -> Any:
        is_outermost = frame.output.current_tracer.parent is None  # not inside a checkpoint
        if substitutes.may_replace(variable.fn) and is_outermost and args and args[0].source:
            given, named = list(map(_value, args)), {k: _value(v) for k, v in kwargs.items()}
            is_known = not any(value is _UNKNOWN for value in (*given, *named.values()))
            if is_known and (target := substitutes.call(variable.fn, given, named)):
                _guard_weights(given[0], args[0].source)
                layer = object_input(frame, args[0].source)
                proxy = frame.output.create_proxy("call_function", target, (layer,), {})
                return wrap_fx_proxy(frame, proxy)
        return trace_inside(variable, frame, args, kwargs)

    def module(variable: Any, *arguments: Any) -> Any:
        if substitutes.breaks_at(variable.value):
            raise exc.Unsupported("a module that is to run between graphs")
        return call_module(variable, *arguments)

    def builtin(variable: Any, frame: Any, args: Any, kwargs: Any) -> Any:
        if variable.value is not threading.get_ident or args or kwargs:
            return call_builtin(variable, frame, args, kwargs)
        substitutes.on_thread()
        return variables.ConstantVariable.create(threading.get_ident())

    with (
        mock.patch.object(UnspecializedNNModuleVariable, _GET_ATTRIBUTE, attribute),
        mock.patch.object(UnspecializedNNModuleVariable, "call_function", module),
        mock.patch.object(variables.UserFunctionVariable, "call_function", function),
        mock.patch.object(variables.SkipFunctionVariable, "call_function", builtin),
    ):
        yield


def _value(variable: Any) -> Any:
    variable = variable.realize()
    if isinstance(variable, UnspecializedNNModuleVariable):
        return variable.value
    if type(variable) is variables.TensorVariable:
        return variable.as_proxy().node.meta["example_value"]
    return variable.as_python_constant() if variable.is_python_constant() else _UNKNOWN


def _guard_weights(layer: nn.Module, source: Any) -> None:
    own = AttrSource(source, "_parameters")  # a module's ``__getattr__`` would take microseconds
    weight, bias = (
        DictGetItemSource(own, name) if name in layer._parameters else AttrSource(source, name)
        for name in ("weight", "bias")
    )
    install_guard(
        AttrSource(weight, "shape").make_guard(GuardBuilder.EQUALS_MATCH),
        bias.make_guard(GuardBuilder.TYPE_MATCH),
    )
