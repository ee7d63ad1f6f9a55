"""What runs in each call of a traced function: its graph, and the modules that the graph hides."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any, NamedTuple, Protocol

from torch import nn

from ... import compat
from ...graph.backend import Compiled
from ...graph.outcomes import Outcome
from ...graph.strips.planning import MemoryLimitError
from ...jit.errors import KernelError
from . import rollback
from .binding import Function
from .hiding import CannotHideError, Path, Survey
from .ledger import Reporter
from .lookahead import Lookahead, Step
from .patience import Patience
from .versions import Shelf, Version, call_module
from .weight_check import WeightCheck

# CPython keeps frames in chunks, and maps and unmaps one in each call across a chunk's end. A
# graph's large frame would leave the hidden modules at such an end. This one brings a large chunk.
_with_room = FunctionType(call_module.__code__.replace(co_stacksize=2**15), {})


class StaleError(Exception):
    """The module needs other graphs than these. Nothing of the call has run yet."""


class WeightsChangedError(Exception):
    """A weight's dtype, strides or ``requires_grad`` changed. Nothing of the call has run yet."""


class Site(Protocol):
    """What a call asks of the place that it comes from."""

    reporter: Reporter
    stock_blocks: set[type]

    def patience_for(self, code: CodeType) -> Patience: ...

    def survey(self, call: "Call") -> Survey: ...

    def run_block(self, outer: "Call", path: Path, args: Any, kwargs: Any) -> Any: ...

    def ready_block(self, outer: "Call", path: Path, args: Any, kwargs: Any) -> Step | None: ...


@dataclass
class Call:
    """One call of a function, which Dynamo's callbacks and the graphs report back to."""

    site: Site
    number: int  # among the site's calls
    module: nn.Module
    function: Function
    shapes: object  # of the tensors among its arguments
    has_gradients: bool
    shelf: Shelf
    version: Version
    cause: str  # of a trace, unless a guard is
    outer: "Call | None"  # whose graph hides this one, which is then a block
    lookahead: Lookahead
    versions: dict[Shelf, Version] = field(default_factory=dict)  # of its blocks, once checked
    trace: Any = None  # the one in progress
    has_reordered_tokens: bool = False  # for the block that is running
    has_traced: bool = False
    has_broken_graph: bool = False
    has_given_up: tuple[object, ...] = ()
    losses: tuple[str, ...] = ()  # why frames have run as stock code
    undone: rollback.Failure | None = None  # set if the call failed, and has left no trace

    @property
    def is_block(self) -> bool:
        """A block must run as one graph."""
        return self.outer is not None

    @property
    def reporter(self) -> Reporter:
        return self.site.reporter

    @property
    def given_up(self) -> dict[object, str]:
        return self.reporter.ledger.given_up.setdefault(self.version, {})

    def give_up(self, frame: object, reason: str) -> None:
        self.given_up[frame] = reason
        self.has_given_up += (frame,)


_call: ContextVar[Call] = ContextVar("call")
current: Callable[..., Call] = _call.get


def run(call: Call, args: Any, kwargs: Any) -> Any:
    token = _call.set(call)
    try:
        return call.version.call(call.function, args, kwargs)
    finally:
        _call.reset(token)


class Tokens(NamedTuple):
    """A block's first argument."""

    place: int  # among the graph's inputs
    may_have_any_layout: bool


class Graph:
    """What Dynamo calls. It must not hold a model or its ledger, since all models share it."""

    def __init__(
        self,
        forward: Compiled,
        outcomes: list[Outcome],
        weights: WeightCheck,
        hides_modules: bool,
        tokens: Tokens | None,  # if it is a block's
    ) -> None:
        self.why_broken, self.holds_patch = "", False
        self._forward, self._outcomes, self._weights = forward, outcomes, weights
        self._hides_modules, self._tokens = hides_modules, tokens

    def __call__(self, *arguments: Any) -> Any:
        call = current()
        if not self._weights.holds(arguments):
            raise WeightsChangedError
        if call.outer and not self._takes_tokens_of(call.outer):
            raise CannotHideError(type(call.module))
        if not call.reporter.has_run(self):
            call.reporter.record(self, self._outcomes, arguments)
            call.reporter.ledger.has_met_patch |= self.holds_patch
            if self.why_broken:
                call.reporter.note_stock(self.why_broken, "a part of ")
                call.reporter.note_break(self.why_broken)
        try:
            if self._hides_modules and not call.is_block:
                return _with_room(self._forward, *arguments)
            return self._forward(*arguments)
        except Exception as error:
            is_ours = isinstance(
                error, KernelError | MemoryLimitError
            ) or compat.ends_recomputation(error)
            if not (is_ours or call.is_block):  # a block's caller is undone as a whole
                call.undone = rollback.failure_of(error)
            raise

    def step_for(self, arguments: tuple[Any, ...], outer: Call, reporter: Reporter) -> Step | None:
        """A block's graph, checked and ready to run. None if it needs a ``Call`` of its own."""
        is_routine = self._tokens and not self._hides_modules and reporter.has_run(self)
        if not (is_routine and self._takes_tokens_of(outer) and self._weights.holds(arguments)):
            return None
        assert self._tokens is not None
        before, after = arguments[: self._tokens.place], arguments[self._tokens.place + 1 :]
        return lambda tokens: self._forward(*before, tokens, *after)[0]

    def _takes_tokens_of(self, outer: Call) -> bool:
        is_indifferent = self._tokens is not None and self._tokens.may_have_any_layout
        return is_indifferent or not outer.has_reordered_tokens
