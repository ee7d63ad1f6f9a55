"""What each norm of a graph got, in the words of a report."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch.fx import GraphModule, Node

from .analysis.calls import CASTS, NORM, SNAPSHOT, arguments_of, input_of, name_of
from .analysis.norm_call import NormCall
from .analysis.sums import RESIDUAL_SUM
from .find.group_norms import is_norm, why_skipped
from .foresight import Foresight
from .ops import chained_ops
from .program import Program
from .warm_up import Shapes


class Outcome(NamedTuple):
    section: str  # a field of Report
    description: str
    path: tuple[str, ...]  # of the module that called it, from the frame that Dynamo compiled
    weight: int | None  # which of the graph's inputs


def outcomes(program: Program) -> list[Outcome]:
    inputs = program.graph.find_nodes(op="placeholder")
    places = {node: place for place, node in enumerate(inputs)}
    return [
        Outcome(*_verdict(program, node), _path(node), places.get(_weight(node)))
        for node in program.graph.nodes
        if name_of(node) == NORM or is_norm(node)
    ]


class Convolutions:
    """Those of a graph that our kernel may run. Whether it does depends on each call's sizes."""

    def __init__(self, module: GraphModule, shapes: Shapes) -> None:
        self.nodes = module.graph.find_nodes(op="call_function", target=chained_ops.convolution)
        self.shapes = shapes

    def outcomes(self, arguments: Sequence[Any]) -> list[Outcome]:
        inputs = self.nodes[0].graph.find_nodes(op="placeholder")
        places = {node: place for place, node in enumerate(inputs)}
        foresight = Foresight(self.nodes, self.shapes.resizer(self.shapes.free_sizes(arguments)))
        found = []
        for conv, (plan, adds_residual) in foresight.convolutions().items():
            fusion = plan.tiling.fusion
            weight: Any = conv.args[1]
            has = {
                "the upsampling before it": plan.layer.upsamples,
                "the norm before it": fusion.normalises_input,
                RESIDUAL_SUM: adds_residual,
                "the next norm's statistics": fusion.gathers_moments,
                "the norm after it": fusion.normalises_result,
            }
            description = (
                f"with {', '.join(filter(has.get, has))}" if any(has.values()) else "alone"
            )
            weight = input_of(weight) if name_of(weight) == "narrow" else weight
            found.append(Outcome("convolutions", description, _path(conv), places.get(weight)))
        return found


def _verdict(program: Program, norm: Node) -> tuple[str, str]:
    if name_of(norm) != NORM:
        return "skipped", why_skipped(norm) or "its graph could not be rewritten"
    activation = "prelu" if NormCall.of(norm).slope else NormCall.of(norm).activation
    left_out = program.left_out[norm]
    parts = [str(activation)] if activation else []
    if not activation and not any("activation" in what for what in left_out):
        parts.append("no activation follows" if not left_out else "no activation")
    if program.absorbed[norm]:
        parts.append(f"with {', '.join(program.absorbed[norm])}")
    parts += [f"without {what}, because {why}" for what, why in left_out.items()]
    if norm in program.channels_last:
        parts.append("channels-last")
    return "fused" if activation else "norm_only", "; ".join(parts)


def _weight(norm: Node) -> Any:
    given = arguments_of(norm, "group_norm", "instance_norm") or norm.kwargs
    weight: Any = given.get("weight")
    if name_of(weight) == "getitem" and name_of(input_of(weight)) == SNAPSHOT:  # one of a batch
        weight = input_of(weight).args[weight.args[1]]
    while name_of(weight) in (*CASTS, SNAPSHOT):
        weight = input_of(weight)
    return weight


def _path(norm: Node) -> tuple[str, ...]:
    """The attribute names that lead to the norm's module, from ``L['self'].blocks[0].norm``."""
    stack = list((norm.meta.get("nn_module_stack") or {}).values())
    source = (
        re.sub(r"getattr|\b[LG]\['args'\]\[0\]|\b[LG]\['\w+'\]", "", stack[-1][0]) if stack else ""
    )
    return tuple(word for word in re.findall(r"\w+", source) if not word.startswith("_"))
