"""Tells the graphs that would not do what their Python does."""

import sys

import torch.nn.functional as F
from torch.fx import GraphModule

from ... import compat
from ...graph.repairs import graph_modules
from . import rollback
from .patches import CALLED_BY_REWRITES, is_patched


def why_unfaithful(module: GraphModule, needs_rerun: bool, is_first_frame: bool) -> str:
    """The reason, for the report, why the graph must not run. Empty if it may."""
    for owner, names in CALLED_BY_REWRITES.items():
        if patched := [name for name in names.split() if is_patched(owner, name)]:
            return f"PyTorch's {patched[0]} is patched"
    for graph in graph_modules(module):
        for node in graph.graph.nodes:
            # The graph's code calls an op by its name, and would apply a patch a second time.
            origin, name = (getattr(node.target, a, None) or "" for a in ("__module__", "__name__"))
            if origin in ("torch", F.__name__) and is_patched(sys.modules[origin], name):
                return f"PyTorch's {name} is patched"
            if compat.is_custom_function(node.target):
                return "it calls an autograd.Function, whose backward Dynamo would freeze"
            if compat.is_checkpoint(node.target) and node.kwargs.get("use_reentrant") is not False:
                return "it has a reentrant checkpoint"
    if not needs_rerun:
        return ""
    why = rollback.why_not_undoable(module) if is_first_frame else "follows a graph break"
    return why and f"it has a try, a with or a side effect, and {why}"
