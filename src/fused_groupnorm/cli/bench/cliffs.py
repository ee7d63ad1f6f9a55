"""Finds the cases of a sweep that are slower than they should be."""

from collections.abc import Sequence

from . import report
from .cases import Case
from .measure import Result
from .sweep import LARGE_BYTES, Pair, Sweep

_WORST_SHOWN = 10
_FLOOR_LIMIT = 2.0
_ODD_LIMIT = 1.15
_TENFOLD_LIMIT = 12.0


def summary(results: Sequence[Result], sweep: Sweep) -> str:
    """Returns a report of the worst cases and those over each limit, for results of one mode."""
    ranked = sorted(results, key=lambda result: -_fused_over(result, "floor"))
    sections = [f"Furthest from the floor\n\n{report.table(ranked[:_WORST_SHOWN])}"]
    if "eager" in results[0].microseconds:
        sections.append(_over_limit("Slower than eager", ranked, "eager", 1.0))
    title = f"Over {LARGE_BYTES / 1e6:g} MB and over {_FLOOR_LIMIT:g} times the floor"
    large = [result for result in ranked if result.case.bytes > LARGE_BYTES]
    sections.append(_over_limit(title, large, "floor", _FLOOR_LIMIT))

    times = {result.case: result.microseconds["fused"] for result in results}
    per_byte = {case: time / case.bytes for case, time in times.items()}
    title = f"Odd sizes over {_ODD_LIMIT:g} times their aligned neighbour, per element"
    sections.append(_pairs_over_limit(title, sweep.odd_and_aligned, per_byte, _ODD_LIMIT))
    title = f"Ten times the elements in over {_TENFOLD_LIMIT:g} times the time"
    sections.append(_pairs_over_limit(title, sweep.tenfold_and_base, times, _TENFOLD_LIMIT))
    return "\n\n".join(sections)


def _over_limit(title: str, results: Sequence[Result], baseline: str, limit: float) -> str:
    over = [result for result in results if _fused_over(result, baseline) > limit]
    heading = _heading(title, [_fused_over(result, baseline) for result in results], limit)
    return f"{heading}\n\n{report.table(over)}" if over else heading


def _pairs_over_limit(
    title: str, pairs: Sequence[Pair], costs: dict[Case, float], limit: float
) -> str:
    ratios = {(a, b): costs[a] / costs[b] for a, b in pairs if a in costs and b in costs}
    rows = [
        [f"{case.name} / {other.name.split()[0]}", case.layout, f"{ratio:.2f}"]
        for (case, other), ratio in sorted(ratios.items(), key=lambda item: -item[1])
        if ratio > limit
    ]
    heading = _heading(title, list(ratios.values()), limit)
    table = report.markdown([["cases", "layout", "ratio"], *rows])
    return f"{heading}\n\n{table}" if rows else heading


def _heading(title: str, ratios: Sequence[float], limit: float) -> str:
    worst = f" (worst ratio {max(ratios):.2f})" if ratios else ""
    return f"{title}: {sum(ratio > limit for ratio in ratios)} of {len(ratios)}{worst}"


def _fused_over(result: Result, baseline: str) -> float:
    return result.microseconds["fused"] / result.microseconds[baseline]
