"""The two backends of ``torch.compile``. pyproject.toml names them as entry points."""

import copy
import logging
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from ... import compat
from ...runtime.errors import is_strict
from . import repairs
from .calls import name_of
from .outcomes import Outcome, outcomes
from .program import Program
from .rewrites import REWRITES
from .rewrites.norms import is_norm, why_skipped
from .values import set_value
from .warm_up import compile_kernels

Compiled = Callable[..., Any]

_log = logging.getLogger("fused_groupnorm")
# These change a tensor's description, so that Dynamo's example of it is wrong for earlier nodes.
_RESHAPES_IN_PLACE = {
    *("squeeze_", "unsqueeze_", "transpose_", "t_", "swapaxes_", "swapdims_"),
    *("resize_", "resize_as_", "set_", "as_strided_", "detach_"),
}


def fused_groupnorm(module: GraphModule, inputs: Sequence[object], **options: Any) -> Compiled:
    """Rewrites the graph, and runs it as ordinary PyTorch calls."""
    if options:
        raise ValueError(
            f"backend='fused_groupnorm' generates no code, so it takes no {' or '.join(options)}. "
            "Use backend='fused_groupnorm_inductor'"
        )
    return for_python(module)[0]


def fused_groupnorm_inductor(
    module: GraphModule,
    inputs: Sequence[object],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Compiled:
    """Rewrites the graph, and hands it to Inductor."""
    _rewrite(module, may_change_dropout=True)  # Inductor draws other masks anyway
    return compat.compile_with_inductor(module, inputs, mode, options)


def for_python(
    module: GraphModule, may_change_dropout: bool = False
) -> tuple[Compiled, list[Outcome]]:
    results = _rewrite(module, may_change_dropout)
    for graph in _graph_modules(module):
        repairs.restore_checkpoints(graph)
        graph.recompile()
    return module.forward, results


def _rewrite(module: GraphModule, may_change_dropout: bool) -> list[Outcome]:
    programs: list[Program] = []
    results = _rewrite_with_checkpoints(module, may_change_dropout, programs)
    for graph in _graph_modules(module):
        repairs.bracket_powers(graph)
        graph.recompile()
    compile_kernels(programs)
    for outcome in results:
        _log.info("%s: %s", ".".join(outcome.path) or "a norm", outcome.description)
    return results


def _rewrite_with_checkpoints(
    module: GraphModule, may_change_dropout: bool, programs: list[Program]
) -> list[Outcome]:
    results = []
    inputs = {node: place for place, node in enumerate(module.graph.find_nodes(op="placeholder"))}
    for call, body in repairs.checkpoints(module):
        for outcome in _rewrite_with_checkpoints(body, may_change_dropout, programs):
            weight: Any = None if outcome.weight is None else call.args[1 + outcome.weight]
            results.append(outcome._replace(weight=inputs.get(weight)))
    programs.append(_rewritten(module, may_change_dropout))
    return results + outcomes(programs[-1])


def _rewritten(module: GraphModule, may_change_dropout: bool) -> Program:
    nodes = list(module.graph.nodes)
    outdated = {id(n.meta.get("example_value")) for n in nodes if name_of(n) in _RESHAPES_IN_PLACE}
    for node in nodes:
        if id(node.meta.get("example_value")) in outdated:
            set_value(node, None)
    program = Program(module.graph, may_change_dropout)
    if all(why_skipped(node) for node in nodes if is_norm(node)):
        return program
    original = copy.deepcopy(module.graph)
    try:
        for rewrite in REWRITES:
            rewrite(program)
            program.refresh()
        module.graph.lint()
    except Exception as error:
        if is_strict():
            raise
        warnings.warn(
            f"fused_groupnorm left a graph as it was, because of {error!r}. Please report this",
            RuntimeWarning,
            stacklevel=2,
        )
        module.graph = original
        return Program(original)
    return program


def _graph_modules(module: GraphModule) -> list[GraphModule]:
    return [child for child in module.modules() if isinstance(child, GraphModule)]
