"""The two backends of ``torch.compile``. pyproject.toml names them as entry points."""

import copy
import functools
import logging
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from torch.fx import Graph, GraphModule

from .. import compat
from ..jit.errors import is_strict
from . import phases, repairs
from .analysis.calls import name_of
from .analysis.values import set_value
from .find.group_norms import is_norm, why_skipped
from .find.rms_norms import may_be_rms_norm
from .outcomes import Convolutions, Outcome, outcomes
from .program import Permissions, Program
from .strips import cutter
from .strips.planning import Planner
from .warm_up import Kernels, Shapes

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
    return for_python(module, Permissions())[0]


def fused_groupnorm_inductor(
    module: GraphModule,
    inputs: Sequence[object],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Compiled:
    """Rewrites the graph, and hands it to Inductor."""
    # Inductor draws other masks anyway.
    permissions = Permissions(may_change_dropout=True, runs_eagerly=False)
    shapes = Shapes(module)
    Kernels(_rewrite(module, permissions)[1], shapes).compile_as_traced()
    repairs.python_of(module)
    return compat.compile_with_inductor(module, inputs, mode, options)


class Caller(cutter.Caller, Protocol):
    needs: list[int] | None  # if a list, it gets the memory that each graph's first run takes

    def is_first_with(self, graph: object, sizes: object) -> bool: ...

    def record(self, outcomes: list[Outcome], arguments: Sequence[object]) -> None: ...


class Watcher(NamedTuple):
    """What ``fuse`` adds to a graph: strips, and a report of what depends on each call's sizes."""

    caller: Callable[[], Caller]
    edit_for_strips: Callable[[Graph], None]


def for_python(
    module: GraphModule,
    permissions: Permissions,
    last_edits: Sequence[Callable[[GraphModule], None]] = (),
    watcher: Watcher | None = None,
) -> tuple[Compiled, list[Outcome]]:
    shapes = Shapes(module)
    results, programs = _rewrite(module, permissions)
    # A graph with no norm is cut too.
    original = (programs[-1].original or _copy_of(module.graph)) if watcher else None
    for graph in repairs.graph_modules(module):
        repairs.restore_checkpoints(graph)
    for edit in last_edits:
        edit(module)
    forward = Kernels(programs, shapes).ahead_of(repairs.python_of(module))
    if not (watcher and original and cutter.computed_values(module)):
        return forward, results
    planner = Planner(module, original, permissions, watcher.edit_for_strips)
    strips = cutter.Cutter(module, shapes, planner)
    return functools.partial(
        _watched, watcher, forward, strips, Convolutions(module, shapes)
    ), results


def _watched(
    watcher: Watcher, forward: Compiled, strips: cutter.Cutter, convs: Convolutions, *arguments: Any
) -> Any:
    caller = watcher.caller()
    if convs.nodes and caller.is_first_with(convs, convs.shapes.free_sizes(arguments)):
        caller.record(convs.outcomes(arguments), arguments)
    if caller.needs is not None and caller.is_first_with(strips, None):
        caller.needs.append(strips.bytes_when_whole(arguments))
    return strips.run(forward, arguments, caller)


def _rewrite(module: GraphModule, permissions: Permissions) -> tuple[list[Outcome], list[Program]]:
    """The last program is the module's own."""
    programs: list[Program] = []
    results = _rewrite_with_checkpoints(module, permissions, programs)
    for graph in repairs.graph_modules(module):
        repairs.bracket_powers(graph)
    for outcome in results:
        _log.debug("%s: %s", ".".join(outcome.path) or "a norm", outcome.description)
    return results, programs


def _rewrite_with_checkpoints(
    module: GraphModule, permissions: Permissions, programs: list[Program]
) -> list[Outcome]:
    results = []
    inputs = {node: place for place, node in enumerate(module.graph.find_nodes(op="placeholder"))}
    for call, body in repairs.checkpoints(module):
        for outcome in _rewrite_with_checkpoints(body, permissions, programs):
            weight: Any = None if outcome.weight is None else call.args[1 + outcome.weight]
            results.append(outcome._replace(weight=inputs.get(weight)))
    programs.append(_rewritten(module, permissions))
    return results + outcomes(programs[-1])


def _rewritten(module: GraphModule, permissions: Permissions) -> Program:
    nodes = list(module.graph.nodes)
    outdated = {id(n.meta.get("example_value")) for n in nodes if name_of(n) in _RESHAPES_IN_PLACE}
    for node in nodes:
        if id(node.meta.get("example_value")) in outdated:
            set_value(node, None)
    program = Program(module.graph, permissions)
    is_wanted = permissions.is_part_of_fused_graph or any(
        is_norm(node) and not why_skipped(node) for node in nodes
    )
    if not (is_wanted or any(map(may_be_rms_norm, nodes))):
        return program
    original = _copy_of(module.graph)
    try:
        if is_wanted or _has_rms_norm(module.graph):
            phases.run(phases.PHASES, program, is_strict())
            for rewrite in permissions.last_rewrites:
                rewrite(program)
            program.original = original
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
        return Program(original, permissions)
    return program


def _has_rms_norm(graph: Graph) -> bool:
    trial = Program(_copy_of(graph), Permissions())
    phases.run([phases.CLEAN, phases.FIND], trial, False)
    return any(trial.norms())


def _copy_of(graph: Graph) -> Graph:
    twin = copy.deepcopy(graph)
    for old, new in zip(graph.nodes, twin.nodes, strict=True):
        # Inductor needs the attributes that Dynamo has put on the inputs.
        vars(new).update({name: v for name, v in vars(old).items() if name not in vars(new)})
    return twin
