"""Gives ``x.mT`` the one spelling that the later phases know."""

import torch

from ..program import Program


def spell_out_transposes(program: Program) -> None:
    """Dynamo traces it as an attribute or as an ATen op, by its release."""
    for node in program.graph.nodes:
        is_attribute = node.target is getattr and node.args[1] == "mT"
        if is_attribute or node.target is torch.ops.aten.mT:
            node.op, node.target, node.args = "call_method", "transpose", (node.args[0], -2, -1)
