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
from . import host_memory, whole_run
from .budget import usable
from .examples import bytes_in, examples_of, is_bookkeeping
from .planning import MemoryLimitError, Planner, in_mib, remembered, signature
from .sweeps import Run

_SHARE_OF_FREE_MEMORY = 0.85  # the rest is lost between the allocator's blocks
# A strip's freed blocks get split, so more may be lost. A graph that cannot start again allows for
# that at once, where it can.
_SHARES_TO_TRY = _SHARE_OF_FREE_MEMORY, 0.72, 0.6, 0.4
_SHARES_FOR_ONE_TRY = 0.6, 0.72, _SHARE_OF_FREE_MEMORY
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
        # The sizes that have run out of memory, with the shares to try for each, in order.
        self._too_large: dict[object, list[float]] = {}

    def run(self, forward: Callable[..., Any], arguments: Sequence[Any], caller: Caller) -> Any:
        if self._needs_gradients:
            if caller.limit is not None:
                caller.note("not cut into strips, because it needs gradients")
            return forward(*arguments)
        goes_on = host_memory.holds_any(arguments)  # with the frame caches of a call that was cut
        if caller.limit is not None:
            inputs = (x for x in arguments if type(x) is Tensor and x.device == self._device)
            held = caller.held_bytes([x for x in inputs if not host_memory.holds_any([x])])
            if goes_on or self._whole(arguments).peak + held > usable(caller.limit):
                return self._in_strips(arguments, caller, caller.limit, held)
        if goes_on or self._would_run_out(arguments, caller):
            return self._in_free_memory(arguments, caller, forward)
        try:
            return forward(*arguments)
        except torch.OutOfMemoryError as error:
            remembered(self._too_large, self._shapes.free_sizes(arguments), self._first_shares)
            if not self._can_start_again(arguments):
                raise
            message = str(error)  # the error itself holds the graph's tensors
        return self._in_free_memory(arguments, caller, functools.partial(_run_out, message))

    def bytes_when_whole(self, arguments: Sequence[Any]) -> int:
        """Its inputs count, but for weights. Where sizes depend on values, there is no bound."""
        try:
            peak = self._whole(arguments).peak
        except RuntimeError:
            return sys.maxsize
        return peak + bytes_in([x for x in arguments if type(x) is Tensor])

    def _would_run_out(self, arguments: Sequence[Any], caller: Caller) -> bool:
        """Asked after a failure, and of a graph that frees its inputs and so cannot start again."""
        if not (self._too_large or (self._frees_inputs and self._device.type == "cuda")):
            return False
        sizes = self._shapes.free_sizes(arguments)
        if sizes not in self._too_large:
            largest = math.prod(self._shapes.resizer(sizes)(self._largest.shape))
            tensors = _TENSORS_AT_ONCE + len(self._module.graph.output_node().all_input_nodes)
            guess = tensors * largest * self._largest.dtype.itemsize
            if guess < self._room(caller):
                return False
        if self._planner.why_whole:
            return False
        return self._whole(arguments).peak > _SHARE_OF_FREE_MEMORY * self._room(caller)

    def _room(self, caller: Caller) -> int:
        return free_bytes(self._device) + caller.evictable_bytes(self._device)

    def _in_free_memory(
        self, arguments: Sequence[Any], caller: Caller, otherwise: Callable[..., Any]
    ) -> Any:
        sizes, reasons = self._shapes.free_sizes(arguments), {}
        shares = self._too_large.get(sizes) or self._first_shares()
        for share in list(shares):
            torch.cuda.empty_cache()  # its blocks are of the wrong sizes
            limit = int(min(share * self._room(caller), caller.limit or math.inf))
            unit = 1 << max(limit.bit_length() - 4, 0)  # so that most calls get the same strips
            try:
                return self._in_strips(arguments, caller, max(limit // unit * unit, 1), 0)
            except MemoryLimitError as error:
                reasons[share] = str(error)
            except torch.OutOfMemoryError:
                shares.remove(share)
                remembered(self._too_large, sizes, lambda: shares).append(share)
                if not self._can_start_again(arguments):
                    raise
                reasons[share] = "they ran out of memory too"
        caller.note(f"not cut into strips, because {reasons[max(reasons)]}")
        return otherwise(*arguments)

    def _first_shares(self) -> list[float]:
        return list(_SHARES_FOR_ONE_TRY if self._frees_inputs else _SHARES_TO_TRY)

    def _can_start_again(self, arguments: Sequence[Any]) -> bool:
        is_spent = any(isinstance(x, Tensor) and not x.numel() for x in arguments)
        planner = self._planner
        return not (is_spent or planner.why_whole or planner.draws_random_numbers(arguments))

    def _in_strips(self, arguments: Sequence[Any], caller: Caller, limit: int, held: int) -> Any:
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


def free_bytes(device: torch.device) -> int:
    """What PyTorch could still allocate."""
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(torch.cuda.get_per_process_memory_fraction(device) * total)
    statistics = torch.cuda.memory_stats_as_nested_dict(device)
    reserved, used = (statistics[f"{k}_bytes"]["all"]["current"] for k in ("reserved", "allocated"))
    return int(min(free + reserved, allowed) - used)


def _run_out(message: str, *_: object) -> None:
    raise torch.OutOfMemoryError(message)
