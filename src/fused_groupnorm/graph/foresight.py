"""Works out, without running a graph, what its chained ops will choose for some sizes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import Node, map_arg

from ..convolution.plan import Fusion, Plan
from .analysis.calls import NORM, input_of, name_of
from .analysis.norm_call import NormCall
from .analysis.values import known
from .lower.chains import norm_before
from .ops import routes
from .ops.routes import Route

Shape = tuple[int, ...]
Resize = Callable[[Shape], Shape]  # from a shape that the rewrites saw


class Taken(NamedTuple):
    """A convolution that our kernel will run."""

    plan: Plan
    adds_residual: bool


class Foresight:
    def __init__(self, convolutions: list[Node], resize: Resize) -> None:
        """Takes the nodes that call ``chained_ops.convolution``."""
        found = {conv: _layer_of(conv, resize) for conv in convolutions}
        self._layers = {conv: layer for conv, layer in found.items() if layer}
        self._readers = {norm_before(conv): layer for conv, layer in self._layers.items()}

    def convolutions(self) -> dict[Node, Taken]:
        taken = {}
        for conv, layer in self._layers.items():
            fusion, before = Fusion(), norm_before(conv)
            after = min(conv.users) if conv.kwargs.get("may_defer") else None
            if before and self.route(before) is Route.ON_LOAD:
                fusion = Fusion(True, NormCall.of(before).activation)
            route = self.route(after) if after and name_of(after) == NORM else Route.ALONE
            if after and route is Route.IN_STORE:
                activation = NormCall.of(after).activation
                fusion = fusion._replace(normalises_result=True, store_activation=activation)
            fusion = fusion._replace(gathers_moments=route is Route.ON_LOAD)
            plan = routes.plan_for(layer, fusion, known(conv).device)
            taken[conv] = Taken(plan, bool(after and after.kwargs.get("residual")))
        return taken

    def route(self, norm: Node) -> Route:
        call = NormCall.of(norm)
        layers = (
            self._layers.get(call.input) if self.is_given_sum(norm) else None,
            self._readers.get(norm),
        )
        options = bool(call.pad), call.has_small_terms, call.owns_input
        return routes.route_of_norm(call.kind, *layers, *options, known(norm).device)

    def is_taken(self, conv: Node) -> bool:
        return conv in self._layers

    def is_given_sum(self, node: Node) -> bool:
        """Whether a convolution adds the residual of this norm or sum."""
        input: Any = node.kwargs["input"]
        return input in self._layers and bool(input.kwargs.get("may_defer"))

    def leaves_padding(self, norm: Node) -> bool:
        """Whether the convolution after this norm pads for it."""
        return norm in self._readers


def _layer_of(conv: Node, resize: Resize) -> Any:
    norm = norm_before(conv)
    input = NormCall.of(norm).input if norm else input_of(conv)
    given: Any = (norm or conv).kwargs
    pad: Any = map_arg(tuple(given.get("pad", ())), traced_number)
    front = resize(known(given["front"]).shape)[2] if "front" in given else 0
    shape, pad_mode = resize(known(input).shape), given.get("pad_mode", "constant")
    geometry: Any = conv.args[3]
    return routes.layer_for(shape, known(conv).device, geometry, pad, pad_mode, front)


def traced_number(node: Node) -> Any:
    """The number that a symbolic argument was in the call that was traced."""
    example = node.meta.get("example_value")
    if isinstance(example, torch.SymInt | torch.SymFloat):
        hint: Any = example.node.hint or 0
        return int(hint) if isinstance(example, torch.SymInt) else float(hint)
    return example if isinstance(example, int | float) else node
