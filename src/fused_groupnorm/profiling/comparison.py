"""Runs the sides of a profile in turns, on one model."""

import contextlib
import functools
import gc
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from ..channels_last import weights
from ..fusing import unfuse
from ..fusing.models import named_modules
from ..graph import targets
from ..jit import devices
from ..quirks import norm_modules
from ..report import Report
from . import difference, gpu
from .result import Profile, Row
from .sides import STOCK, Side
from .state import OptimizerStepError, State, refusing_steps
from .switchboard import Switchboard

_STEPS_ACROSS_RANKS = 3  # per turn; fixed, since timed ranks would take different numbers
_DROPOUTS = nn.Dropout, nn.AlphaDropout


@contextlib.contextmanager
def compare(model: object, run: Callable[[Any], object]) -> Iterator["Comparison"]:
    named = named_modules(model)
    state, board = State(named), Switchboard(named.values())
    board.save("as found")
    with contextlib.ExitStack() as undo:
        undo.callback(state.restore)
        undo.callback(board.load, "as found")
        undo.callback(state.clear_gradients)
        undo.enter_context(refusing_steps(state.parameters()))
        state.clear_gradients()
        with weights.moved_by(board.restride):
            unfuse(model)
        board.save(STOCK)
        yield Comparison(model, run, state, board)


class Comparison:
    """Measures the sides: ``warm_up`` each, stock first, then ``take_turns``, then ``result``."""

    def __init__(
        self, model: object, run: Callable[[Any], object], state: State, board: Switchboard
    ) -> None:
        self._model, self._run, self._state, self._board = model, run, state, board
        self._named = named_modules(model)
        self._stock_results: difference.Results | None = None
        self._unused_norms: set[str] = set()
        # All sides live in one process. These let a side's peak leave out what the others keep.
        self._shared_bytes: int | None = None
        self._kept_bytes: dict[Side, int] = {}
        self.rows: dict[Side, Row] = {}
        self.is_timed = any(devices.is_usable(p.device) for p in state.parameters())

    def warm_up(self, side: Side, *, twice: bool = False) -> None:
        """Prepares the side, runs its first step, and checks that step's results.

        ``twice`` adds a second step, in which a graph may be traced again.
        """
        row = self.rows[side] = Row(side.name, side.line)
        row.draws_other_masks = side.is_channels_last and self._has_active_dropout()
        with self._noting_failure(side):
            self._board.load(STOCK)
            before = gpu.live_bytes()
            with weights.moved_by(self._board.restride):
                report = side.prepare(self._model)
            if side is STOCK:
                self._warm_up_stock(row)
            elif self.is_timed or report is not None:
                with contextlib.nullcontext() if self.is_timed else targets.every_device():
                    row.first_call, results = self._step_from_the_start()
                if self._stock_results is not None:
                    row.difference = difference.difference(results, self._stock_results)
                del results
                if twice and self.is_timed:
                    self._step()
            if report is not None:
                self._count(side, report)
            self._board.save(side)
            self._state.clear_gradients()
            if side is STOCK:
                self._shared_bytes = gpu.live_bytes() - self._kept_bytes[STOCK]
            else:
                self._kept_bytes[side] = gpu.live_bytes() - before

    def take_turns(self, seconds: float) -> None:
        """Times each side for ``seconds``. Sides take turns, since the host's speed drifts."""
        is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        for side, row in self._working():
            with self._noting_failure(side):
                self._board.load(side)
                self._state.clear_gradients()
                others = self._kept_by_others(side)
                gpu.reset_peak()
                times = [self._step()[0]]
                while len(times) < _STEPS_ACROSS_RANKS if is_distributed else sum(times) < seconds:
                    times.append(self._step()[0])
                row.times += times
                row.peak_bytes = max(row.peak_bytes, gpu.peak_bytes() - others)
                self._board.save(side)

    def result(self) -> Profile:
        """Returns the profile. Kernels are profiled last, as that can slow later launches."""
        for side, row in self._working() if self.is_timed else ():
            with self._noting_failure(side):
                self._board.load(side)
                row.kernels = gpu.seconds_by_kernel(self._step)
        return Profile(list(self.rows.values()), self.is_timed)

    def results(self, side: Side) -> difference.Results:
        self._board.load(side)
        return self._step_from_the_start()[1]

    def _warm_up_stock(self, row: Row) -> None:
        """Runs two stock steps: one as the reference, and one to see how far stock varies."""
        allocations = gpu.allocations()
        try:
            with self._finding_unused_norms():
                row.first_call, results = self._step_from_the_start()
        finally:  # an offloaded model shows only now that it runs on a GPU
            has_run_on_gpu = gpu.allocations() > allocations
            self.is_timed |= has_run_on_gpu and devices.is_usable(devices.default_device())
        self._stock_results = difference.on_host(results)
        del results
        self._state.clear_gradients()
        # What a step replaces in the modules, such as a cache, stays alive in the saved setting.
        self._board.save(STOCK)
        before = gpu.live_bytes()
        row.difference = difference.difference(self._step_from_the_start()[1], self._stock_results)
        self._state.clear_gradients()
        self._kept_bytes[STOCK] = gpu.live_bytes() - before

    def _kept_by_others(self, side: Side) -> int:
        if self._shared_bytes is None:  # stock has failed
            return 0
        return max(gpu.allocated_bytes() - self._shared_bytes - self._kept_bytes[side], 0)

    def _step_from_the_start(self) -> tuple[float, difference.Results]:
        self._state.rewind()
        seconds, returned = self._step()
        return seconds, difference.results_of(returned, self._state.parameters())

    def _step(self) -> tuple[float, object]:
        """Returns a step's wall time and result. The GPU starts idle, so that host time counts."""
        self._state.clear_gradients()
        gpu.synchronize()
        start = time.perf_counter()
        returned = self._run(self._model)
        gpu.synchronize()
        return time.perf_counter() - start, returned

    def _working(self) -> list[tuple[Side, Row]]:
        return [(side, row) for side, row in self.rows.items() if row.failure is None]

    @contextlib.contextmanager
    def _noting_failure(self, side: Side) -> Iterator[None]:
        row = self.rows[side]
        try:
            yield
        except torch.OutOfMemoryError:
            row.failure = "out of memory"
        except Exception as error:
            if side is STOCK or isinstance(error, OptimizerStepError):  # a fault of run()
                raise
            row.failure = f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]
        self._state.clear_gradients()
        if row.failure is not None:
            gc.collect()  # the traceback has held the step's tensors
            torch.cuda.empty_cache()

    @contextlib.contextmanager
    def _finding_unused_norms(self) -> Iterator[None]:
        """Records the norms that the block never calls, which plain ``fuse`` reports on too."""
        norms = norm_modules(self._named.values())
        unused = {name for name, module in self._named.items() if module in norms}
        with contextlib.ExitStack() as hooks:
            for name in list(unused):
                note = functools.partial(lambda name, *_: unused.discard(name), name)
                hooks.enter_context(self._named[name].register_forward_pre_hook(note))
            yield
        self._unused_norms = unused

    def _count(self, side: Side, report: Report) -> None:
        row = self.rows[side]
        row.report = report
        unused = set() if side.is_graph else self._unused_norms
        row.activations = len(report.fused.keys() - unused)
        row.norms = row.activations + len(report.norm_only.keys() - unused)

    def _has_active_dropout(self) -> bool:
        return any(isinstance(m, _DROPOUTS) and m.training and m.p for m in self._named.values())
