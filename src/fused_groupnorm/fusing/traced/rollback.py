"""Undoes a graph that has failed, so that its stock code can run as if it had never started.

A graph has no ``try`` and no ``with``, and Dynamo applies Python's side effects only after it. So
an error at run time, such as a lack of memory, would skip all three. Stock code does them right.
The graph can have changed three things by then: modes, its inputs, and random state.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from ... import compat
from ...graph import repairs
from ...graph.analysis.memory import Memory, is_opaque
from ...graph.analysis.values import value_of
from ...graph.program import HAS_HANDLER

_UNDONE = "_fused_groupnorm_undone"

# What each switch of a mode that has run so far returned, by its name.
_switched = ContextVar[dict[str, Any]]("switched")


class Failure(NamedTuple):
    description: str
    is_suspect: bool  # whether stock code should fail as well


def has_handlers(module: GraphModule) -> bool:
    graphs = (child.graph for child in repairs.graph_modules(module))
    return any(node.meta.get(HAS_HANDLER) for graph in graphs for node in graph.nodes)


def why_not_undoable(module: GraphModule) -> str:
    for _, body in repairs.checkpoints(module):
        if _switches(body) or written_inputs(body) or why_not_undoable(body):
            return "changes a mode or a tensor inside a checkpoint"
    for input in written_inputs(module).values():
        value = value_of(input)
        if value is None or value.requires_grad:
            return "overwrites a tensor that needs a gradient"
    return ""


def failure_of(error: BaseException) -> Failure | None:
    """None unless the error comes from a graph that has been undone."""
    failure: Failure | None = vars(error).pop(_UNDONE, None)
    return failure


class Plan:
    """How to undo one graph. It is made before the graph is rewritten."""

    def __init__(self, module: GraphModule, may_draw_later: bool) -> None:
        """With ``may_draw_later``, a run that draws no random number says nothing of the next."""
        self._written = list(written_inputs(module))
        self._has_handlers = has_handlers(module)
        values = filter(None, map(value_of, module.graph.nodes))
        self._gpus = {value.device for value in values if value.device.type == "cuda"}
        self._may_draw = True  # until a run has shown otherwise
        self._may_draw_later = may_draw_later
        self._switches: list[tuple[str, Callable[..., Any], Any, Any]] = []

    def prepare(self, module: GraphModule) -> None:
        """Has the rewritten graph note each mode that it enters or leaves."""
        for node in _switches(module):
            args, kwargs = map_arg((node.args, node.kwargs), _result_of)
            self._switches.append((node.name, node.target, args, kwargs))  # type: ignore[arg-type]
            with module.graph.inserting_after(node):
                module.graph.call_function(note_switch, (node.name, node))

    def guarded(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        """The prepared graph as a function that undoes its own work when it fails."""
        return lambda *arguments: self._run(forward, arguments)

    def _run(self, forward: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        kept = [(arguments[place].data, arguments[place].data.clone()) for place in self._written]
        random_state = self._random_state() if self._may_draw else []
        has_gradients = torch.is_grad_enabled()
        switched: dict[str, Any] = {}
        token = _switched.set(switched)
        try:
            result = forward(*arguments)
        except BaseException as error:
            self._leave_modes(switched)
            torch.set_grad_enabled(has_gradients)
            for tensor, values in kept:
                tensor.copy_(values)
            for generator, state in random_state:
                generator.set_state(state)
            is_suspect = not (self._has_handlers or isinstance(error, torch.OutOfMemoryError))
            if inner := failure_of(error):  # of a hidden block, which may have a handler
                is_suspect &= inner.is_suspect
            setattr(error, _UNDONE, Failure(type(error).__name__, is_suspect))
            raise
        finally:
            _switched.reset(token)
        if random_state and not self._may_draw_later:
            self._may_draw = not all(g.get_state().equal(state) for g, state in random_state)
        return result

    def _random_state(self) -> list[tuple[torch.Generator, Tensor]]:
        if self._gpus and torch.cuda.is_current_stream_capturing():
            return []  # a capture hides the state, and an error ends it anyway
        on_gpus = (torch.cuda.default_generators[gpu.index] for gpu in self._gpus)
        return [(each, each.get_state()) for each in (torch.default_generator, *on_gpus)]

    def _leave_modes(self, switched: dict[str, Any]) -> None:
        """Each switch has its opposite later in the graph, so the rest of them leave all modes."""

        def resolved(argument: Any) -> Any:
            return switched[argument.name] if isinstance(argument, _Result) else argument

        for name, function, *given in self._switches:
            if name not in switched:
                args, kwargs = torch.fx.node.map_aggregate(given, resolved)
                switched[name] = function(*args, **kwargs)


class _Result:
    def __init__(self, name: str) -> None:
        self.name = name


def _result_of(node: Node) -> Any:
    return _Result(node.name)


def note_switch(name: str, result: Any) -> None:
    _switched.get()[name] = result


def _switches(module: GraphModule) -> list[Node]:
    """PyTorch's own calls that take no tensor and make none, such as the two ends of autocast."""
    found: dict[Node, None] = {}
    for node in module.graph.nodes:
        origin = getattr(node.target, "__module__", None) or ""
        is_pytorchs = node.op == "call_function" and origin.split(".")[0] == "torch"
        makes_tensor = isinstance(node.meta.get("example_value"), Tensor) or value_of(node)
        takes_tensor = any(input not in found for input in node.all_input_nodes)
        if is_pytorchs and is_opaque(node) and not (takes_tensor or makes_tensor):
            found[node] = None
    return list(found)


def written_inputs(module: GraphModule) -> dict[int, Node]:
    memory, inputs = Memory(module.graph), module.graph.find_nodes(op="placeholder")
    return {
        place: input
        for place, input in enumerate(inputs)
        if isinstance(example := input.meta.get("example_value"), Tensor)
        and (memory.is_written_after(input, input) or compat.was_written(example))
    }
