"""Finds GroupNorm, InstanceNorm and the model's own calls of our functions."""

from typing import Any

import torch
from torch.fx import Node

from ...norm.execution import ops
from ...norm.spec.form import PLAIN
from ...norm.spec.operands import NAMES
from ..analysis.calls import arguments_of, name_of
from ..analysis.norm_call import NormCall
from ..analysis.values import known, value_of
from ..program import Program
from ..targets import is_target


def is_norm(node: Node) -> bool:
    return name_of(node) in ("group_norm", "instance_norm") or bool(_our_own_call(node))


def use_our_kernel(program: Program) -> None:
    for node in filter(is_norm, list(program.graph.nodes)):
        if why_skipped(node):
            continue
        arguments = {name: value for name, value in _arguments(node).items() if value is not None}
        value, own = known(node), node.args[0] if name_of(node) == "getitem" else None
        call = NormCall(**arguments, out_dtype=value.dtype)
        norm = program.add_norm(own or node, value, call, node)
        program.saved_in_stock.update(_saved_in_stock(node, call))
        program.replace(node, norm)
        if isinstance(own, Node):
            for unused in list(own.users):
                program.remove(unused)
            program.remove(own)


def _saved_in_stock(norm: Node, call: NormCall) -> list[Node]:
    """What the stock norm saves for backward: its input and weight, unless it copies them."""
    if name_of(norm) not in ("group_norm", "instance_norm"):
        return list(call.tensors().values())
    given = filter(None, [call.input, call.weight if name_of(norm) == "group_norm" else None])
    return [
        operand
        for operand in given
        if known(operand).dtype in (known(norm).dtype, torch.float32)  # or autocast widens it
        and known(operand).is_dense_in(tuple(range(known(operand).rank)))
    ]


def why_skipped(node: Node) -> str:
    """Why our kernel cannot run this norm, for the report. Empty if it can."""
    if name_of(node) == "instance_norm":
        given = arguments_of(node, "instance_norm")
        if (
            given.get("running_mean")
            or given.get("running_var")
            or not given.get("use_input_stats")
        ):
            return "it has running statistics"
    given = _arguments(node)
    values = [value_of(given[name]) for name in NAMES if given.get(name) is not None]
    input = value_of(given.get("input"))
    if not (input and value_of(node) and all(value and value.is_float for value in values)):
        return "a tensor of it is not a plain float tensor of known size"
    if not is_target(input.device):
        return "it is not on an NVIDIA GPU"
    groups = given["num_groups"] if isinstance(given.get("num_groups"), int) else input.shape[1]
    if input.elements <= groups:
        return "its groups are empty, or of one element"
    return ""


def _arguments(node: Node) -> dict[str, Any]:
    """A norm's arguments, by the names of ``NormCall``'s fields."""
    given = arguments_of(node, "group_norm", "instance_norm")
    names = "input", "num_groups", "weight", "bias", "eps"
    return _our_own_call(node) or {name: given.get(name) for name in names}


def _our_own_call(node: Node) -> dict[str, Any]:
    """The arguments of a call that the model itself makes of our functions or modules."""
    call: Any = node
    if name_of(node) == "getitem" and node.args[1] == 0:
        call = node.args[0]
        if getattr(call, "target", None) is not ops.forward_op:
            return {}
    elif node.target is not ops.infer_op:
        return {}
    num_groups, eps, activation, _, form, operands = ops.ForwardArguments.parse(call.args)
    if form != PLAIN or operands.residual is not None:  # it has fused its neighbours itself
        return {}
    options = {"activation": activation.name, "negative_slope": activation.negative_slope}
    return {"num_groups": num_groups, "eps": eps, **options, **operands._asdict()}
