"""Finds the schedule and budget for a call under a limit, or says which limit it needs."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from ... import compat
from .. import phases
from ..analysis.calls import HIDDEN, name_of
from ..analysis.memory import is_opaque, state_updated_by
from ..program import Permissions, Program
from . import budget
from .budget import Budget
from .examples import bytes_in, examples_of, is_bookkeeping
from .schedule import Schedule, Step

_T = TypeVar("_T")

_REMEMBERED = 32
_LOWEST_WITHOUT_CHUNKS = 32  # rows. Lower strips would lose more than chunks do
_STEPS_OF_HELD_MEMORY = 32  # in a limit. Chunks of a video that fall in one step share a budget


class MemoryLimitError(torch.OutOfMemoryError):
    """A graph cannot run in the memory that it may take. Nothing of it has run."""


class _Cut(NamedTuple):
    schedule: Schedule
    on_host: frozenset[Node]
    least: int  # bytes
    tightest: Step


class Planner:
    def __init__(
        self,
        module: GraphModule,
        original: Graph,
        permissions: Permissions,
        edit: Callable[[Graph], None],
    ) -> None:
        """``original`` is the module's graph before rewriting. ``edit`` follows our rewrites."""
        self._module, self._original = module, original
        compat.forget_real_inputs(original)
        self._permissions, self._edit = permissions, edit
        self._cuts: dict[object, _Cut] = {}
        self._budgets: dict[object, Budget] = {}

    def draws_random_numbers(self, arguments: Sequence[Any]) -> bool:
        graph = self._graph
        with compat.Draws() as draws:
            examples_of(self._module, graph, arguments, compat.fake_mode())
        return bool(draws.happened)

    def plan(
        self, arguments: Sequence[Any], limit: int, held: int, as_whole: int | None
    ) -> tuple[Schedule, Budget]:
        """``held`` is taken of the limit already, and the call takes ``as_whole`` more uncut.

        That is None for a call that must be cut.
        """
        whole_limit = sys.maxsize if as_whole is None else budget.limit_for(as_whole + held)
        if self.why_whole:
            cause = f"this model cannot be cut into strips, since {self.why_whole}"
            raise _too_little(limit, cause, whole_limit)
        cut = self._cut(arguments, limit, False)
        if cut.least + held > budget.usable(limit):
            cut = self._cut(arguments, limit, True)
        room = budget.usable(limit) - cut.least
        if held <= room and any(step.is_sweep for step in cut.schedule.steps):
            unit = -(-limit // _STEPS_OF_HELD_MEMORY)
            held = min(-(-held // unit) * unit, room)
            make = functools.partial(budget.budget_for, cut.schedule, cut.on_host, limit, held)
            return cut.schedule, remembered(self._budgets, (cut.schedule, limit, held), make)
        least, needed = limit, budget.limit_for(cut.least + held)
        while least < needed < whole_limit:  # a higher limit keeps more on the GPU
            least, needed = (
                needed,
                budget.limit_for(self._cut(arguments, needed, True).least + held),
            )
        is_enough = limit < least and needed <= least
        raise _too_little(limit, _cause(cut, held), least if is_enough else whole_limit)

    def _cut(self, arguments: Sequence[Any], limit: int, has_chunks: bool) -> _Cut:
        def cut() -> _Cut:
            graph, mode = self._graph, compat.fake_mode()
            examples = examples_of(self._module, graph, arguments, mode)
            with mode:
                schedule = Schedule(graph, examples, limit, has_chunks)
            caches = self._permissions.outputs_in_any_layout(graph)
            on_host = budget.results_on_host(schedule, caches, limit)
            height = 1 if has_chunks else _LOWEST_WITHOUT_CHUNKS
            return _Cut(schedule, on_host, *budget.least_bytes(schedule, on_host, height))

        return remembered(self._cuts, (signature(arguments), limit, has_chunks), cut)

    @functools.cached_property
    def _graph(self) -> Graph:
        program = Program(self._original, self._permissions)
        phases.run(phases.FOR_STRIPS, program, False)
        for rewrite in self._permissions.last_rewrites:
            rewrite(program)
        self._edit(program.graph)
        return program.graph

    @functools.cached_property
    def why_whole(self) -> str:
        """Strips run ops in another order, which is safe only if they do nothing but compute."""
        for node in self._graph.nodes:
            if name_of(node) == HIDDEN:
                return "it has transformer blocks or adapters"
            if node.op == "get_attr" or (is_opaque(node) and not is_bookkeeping(node)):
                return f"{_name(node)} may do more than compute"
            if name_of(node).endswith("_") or state_updated_by(node):
                return f"{_name(node)} changes a tensor in place"
        return ""


def signature(arguments: Sequence[Any]) -> object:
    """All that differs between two calls of one graph. Its weights are checked elsewhere."""
    own = (x for x in arguments if isinstance(x, int | float) or type(x) is Tensor)
    return tuple((x.shape, x.stride()) if isinstance(x, Tensor) else x for x in own)


def remembered(known: dict[object, _T], key: object, make: Callable[[], _T]) -> _T:
    if (value := known.get(key)) is None:
        if len(known) >= _REMEMBERED:
            known.clear()
        value = known[key] = make()
    return value


def in_mib(size: int) -> str:
    return f"{size / 2**20:,.{0 if size > 2**24 else 2}f} MiB"


def _too_little(limit: int, cause: str, least: int) -> MemoryLimitError:
    return MemoryLimitError(
        f"{in_mib(limit)} is too little for this call: {cause}. It needs a memory_limit of "
        f"{least} ({in_mib(least)})"
    )


def _cause(cut: _Cut, held: int) -> str:
    step, examples = cut.tightest, cut.schedule.examples
    if held > cut.least:
        return "its results so far take most of that"
    if step.node in cut.schedule.output.all_input_nodes or step.node.op == "output":
        results = set(cut.schedule.output.all_input_nodes) - cut.on_host
        size = bytes_in([examples[node] for node in results])
        return f"its result takes {in_mib(size)}"
    if step.is_sweep:
        return f"one row of {_name(step.node)} takes more, with the tensors that must be whole"
    return f"{_name(step.node)} needs whole tensors"


def _name(node: Node) -> str:
    name = name_of(node) or getattr(node.target, "__name__", str(node.target))
    return name.removeprefix("our_")
