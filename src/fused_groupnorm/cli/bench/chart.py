"""Draws saved results as one chart."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from . import report
from .measure import MODES, Result
from .output import NewFile

_BARS = {
    "fused": ("fused-groupnorm", "#1a7f37"),
    "compile": ("torch.compile", "#6e8db0"),
    "eager": ("PyTorch eager", "#afb8c1"),
}
_INK, _FAINT_INK = "#1f2328", "#59636e"
_INCHES_WIDE = 8.4  # a README's column at 100 pixels an inch


def save(results_file: Path, chart_file: Path) -> None:
    """Draws saved results into a new image file. A ValueError has a message for the user."""
    kind = chart_file.suffix.lower().removeprefix(".")
    if kind not in ("svg", "png"):
        raise ValueError(f"the chart's name must end in .svg or .png, unlike {chart_file}")
    results, environment = report.load(results_file)
    image = io.BytesIO()
    # Opaque, so that it reads the same on light and dark pages.
    _figure(results, environment).savefig(
        image, format=kind, dpi=200, facecolor="white", metadata={"Date": None, "Creator": None}
    )
    with NewFile(chart_file) as file:
        file.write(image.getvalue())


def _figure(results: Sequence[Result], environment: dict[str, Any]) -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ValueError(
            '--chart needs matplotlib, the "chart" extra. Run: pip install matplotlib'
        ) from error
    modes = list(dict.fromkeys(result.mode for result in results))
    layouts = list(dict.fromkeys(result.case.layout for result in results))
    figure = Figure(figsize=(_INCHES_WIDE, 1.2 + 1.45 * len(layouts)))
    figure.set_layout_engine("constrained", w_pad=0.15, h_pad=0.1)
    grid = figure.subplots(len(layouts), len(modes), sharex=True, sharey=True, squeeze=False)
    longest = 1.0
    for layout, row in zip(layouts, grid, strict=True):
        for mode, axes in zip(modes, row, strict=True):
            chosen = [r for r in results if r.mode == mode and r.case.layout == layout]
            if not chosen:  # the run was cut short
                axes.set_visible(False)
                continue
            means = report.means_over_floor(chosen)
            longest = max(longest, *means.values())
            _draw_panel(axes, f"{MODES[mode]}, {layout.replace('_', '-')}", means)
    grid[0][0].set_xlim(0, 1.17 * longest)  # room for the last label
    grid[0][0].invert_yaxis()

    figure.suptitle(
        "GroupNorm + SiLU: time as a multiple of the floor (lower is better)",
        color=_INK,
        fontsize=13,
        fontweight="bold",
    )
    device = environment["device"] + ("" if environment["kernels_timed"] else " (no kernel timed)")
    figure.supxlabel(
        "Dashed line: the floor, the time PyTorch takes just to move the same bytes.\n"
        f"Geometric means over {len({result.case for result in results})} cases. "
        f"{device}, PyTorch {environment['torch']}.",
        color=_FAINT_INK,
        fontsize=10,
        parse_math=False,
    )
    return figure


def _draw_panel(axes: Any, title: str, means: dict[str, float]) -> None:
    names = [name for name in _BARS if name in means]
    labels, colours = zip(*(_BARS[name] for name in names), strict=True)
    bars = axes.barh(labels, [means[name] for name in names], height=0.72, color=colours)
    figures = [f"{means[name]:.{1 if means[name] >= 10 else 2}f}" for name in names]
    axes.bar_label(bars, figures, padding=4, color=_INK, fontsize=11)[0].set_fontweight("bold")
    axes.axvline(1, color=_INK, linestyle=(0, (3, 2)), linewidth=1)
    axes.set_title(title, loc="left", color=_INK, fontsize=11)
    axes.set_xticks([])
    axes.tick_params(length=0, labelsize=11, labelcolor=_INK)
    axes.spines[:].set_visible(False)
