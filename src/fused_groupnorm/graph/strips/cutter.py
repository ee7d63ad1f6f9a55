"""Decides, for each call of a graph, whether it runs whole or in strips."""

import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.fx import GraphModule
from tqdm.auto import tqdm

from ... import compat
from ..analysis.values import Value, value_of
from ..foresight import Foresight
from ..ops import chained_ops
from ..targets import is_target
from ..warm_up import Shapes
from . import free_memory, host_memory, whole_run
from .budget import usable
from .examples import bytes_in, examples_of, is_bookkeeping
from .free_memory import AS_ASKED, LARGEST_SHARE, LEAST_SHARE, Failures
from .host_memory import PinningError
from .planning import MemoryLimitError, Planner, in_mib, remembered, signature
from .sweeps import Run

_TENSORS_AT_ONCE = 8  # more than a VAE holds, for a first guess
_SECONDS_BEFORE_PROGRESS = 2
_BAR: Any = {"desc": "Strips", "bar_format": "{l_bar}{bar}| {elapsed}<{remaining}", "leave": False}


class Caller(Protocol):
    """The model's call that a graph is a part of."""

    limit: int | None

    def held_bytes(self, inputs: Sequence[Tensor]) -> int:
        """What the call has allocated so far, given the graph's inputs other than weights."""

    def evictable_bytes(self, device: torch.device) -> int:
        """Memory that looks taken, but that its owner gives up when PyTorch allocates."""

    def note(self, text: str) -> None: ...


class _Whole(NamedTuple):
    """The graph as it runs uncut, for the sizes of one call."""

    peak: int
    results: list[Any]  # examples


