"""What ``profile`` returns, and the advice that follows from it."""

import math
import statistics
from dataclasses import dataclass, field

from ..report import Report
from . import kinds

# bfloat16 rounding alone moves a deep random network by a few percent; a wrong rewrite, by tens.
_LARGEST_DIFFERENCE = 0.1
_SMALLEST_GAIN = 0.02


@dataclass
class Row:
    """The measurements of one side. Times are in seconds, and what was not measured is None."""

    name: str
    line: str | None
    failure: str | None = None
    times: list[float] = field(default_factory=list, repr=False)
    peak_bytes: int = 0
    first_call: float | None = None
    difference: float | None = None  # from stock's results and gradients, relative
    norms: int = 0
    activations: int = 0
    report: Report | None = field(default=None, repr=False)
    kernels: dict[kinds.Kernel, float] = field(default_factory=dict, repr=False)
    draws_other_masks: bool = field(default=False, repr=False)

    @property
    def seconds(self) -> float | None:
        """The median time of a step, or None if the side failed or was not timed."""
        return statistics.median(self.times) if self.times and not self.failure else None

    @property
    def spread(self) -> float:
        """Half the distance between the quartiles."""
        if len(self.times) < 2:
            return 0.0
        low, _, high = statistics.quantiles(self.times, method="inclusive")
        return (high - low) / 2

    @property
    def split(self) -> kinds.Split | None:
        return kinds.split(self.kernels) if self.kernels else None


@dataclass(frozen=True, repr=False)
class Profile:
    rows: list[Row]  # stock's is the first
    is_timed: bool

    @property
    def line(self) -> str | None:
        """The line to paste, or None if nothing is gained or nothing was timed."""
        return self._best().line

    def agrees(self, row: Row) -> bool:
        """Whether the side's results are stock's, as far as can be told."""
        limit = max(_LARGEST_DIFFERENCE, 3 * (self.rows[0].difference or 0))
        found = row.difference or 0
        return math.isfinite(found) and (row.draws_other_masks or found <= limit)

    def __repr__(self) -> str:
        shown = [row for row in self.rows if self.is_timed or row.line]
        cells = [self._cells(row) for row in shown]
        widths = {title: max(len(title), *(len(c[title]) for c in cells)) for title in cells[0]}
        name_width = max(len(row.name) for row in shown)
        lines = [" " * name_width + "".join(f"  {t:>{width}}" for t, width in widths.items())]
        for row, texts in zip(shown, cells, strict=True):
            figures = "".join(f"  {texts[title]:>{width}}" for title, width in widths.items())
            failed = f"  failed: {row.failure}"
            lines.append(row.name.ljust(name_width) + (failed if row.failure else figures))
        return "\n".join([*lines, "", *self._remarks(), self._advice()])

    def _cells(self, row: Row) -> dict[str, str]:
        counts = {"norms": str(row.norms), "activations": str(row.activations)}
        if not self.is_timed:
            return counts
        split = row.split
        return {
            "ms": _text(row.seconds, ".1f", 1e3),
            "spread": _text(row.spread, ".1f", 1e3),
            "speed-up": _text(self._speed_up(row), ".2f"),
            "peak MiB": _text(row.peak_bytes or None, ".0f", 2**-20),
            "first call s": _text(row.first_call, ".1f"),
            "difference": _text(row.difference, ".0e"),
            **counts,
            **{
                f"{kind} ms": _text(getattr(split, kind, None), ".1f", 1e3)
                for kind in kinds.Split._fields
            },
        }

    def _speed_up(self, row: Row) -> float | None:
        stock = self.rows[0].seconds
        return stock / row.seconds if stock and row.seconds else None

    def _best(self) -> Row:
        best = self.rows[0]
        for row in self.rows[1:]:
            if row.line and row.norms and self.agrees(row) and _is_faster(row, best):
                best = row
        return best

    def _remarks(self) -> list[str]:
        stock = self.rows[0]
        remarks = [
            f"Not recommended: {row.name}. Its results differ from stock's."
            for row in self.rows[1:]
            if not self.agrees(row)
        ]
        if stock.difference is None:
            cause = "stock failed" if stock.failure else "run() gave no tensor and no gradient"
            remarks.append(f"Results were not compared: {cause}.")
        elif stock.difference > _LARGEST_DIFFERENCE:
            remarks.append("Two stock steps differ too. Make inputs and generators inside run().")
        if self.is_timed and any(row.draws_other_masks for row in self.rows):
            remarks.append("In channels-last dropout draws other masks, so results differ there.")
        return remarks

    def _advice(self) -> str:
        if not self.is_timed:
            return "The model is not on an NVIDIA GPU, so nothing was timed. These would be fused."
        best = self._best()
        if best.line is None:
            has_norms = any(row.norms for row in self.rows)
            cause = "no side is reliably faster than stock" if has_norms else "no norm was fused"
            return f"Nothing is gained: {cause}."
        gain = self._speed_up(best)
        verdict = f"{gain:.2f} times as fast as stock" if gain else "Fastest of the sides that ran"
        return f"{verdict}:\n{best.line}"


def _is_faster(row: Row, other: Row) -> bool:
    if row.seconds is None or other.seconds is None:
        return row.seconds is not None
    noise = max(_SMALLEST_GAIN * other.seconds, (row.spread + other.spread) / 2)
    return row.seconds < other.seconds - noise


def _text(value: float | None, format: str, factor: float = 1) -> str:
    return "-" if value is None else f"{value * factor:{format}}"
