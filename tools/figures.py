"""Draws the manual's tables and its chart from the measurements in docs/data.

    python tools/figures.py

A table stands between `<!-- table: NAME -->` and `<!-- end -->`, where NAME is a function here.
"""

import collections
import csv
import re
import statistics
from pathlib import Path

from fused_groupnorm.cli.bench import report
from fused_groupnorm.cli.bench.cases import LAYOUTS

import sweep_data

ROOT = Path(__file__).resolve().parents[1]
DATA = ROOT / "docs" / "data"
PAGES = sorted(ROOT.glob("docs/*.md"))
MODES = "forward", "train"
KINDS = [(mode, layout) for mode in MODES for layout in LAYOUTS]
KIND_TITLES = [
    f"{mode}, {layout}"
    for mode in ("Forward", "Training")
    for layout in ("contiguous", "channels-last")
]

_TABLE = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def read(name):
    with (DATA / f"{name}.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def sides(name):
    """Each workload's rows, by side."""
    found = collections.defaultdict(dict)
    for row in read(name):
        found[row["workload"]][row["side"]] = row
    return found


def speed_up(rows, side):
    """Over stock in the same process."""
    return float(rows["stock"]["ms"]) / float(rows[side]["ms"]) if side in rows else None


def number(value, digits=2):
    return "" if value in (None, "") else f"{float(value):.{digits}f}"


def mean_and_worst(ratios, digits=2):
    if not ratios:
        return ""
    return f"{number(statistics.geometric_mean(ratios), digits)}, {number(max(ratios))}"


def model_speed():
    titles = "`graph`", "`graph`, channels-last", "Modules", "Inductor", "`graph` and Inductor"
    yield "Workload", "Stock, ms", *titles
    inductor = sides("inductor")
    for name, rows in sides("models").items():
        gains = (
            *(speed_up(rows, side) for side in ("graph", "graph, channels-last")),
            max(speed_up(rows, side) for side in ("fuse", "fuse, channels-last")),
            *(speed_up(inductor[name], side) for side in ("Inductor", "graph and Inductor")),
        )
        yield name, number(rows["stock"]["ms"], 1), *map(number, gains)


def model_details():
    yield "Workload", "Step", "Maths", "Ours", "Rest", "Stock's rest", "Peak MiB", "Error"
    for name, rows in sides("models").items():
        ours, stock = rows["graph"], rows["stock"]
        times = [*(ours[f] for f in ("ms", "maths_ms", "ours_ms", "rest_ms")), stock["rest_ms"]]
        errors = (f"{float(row['error']):.1e}" for row in (ours, stock))
        peaks = f"{ours['peak_mib']} / {stock['peak_mib']}"
        yield name, *(number(time, 1) for time in times), peaks, " / ".join(errors)


def comfyui():
    def pair(row, column):
        return " / ".join(filter(None, (row[f"node_{column}"], row[f"stock_{column}"])))

    titles = "Speed-up", "First call, s", "In kernels, ms", "Peak MiB"
    yield "Workload", "Card", "Stock, ms", "Node, ms", *titles
    for row in read("comfyui"):
        yield (
            *(row["workload"], row["device"].split()[1], row["stock_ms"], row["node_ms"]),
            number(float(row["stock_ms"]) / float(row["node_ms"])),
            row["first_call_s"],
            *(pair(row, column) for column in ("kernels_ms", "peak_mib")),
        )


def convolutions():
    titles = "cuDNN alone", "Norm + cuDNN", "Ours", "Ours / cuDNN"
    yield "Frames x H x W, channels, taps in time", *titles, "The same ratio on an H200"
    for row, other in zip(read("convolutions"), read("convolutions-h200"), strict=True):
        sizes = " x ".join(row[name] for name in ("frames", "height", "width")).removeprefix("1 x ")
        times = (number(row[f"{side}_ms"], 3) for side in ("cudnn", "separate", "ours"))
        ratios = (number(float(r["ours_ms"]) / float(r["cudnn_ms"])) for r in (row, other))
        yield f"{sizes}, {row['channels']} channels, {row['time_taps']}", *times, *ratios


def strips():
    yield "Call", "How", "Time, ms", "Limit, MiB", "GPU, MiB", "Host, MiB", "Error"
    for row in read("strips"):
        sizes = (row[f"{name}_mib"] for name in ("limit", "peak", "host"))
        error = row["error"] if float(row["error"]) else ""
        yield (
            row["case"],
            row["side"],
            number(row["ms"], 0),
            *(x * (x != "0") for x in sizes),
            error,
        )


def _results(name):
    return report.load(DATA / f"{name}.json")[0]


def scorecard_means():
    yield "Geometric mean of time / floor", *KIND_TITLES
    for title, name, side in (
        ("Fused", "scorecard", "fused"),
        ("Eager", "scorecard", "eager"),
        ("Fused, on an H200", "scorecard-h200", "fused"),
    ):
        results = _results(name)
        by_kind = ([r for r in results if (r.mode, r.case.layout) == kind] for kind in KINDS)
        yield title, *(number(report.means_over_floor(found)[side]) for found in by_kind)


def scorecard():
    titles = "Floor", "Fused", "Eager", "Fused / floor"
    yield "Case", "Layout", *titles, *(f"Training: {title.lower()}" for title in titles)
    cells = collections.defaultdict(list)
    for result in _results("scorecard"):
        floor, fused, eager = (result.microseconds[side] for side in ("floor", "fused", "eager"))
        cells[result.case] += *(number(t, 1) for t in (floor, fused, eager)), number(fused / floor)
    for case, figures in cells.items():
        yield case.name, case.layout.replace("_", "-"), *figures


def neighbours():
    yield "Geometric mean and worst of time / floor", *KIND_TITLES
    ratios = collections.defaultdict(lambda: collections.defaultdict(list))
    for row in read("neighbours"):
        ratio = float(row["us"]) / float(row["floor_us"])
        ratios[row["option"]][row["mode"], row["layout"]].append(ratio)
    del ratios["plain"]  # the scorecard's table has that
    for option, found in ratios.items():
        yield option[0].upper() + option[1:], *(mean_and_worst(found[kind]) for kind in KINDS)


def choices():
    yield "Geometric mean and worst of time / best plan's", "The planner", "`autotune`"
    for gpu, name in (("H100", "sweep-h100-tuned"), ("H200", "sweep-h200")):
        ratios = [
            # A record starts with the planner's choice.
            [times[plan] / min(times.values()) for plan in (next(iter(times)), tuned)]
            for *_, times, tuned in sweep_data.load(DATA / f"{name}.jsonl.xz")
            if tuned
        ]
        yield f"On an {gpu}", *(mean_and_worst(column, 3) for column in zip(*ratios, strict=True))


def host():
    yield "Wall time, µs", "Fused", "Eager"
    for row in read("host"):
        yield row["what"], number(row["fused_us"], 0), number(row["eager_us"], 0)


def cpu():
    yield "Time over eager's", *KIND_TITLES
    ratios = collections.defaultdict(dict)
    for result in _results("cpu"):
        times = result.microseconds
        ratios[result.case.name][result.mode, result.case.layout] = times["fused"] / times["eager"]
    for name, found in ratios.items():
        yield name, *(number(found[kind], 1) for kind in KINDS)


def _as_saved(name):
    rows = read(name)
    columns = [column for column in rows[0] if column not in ("device", "torch")]
    return [columns, *([row[column] for column in columns] for row in rows)]


def errors():
    return _as_saved("errors")


def shards():
    return _as_saved("shards")


def with_tables(text):
    def table(match):
        header, *rows = globals()[match[2]]()
        rule = ["---" if re.search("[a-z]{2}", cell) else "--:" for cell in rows[0]]
        lines = (f"| {' | '.join(row)} |\n" for row in (header, rule, *rows))
        return match[1] + "".join(lines) + match[3]

    return _TABLE.sub(table, text)


def draw_chart(path):
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    models, inductor = sides("models"), sides("inductor")
    bars = {
        ("Stock", "#afb8c1"): [1.0] * len(models),
        ("torch.compile", "#6e8db0"): [1 / speed_up(inductor[n], "Inductor") for n in models],
        ("fuse(graph=True)", "#1a7f37"): [1 / speed_up(rows, "graph") for rows in models.values()],
        ("Maths alone", "#1f2328"): [
            float(rows["graph"]["maths_ms"]) / float(rows["stock"]["ms"])
            for rows in models.values()
        ],
    }
    figure = Figure(figsize=(8.4, 3.6), layout="constrained")
    axes = figure.subplots()
    for place, ((label, colour), shares) in enumerate(bars.items()):
        lefts = [column + 0.2 * (place - 1.5) for column in range(len(models))]
        axes.bar(lefts, shares, 0.2, label=label, color=colour)
    tops = list(map(max, *bars.values()))
    for column, (rows, top) in enumerate(zip(models.values(), tops, strict=True)):
        gain = f"{speed_up(rows, 'graph'):.1f}x"
        axes.text(column, top + 0.03, gain, ha="center", color="#1a7f37", fontweight="bold")
    axes.set_xticks(range(len(models)), models, rotation=30, ha="right", rotation_mode="anchor")
    axes.set(ylabel="Time of a step, over stock's", ylim=(0, max(tops) + 0.12), xmargin=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    first = next(iter(models.values()))["stock"]
    axes.set_title(f"Whole models on an {first['device']}, PyTorch {first['torch']}", fontsize=10)
    figure.legend(loc="outside lower center", ncols=4, frameon=False, fontsize=9)
    with rc_context({"svg.hashsalt": "", "svg.fonttype": "none"}):
        figure.savefig(path, facecolor="white", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(with_tables(page.read_text(encoding="utf-8")), encoding="utf-8")
    draw_chart(ROOT / "docs" / "models.svg")
