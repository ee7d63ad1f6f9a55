"""Takes needless calls out of a block's final graph, which a UNet runs many times in each step."""

import torch
import torch.nn.functional as F
from torch.fx import GraphModule, Node

from ...compat.attention import constant_switch
from ...graph.analysis.calls import name_of
from ...graph.analysis.values import value_of
from .rollback import note_switch


def trim(module: GraphModule) -> None:
    for node in list(module.graph.nodes):
        if switch := constant_switch(node):
            _take_no_arguments(node)
            node.target = switch
        elif node.target is F.layer_norm and len(node.args) == 5:  # which only wraps this
            node.target = torch.layer_norm
        elif name_of(node) == "unsqueeze" and _is_only_reshaped(node):
            node.replace_all_uses_with(node.all_input_nodes[0])
            module.graph.erase_node(node)


def _take_no_arguments(switch: Node) -> None:
    """If the graph fails, ``rollback`` makes any call that has not been noted, so these too."""
    inputs, switch.args = switch.all_input_nodes, ()
    for input in inputs:
        if all(user.target is note_switch for user in input.users):
            for node in (*input.users, input):
                switch.graph.erase_node(node)


def _is_only_reshaped(view: Node) -> bool:
    value = value_of(view.all_input_nodes[0])
    is_contiguous = value is not None and value.is_dense_in(tuple(range(value.rank)))
    return is_contiguous and all(name_of(user) == "reshape" for user in view.users)
