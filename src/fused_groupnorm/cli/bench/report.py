"""Results as a table and as JSON."""

import dataclasses
import json
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .cases import LAYOUTS, Case
from .measure import MODES, Result

FORMAT_VERSION = 1
_LEAST_TIME = 1e-12  # with its inverse as the most, so that no ratio overflows


def table(results: Sequence[Result]) -> str:
    """Returns results of one mode as a Markdown table, aligned to read well in a terminal."""
    timed = list(results[0].microseconds)
    baselines = timed[2:]
    rows = [
        [
            *("case", "layout", "error"),
            *(f"{name} us" for name in timed),
            "fused/floor",
            *(f"{name}/fused" for name in baselines),
            *(f"{name} MB" for name in results[0].peak_bytes),
        ]
    ]
    for result in results:
        times = result.microseconds
        rows.append(
            [
                *(result.case.name, result.case.layout, f"{result.error:.1e}"),
                *(f"{times[name]:.2f}" for name in timed),
                f"{times['fused'] / times['floor']:.2f}",
                *(f"{times[name] / times['fused']:.2f}" for name in baselines),
                *(f"{size / 1e6:.1f}" for size in result.peak_bytes.values()),
            ]
        )
    return markdown(rows)


def markdown(rows: Sequence[Sequence[str]]) -> str:
    """Returns an aligned table of a heading and rows, each two columns of text and then numbers."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows = [rows[0], ["-" * width for width in widths], *rows[1:]]
    aligners = [str.ljust, str.ljust] + [str.rjust] * len(widths)
    return "\n".join(
        "| " + " | ".join(map(lambda align, *cell: align(*cell), aligners, row, widths)) + " |"
        for row in rows
    )


def means(results: Sequence[Result]) -> str:
    lines = []
    for layout in dict.fromkeys(result.case.layout for result in results):
        ratios = means_over_floor([result for result in results if result.case.layout == layout])
        figures = [f"{name} {ratio:.2f}" for name, ratio in ratios.items()]
        lines.append(f"Geometric mean of time / floor, {layout}: {', '.join(figures)}")
    return "\n".join(lines)


def means_over_floor(results: Sequence[Result]) -> dict[str, float]:
    times = [result.microseconds for result in results]
    return {
        name: statistics.geometric_mean(t[name] / t["floor"] for t in times)
        for name in times[0]
        if name != "floor"
    }


def as_json(results: Sequence[Result], environment: dict[str, object]) -> str:
    document = {
        "format_version": FORMAT_VERSION,
        "environment": environment,
        "results": [dataclasses.asdict(result) for result in results],
    }
    return json.dumps(document, indent=1) + "\n"


def load(path: Path) -> tuple[list[Result], dict[str, Any]]:
    """The results and the environment that ``as_json`` saved. Raises ValueError otherwise."""
    try:
        document = json.loads(path.read_bytes())  # which detects UTF-16 and a byte order mark
        if document["format_version"] != FORMAT_VERSION:
            raise ValueError(f"its format_version is not {FORMAT_VERSION}")
        environment = document["environment"]
        for name, kind in (("device", str), ("torch", str), ("kernels_timed", bool)):
            if not isinstance(environment[name], kind):
                raise ValueError(f"its {name} is {environment[name]!r}")
        results = [_loaded_result(**fields) for fields in document["results"]]
        if not results:
            raise ValueError("the list of them is empty")
        if len({frozenset(result.microseconds) for result in results}) > 1:
            raise ValueError("they were not all timed against the same baselines")
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} does not hold results of bench --json: {cause}") from error
    return results, environment


def _loaded_result(case: dict[str, Any], **fields: Any) -> Result:
    result = Result(Case(**{**case, "shape": tuple(case["shape"])}), **fields)
    name, times = result.case.name, result.microseconds
    hash(result.case)  # fails if a list stands for a name or a number
    if result.mode not in MODES or result.case.layout not in LAYOUTS:
        raise ValueError(f"{name} has an unknown mode or layout")
    if not isinstance(times, dict) or not {"floor", "fused"} <= times.keys():
        raise ValueError(f"{name} lacks the floor's time or the fused one")
    for side, time in times.items():
        if type(time) not in (int, float) or not _LEAST_TIME <= time <= 1 / _LEAST_TIME:
            raise ValueError(f"the {side} time of {name} is {time!r}")
    return result