class Cutter:
    def __init__(self, module: GraphModule, shapes: Shapes, planner: Planner) -> None:
        self._module, self._shapes, self._planner = module, shapes, planner
        nodes = module.graph.nodes
        computed = computed_values(module)
        self._needs_gradients = torch.is_grad_enabled() and any(v.requires_grad for v in computed)
        self._largest = max(computed, key=lambda value: value.elements)
        self._device = self._largest.device
        self._frees_inputs = any(is_bookkeeping(node) and node.all_input_nodes for node in nodes)
        self._wholes: dict[object, _Whole] = {}
        self._failures: dict[object, Failures] = {}  # by sizes and limit

    def run(self, forward: Callable[..., Any], arguments: Sequence[Any], caller: Caller) -> Any:
        if self._needs_gradients:
            if caller.limit is not None:
                caller.note("not cut into strips, because it needs gradients")
            return forward(*arguments)
        goes_on = host_memory.holds_any(arguments)  # with the frame caches of a call that was cut
        as_asked, allowed, for_strips = forward, math.inf, None
        if (limit := caller.limit) is not None:
            inputs = (x for x in arguments if type(x) is Tensor and x.device == self._device)
            held = caller.held_bytes([x for x in inputs if not host_memory.holds_any([x])])
            allowed = limit - held
            if goes_on or self._whole(arguments).peak + held > usable(limit):
                as_asked = functools.partial(self._in_strips, caller, limit, held)
                for_strips = allowed
        room = self._room(caller) if self._looks_ahead() else None
        if (goes_on and limit is None) or (
            room is not None and self._would_run_out(arguments, caller, room, for_strips)
        ):
            return self._in_free_memory(arguments, caller, allowed, as_asked)
        try:
            return as_asked(*arguments)
        except (MemoryLimitError, PinningError):
            raise
        except torch.OutOfMemoryError as error:
            failures = self._failures_for(arguments, caller)
            if not self._can_start_again(arguments):
                failures.note(AS_ASKED, room or self._room(caller))
                raise
            message = str(error)  # the error itself holds the graph's tensors
        failures.note(AS_ASKED, self._room(caller))
        run_out = functools.partial(_run_out, message)
        return self._in_free_memory(arguments, caller, allowed, run_out)

    def bytes_when_whole(self, arguments: Sequence[Any]) -> int:
        """Its inputs count, but for weights. Where sizes depend on values, there is no bound."""
        try:
            peak = self._whole(arguments).peak
        except RuntimeError:
            return sys.maxsize
        return peak + bytes_in([x for x in arguments if type(x) is Tensor])

    def _looks_ahead(self) -> bool:
        """It does after a failure, and if it frees its inputs and so cannot start again."""
        return bool(self._failures) or (self._frees_inputs and self._device.type == "cuda")

    def _would_run_out(
        self, arguments: Sequence[Any], caller: Caller, room: int, for_strips: float | None
    ) -> bool:
        """``for_strips`` is what the caller's limit leaves, if that has the call cut."""
        sizes = self._shapes.free_sizes(arguments)
        if (failures := self._failures.get((sizes, caller.limit))) is None:
            largest = math.prod(self._shapes.resizer(sizes)(self._largest.shape))
            tensors = _TENSORS_AT_ONCE + len(self._module.graph.output_node().all_input_nodes)
            if tensors * largest * self._largest.dtype.itemsize < room:
                return False
        if self._planner.why_whole:
            return False
        need = self._whole(arguments).peak if for_strips is None else for_strips
        has_failed = failures and failures.rule_out(AS_ASKED, room)
        return need > room * (LEAST_SHARE if has_failed else LARGEST_SHARE)

    def _room(self, caller: Caller) -> int:
        return free_memory.free_bytes(self._device) + caller.evictable_bytes(self._device)

    def _in_free_memory(
        self,
        arguments: Sequence[Any],
        caller: Caller,
        allowed: float,
        otherwise: Callable[..., Any],
    ) -> Any:
        failures, room = self._failures_for(arguments, caller), self._room(caller)
        too_little, reason = 0.0, "they ran out of memory too"
        for share in free_memory.shares_to_try(self._frees_inputs):
            if share < too_little or failures.rule_out(share, room):
                continue
            torch.cuda.empty_cache()  # its blocks are of the wrong sizes
            limit = free_memory.rounded(share * max(min(room, allowed), 0))
            try:
                return self._in_strips(caller, limit, 0, *arguments)
            except MemoryLimitError as error:
                too_little, reason = share, str(error)
            except PinningError:
                raise
            except torch.OutOfMemoryError:
                failures.note(share, room)
                if not self._can_start_again(arguments):
                    raise
        failures.forget()  # the lack may pass
        caller.note(f"not cut into strips, because {reason}")
        return otherwise(*arguments)

    def _failures_for(self, arguments: Sequence[Any], caller: Caller) -> Failures:
        key = self._shapes.free_sizes(arguments), caller.limit
        return remembered(self._failures, key, Failures)

    def _can_start_again(self, arguments: Sequence[Any]) -> bool:
        is_spent = any(isinstance(x, Tensor) and not x.numel() for x in arguments)
        planner = self._planner
        return not (is_spent or planner.why_whole or planner.draws_random_numbers(arguments))

    def _in_strips(self, caller: Caller, limit: int, held: int, *arguments: Any) -> Any:
        whole = self._whole(arguments)
        must_be_cut = host_memory.holds_any(arguments) and not self._planner.why_whole
        peak = None if must_be_cut else whole.peak
        schedule, budget = self._planner.plan(arguments, limit, held, peak)
        available = host_memory.available_bytes() if budget.host_bytes else None
        if available is not None and budget.host_bytes > available:
            raise MemoryLimitError(
                f"with {in_mib(limit)} on the GPU, this call needs {in_mib(budget.host_bytes)} of "
                f"host memory, and {in_mib(available)} are available"
            )
        sweeps = sum(step.is_sweep for step in schedule.steps)
        with tqdm(total=sweeps, delay=_SECONDS_BEFORE_PROGRESS, **_BAR) as bar:
            run = Run(schedule, budget, whole.results, host_memory.pool_for(self._device))
            results = run.run(arguments, lambda share: bar.update(min(share, sweeps - bar.n)))
        lowest = min(filter(None, budget.heights))
        host = f", with {in_mib(budget.host_bytes)} in host memory" * bool(budget.host_bytes)
        caller.note(f"cut into strips of {lowest} or more rows to fit {in_mib(limit)}{host}")
        return results

    def _whole(self, arguments: Sequence[Any]) -> _Whole:
        def estimate() -> _Whole:
            graph, sizes = self._module.graph, self._shapes.free_sizes(arguments)
            examples = examples_of(self._module, graph, arguments, compat.fake_mode())
            ours = [node for node in graph.nodes if node.target is chained_ops.convolution]
            peak = whole_run.peak_bytes(
                graph, examples, Foresight(ours, self._shapes.resizer(sizes))
            )
            outputs: Any = graph.output_node().args[0]
            return _Whole(peak, [examples.get(output) for output in outputs])

        return remembered(self._wholes, signature(arguments), estimate)


def computed_values(module: GraphModule) -> list[Value]:
    values = (value_of(node) for node in module.graph.nodes if node.op != "placeholder")
    return [value for value in values if value and is_target(value.device)]


def _run_out(message: str, *_: object) -> None:
    raise torch.OutOfMemoryError(message)
