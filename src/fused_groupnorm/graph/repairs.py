"""Corrects a graph whose Python code would not do what the model does, norms or no norms."""

import operator
import re
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch.fx import GraphModule, Node

from .. import compat

# In Dynamo's name for an input.
_OF_A_MODULE = re.compile(r"^l_self_|_(parameters|buffers|modules)_")


def bracket_powers(module: GraphModule) -> None:
    """Calls a function for ``(-1) ** n``, which FX prints without brackets in some releases."""
    for node in module.graph.find_nodes(op="call_function", target=operator.pow):
        if isinstance(node.args[0], int | float) and node.args[0] < 0:
            node.target = power


def python_of(module: GraphModule) -> Callable[..., Any]:
    """The graph as a plain function. The module's own call would print each error that passes."""
    for graph in graph_modules(module):
        graph.recompile()
    assert module.code  # Dynamo's kind of module makes its ``forward`` only when asked for this
    return module.forward


def graph_modules(module: GraphModule) -> list[GraphModule]:
    """The module, and the bodies nested in it, such as those of checkpoints."""
    return [child for child in module.modules() if isinstance(child, GraphModule)]


def checkpoints(module: GraphModule) -> list[tuple[Node, GraphModule]]:
    """Each call of ``torch.utils.checkpoint``, with the graph of the function that it was given."""
    calls: list[Any] = [node for node in module.graph.nodes if compat.is_checkpoint(node.target)]
    return [(call, getattr(module, call.args[0].target)) for call in calls]


def restore_checkpoints(module: GraphModule) -> None:
    """Puts real checkpoints in place of Dynamo's op, which only leaves marks for a compiler."""
    for call, _ in checkpoints(module):
        options = {name: value for name, value in call.kwargs.items() if name != "use_reentrant"}
        owned = [bool(_OF_A_MODULE.search(getattr(given, "name", ""))) for given in call.args[1:]]
        call.target, call.kwargs = checkpoint, options
        call.insert_arg(1, tuple(owned))


def checkpoint(body: GraphModule, owned: tuple[bool, ...], *arguments: Any, **options: Any) -> Any:
    """Checkpoints ``body``. Like stock, it saves no tensor that is ``owned`` by a module."""
    if context_fn := compat.checkpoint_context(body):
        options["context_fn"] = context_fn
    kept = {
        place: argument
        for place, argument in enumerate(arguments)
        if owned[place] or (isinstance(argument, Tensor) and argument.is_inference())
    }
    # One of them stays as an alias that nothing changes, from which to tell the GPU's generator.
    aliases = [
        t.data for t in kept.values() if type(t) is torch.nn.Parameter and not t.is_inference()
    ]
    given = [None if place in kept else argument for place, argument in enumerate(arguments)]
    count = len(given)

    def run(*inputs: Any) -> Any:
        return body.forward(*(kept.get(place, input) for place, input in enumerate(inputs[:count])))

    return torch.utils.checkpoint.checkpoint(
        run, *given, *aliases[:1], **options, use_reentrant=False
    )


def power(base: Any, exponent: Any) -> Any:
    return base**exponent
