"""Results as a table and as JSON."""

import dataclasses
import json
import statistics
from collections.abc import Sequence

from .measure import Result

FORMAT_VERSION = 1


def table(results: Sequence[Result]) -> str:
    """Markdown, aligned so that it reads in a terminal too. The results share one mode."""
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
    """A heading and rows, each two columns of text and then numbers."""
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
        times = [result.microseconds for result in results if result.case.layout == layout]
        figures = [
            f"{name} {statistics.geometric_mean(t[name] / t['floor'] for t in times):.2f}"
            for name in list(times[0])[1:]
        ]
        lines.append(f"Geometric mean of time / floor, {layout}: {', '.join(figures)}")
    return "\n".join(lines)


def as_json(results: Sequence[Result], environment: dict[str, object]) -> str:
    document = {
        "format_version": FORMAT_VERSION,
        "environment": environment,
        "results": [dataclasses.asdict(result) for result in results],
    }
    return json.dumps(document, indent=1) + "\n"
