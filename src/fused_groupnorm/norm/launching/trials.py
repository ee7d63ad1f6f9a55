"""Times the leading plans for ``autotune``, on a real call's tensors, which are only read."""

import contextlib
import copy
import functools
import itertools
import statistics
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from ...jit import devices, precompile
from ...jit.limits import DeviceLimits
from ..planner.plan import Plan
from ..planner.problem import Border, Norm, Problem, Stage
from ..planner.ranking import candidates
from . import launcher, tuned_plans
from .call import KernelCall

open_blocks: set[object] = set()  # a token for each ``with autotune()`` block that is open

_LEADING_PLANS = 24
_REPEATS = 21
_LEAST_GAIN = 0.01  # less is noise, and not worth results that differ from an untuned process's
_FLUSHED_L2S = 4  # L2 sizes read to flush it, which also lets the host queue the next call

_one_at_a_time = threading.Lock()


class TuningCall(KernelCall):
    def forward(self, *arguments: Any, **options: Any) -> Any:
        return self._tuned(lambda call: KernelCall.forward(call, *arguments, **options))

    def backward(self, *arguments: Any, **options: Any) -> Any:
        return self._tuned(lambda call: KernelCall.backward(call, *arguments, **options))

    def _tuned(self, run: Callable[[KernelCall], Any]) -> Any:
        if self._device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return run(self)
        with _one_at_a_time:
            probe = self._with_plans({})  # running it reveals which problem the call plans for
            expected = run(probe)
            *_, request = probe._plans  # the driver refused any earlier ones
            if (
                not _is_tunable(request[0])
                or tuned_plans.rank_of(self._device, *request) is not None
            ):
                return expected
            with contextlib.suppress(torch.OutOfMemoryError):  # it stays untuned
                if (rank := self._best_rank(run, *request, expected)) is not None:
                    tuned_plans.save(self._device, *request, rank)
            return run(self._with_plans({}))

    def _with_plans(self, plans: dict[tuple[Problem, DeviceLimits], Plan]) -> KernelCall:
        twin = copy.copy(self)
        twin.__class__ = KernelCall  # type: ignore[assignment]
        twin._launchers, twin._plans = {}, plans
        return twin

    def _best_rank(
        self,
        run: Callable[[KernelCall], Any],
        problem: Problem,
        limits: DeviceLimits,
        expected: Any,
    ) -> int | None:
        _show(f"fused_groupnorm.autotune: {_describe(problem)}...", end=" ")
        gpu = devices.open_device(self._device)
        plans = list(itertools.islice(candidates(problem, limits), _LEADING_PLANS))
        kernels = {k.variant: k for plan in plans for k in launcher.kernel_launches(plan)}
        with ThreadPoolExecutor(precompile.cores()) as pool:
            list(pool.map(gpu.can_run, kernels.values()))  # compiles them
        trials = {
            rank: functools.partial(run, self._with_plans({(problem, limits): plan}))
            for rank, plan in enumerate(plans)
            if launcher.is_runnable(plan, gpu)
        }
        trials = {rank: trial for rank, trial in trials.items() if _agrees(trial(), expected)}
        if not trials:
            _show("not tuned, since its results are not finite")
            return None
        timed = microseconds(list(trials.values()), self._device, limits)
        times, first = dict(zip(trials, timed, strict=True)), min(trials)
        best = min(times, key=times.__getitem__)
        best = best if times[best] < (1 - _LEAST_GAIN) * times[first] else first
        _show(f"{times[first]:.1f} to {times[best]:.1f} us, of {len(times)} plans")
        return best


def microseconds(
    calls: Sequence[Callable[[], object]], device: torch.device, limits: DeviceLimits
) -> list[float]:
    """Returns each call's median time from a cold L2. They alternate, as the GPU's clock drifts."""
    with torch.cuda.device(device):
        other_data = torch.zeros(
            _FLUSHED_L2S * limits.l2_bytes // 4, dtype=torch.int32, device=device
        )
        marks: list[list[Any]] = [[] for _ in calls]
        for _, (call, own) in itertools.product(range(_REPEATS), zip(calls, marks, strict=True)):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            for _ in range(2):
                other_data.max()
            start.record()
            call()
            end.record()
            own.append((start, end))
        torch.cuda.synchronize()
    return [1e3 * statistics.median(start.elapsed_time(end) for start, end in own) for own in marks]


def _is_tunable(problem: Problem) -> bool:
    """Whether to tune this pass. Unset borders cannot be compared, and RMS has a single plan."""
    is_whole = problem.stage is Stage.WHOLE and problem.padding.border is not Border.UNSET
    return is_whole and problem.norm is Norm.GROUP


def _agrees(result: Any, expected: Any) -> bool:
    """Whether two plans' results agree, allowing for a different order of summation."""
    if not isinstance(result, Tensor):
        return all(_agrees(result[name], expected[name]) for name in expected)
    limit = max(torch.finfo(result.dtype).eps, 1e-4)
    distance, size = (
        torch.linalg.vector_norm(t, dtype=torch.promote_types(t.dtype, torch.float32))
        for t in (result - expected, expected)
    )
    return bool(distance <= limit * size)


def _describe(problem: Problem) -> str:
    direction = "backward" if problem.backward else "forward"
    layout = "channels-last" if problem.channels_last else "contiguous"
    return f"{direction}, {layout} {[problem.samples, problem.channels, problem.spatial]}"


def _show(text: str, end: str = "\n") -> None:
    print(text, end=end, file=sys.stderr, flush=True)
