"""Draws the manual's tables and its chart from the measurements in docs/data.

    python tools/figures.py

A table stands between `<!-- table: NAME -->` and `<!-- end -->`, where NAME is a function here.
"""

import collections
import csv
import itertools
import math
import re
import statistics
from pathlib import Path

from fused_groupnorm.cli.bench import report
from fused_groupnorm.cli.bench.cases import LAYOUTS

ROOT = Path(__file__).resolve().parents[1]
DATA = ROOT / "docs" / "data"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
KINDS = [(mode, layout) for mode in ("forward", "train") for layout in LAYOUTS]
KIND_TITLES = [
    f"{mode}, {layout}"
    for mode in ("Forward", "Training")
    for layout in ("contiguous", "channels-last")
]

# The name that people know and the task of each of workloads.WORKLOADS, in the tables' order.
MODELS = {
    "sd-vae": ("Stable Diffusion VAE", "Decode 1024x1024"),
    "flux-native": ("FLUX VAE", "Decode 1024x1024"),
    "qwen-image-vae": ("Qwen-Image VAE", "Decode 1024x1024"),
    "dc-ae": ("DC-AE (Sana)", "Decode 1024x1024"),
    "wan-vae": ("Wan VAE", "Decode 9 frames, 480x832"),
    "hunyuan-vae": ("HunyuanVideo VAE", "Decode 17 frames, 256x256"),
    "hunyuan15-vae": ("HunyuanVideo 1.5 VAE", "Decode 17 frames, 256x256"),
    "cogvideox-vae": ("CogVideoX VAE", "Decode 9 frames, 480x720"),
    "ltx-vae": ("LTX-Video VAE", "Decode 49 frames, 512x768"),
    "ltx2-vae": ("LTX-2 VAE", "Decode 33 frames, 512x768"),
    "mochi-vae": ("Mochi VAE", "Decode 13 frames, 240x416"),
    "cosmos-vae": ("Cosmos VAE", "Decode 17 frames, 352x640"),
    "sd15-b8": ("SD 1.5 UNet", "Denoise 512x512, batch 8"),
    "sdxl-b2": ("SDXL UNet", "Denoise 1024x1024, batch 2"),
    "sd15-b8-train": ("SD 1.5 UNet", "Train 512x512, batch 8"),
    "ddpm-256-train": ("DDPM UNet", "Train 256x256, batch 8"),
    "segresnet-train": ("SegResNet", "Train 160x160x128, batch 1"),
    "nnunet-train": ("nnU-Net", "Train 128x128x128, batch 2"),
    "monai-unet-train": ("MONAI UNet", "Train 128x128x128, batch 4"),
    "resnet50gn-train": ("ResNet-50 GN", "Train 224x224, batch 128"),
}
COMFYUI_TASKS = {
    "sd-vae": "Stable Diffusion VAE, 1024x1024",
    "wan-vae": "Wan VAE, 9 frames, 480x832",
    "cogvideox-vae": "CogVideoX VAE, 9 frames, 480x720",
    "hunyuan-vae": "HunyuanVideo VAE, 41 frames, 256x256",
    "ltx-vae": "LTX-Video VAE, 33 frames, 512x768",
    "sd15": "SD 1.5, batch 4",
    "sd15-batch-1": "SD 1.5, batch 1",
    "sd15-controlnet": "SD 1.5 with ControlNet, batch 4",
}
STRIPS_TASKS = {
    "sd-1024": "SD decode, 1024x1024",
    "sd-2048": "SD decode, 2048x2048",
    "sd-3240": "SD decode, 3240x3240",
    "sd-4096": "SD decode, 4096x4096",
    "sd-2048-encode": "SD encode, 2048x2048",
    "wan-49": "Wan decode, 49 frames, 480x832",
}

_TABLE = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def read(name):
    with (DATA / f"{name}.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def sides(name, key="workload", order=()):
    """Each workload's rows, by side. The workloads that are in ``order`` come first."""
    found = {workload: {} for workload in order}
    for row in read(name):
        found.setdefault(row[key], {})[row["side"]] = row
    return {workload: rows for workload, rows in found.items() if rows}


def measured_models():
    return sides("models", order=MODELS)


def label(workload):
    return MODELS[workload][0] + ", training" * workload.endswith("-train")


def over_stock(rows, side, column):
    """The side's figure over stock's in the same process, or None if either is missing."""
    ours, stock = (rows.get(name, {}).get(column) for name in (side, "stock"))
    return float(ours) / float(stock) if ours and stock and float(stock) else None


def speed_up(rows, side):
    share = over_stock(rows, side, "ms")
    return share and 1 / share


def number(value, digits=2, unit=""):
    return "" if value in (None, "") else f"{float(value):.{digits}f}{unit}"


def percent(share):
    return "" if share is None else f"{share:.0%}"


def gains(rows):
    return number(speed_up(rows, "graph"), 1, "x"), percent(over_stock(rows, "graph", "peak_mib"))


def hardware(rows):
    """A sentence that names the GPUs and PyTorch versions of these rows."""
    devices = dict.fromkeys(row["device"].removeprefix("NVIDIA ").split()[0] for row in rows)
    versions = dict.fromkeys(row["torch"].partition("+")[0] for row in rows if "torch" in row)
    software = f" with PyTorch {' and '.join(versions)}" if versions else ""
    return f"Measured on an {' and an '.join(devices)}{software}."


# Each table yields its caption, its titles and then its rows.


def model_gains():
    yield hardware(read("models"))
    yield "Model", "Task", "Speed-up", "Peak memory, against stock"
    for name, rows in measured_models().items():
        yield *MODELS[name], *gains(rows)


def model_speed():
    yield hardware(read("models") + read("inductor") + read("backend"))
    titles = "`graph=True`", "Plain `fuse`", "Inductor", "Inductor backend"
    yield "Model", "Stock, ms", *titles
    compiled = {"Inductor": sides("inductor"), "graph and Inductor": sides("backend")}
    for name, rows in measured_models().items():
        ratios = (
            *(speed_up(rows, side) for side in ("graph", "fuse")),
            *(speed_up(found.get(name, {}), side) for side, found in compiled.items()),
        )
        yield label(name), number(rows.get("stock", {}).get("ms"), 1), *map(number, ratios)


def model_details():
    yield hardware(read("models"))
    yield "Model", "GPU busy", "Peak MiB", "Difference from stock"
    for name, rows in measured_models().items():
        if ours := rows.get("graph"):
            kernels = [float(ours[f"{kind}_ms"] or 0) for kind in ("maths", "ours", "rest")]
            busy = percent(sum(kernels) / float(ours["ms"]) or None)
            yield label(name), busy, ours["peak_mib"], number(ours.get("difference"), 3)


def survey():
    """In two halves, side by side."""
    found = sides("survey")
    yield hardware(read("survey"))
    yield ("Model", "Speed-up", "Peak memory") * 2
    cells = [(name, *gains(rows)) for name, rows in found.items()]
    half = math.ceil(len(cells) / 2)
    for left, right in itertools.zip_longest(cells[:half], cells[half:], fillvalue=("",) * 3):
        yield *left, *right


def comfyui():
    yield hardware(read("comfyui"))
    yield "Task", "Stock, ms", "Speed-up", "Peak memory, against stock", "First call, s"
    for row in read("comfyui"):
        yield (
            COMFYUI_TASKS.get(row["workload"], row["workload"]),
            number(row["stock_ms"], 0),
            number(float(row["stock_ms"]) / float(row["node_ms"]), unit="x"),
            percent(float(row["node_peak_mib"]) / float(row["stock_peak_mib"])),
            number(row["first_call_s"], 0),
        )


def strips():
    yield hardware(read("strips"))
    yield "Task", "How", "Time, ms", "GPU, MiB", "Host, MiB", "Difference"
    for name, rows in sides("strips", "case", STRIPS_TASKS).items():
        for place, (side, row) in enumerate(rows.items()):
            how = f"{side}, limit {row['limit_mib']} MiB" if int(row["limit_mib"]) else side
            yield (
                "" if place else STRIPS_TASKS.get(name, name),
                how,
                number(row["ms"], 0),
                row["peak_mib"],
                number(int(row["host_mib"]) or None, 0),
                number(float(row["error"]) or None, 3),
            )


def convolutions():
    rows, others = read("convolutions"), read("convolutions-h200")
    yield hardware(rows)
    titles = "cuDNN alone", "Norm and cuDNN", "Ours", "Ours over cuDNN", "The same on an H200"
    yield "Size", "Channels", *titles
    for row, other in zip(rows, others, strict=True):
        size = "x".join(row[name] for name in ("frames", "height", "width")).removeprefix("1x")
        times = (number(row[f"{side}_ms"], 3) for side in ("cudnn", "separate", "ours"))
        ratios = (number(float(r["ours_ms"]) / float(r["cudnn_ms"])) for r in (row, other))
        yield size, row["channels"], *times, *ratios


def scorecard_means():
    results, environment = report.load(DATA / "scorecard.json")
    yield hardware([environment])
    yield "Time over the floor", *KIND_TITLES
    for title, side in ("Ours", "fused"), ("PyTorch", "eager"):
        by_kind = ([r for r in results if (r.mode, r.case.layout) == kind] for kind in KINDS)
        yield title, *(number(report.means_over_floor(found)[side]) for found in by_kind)


def neighbours():
    def mean_and_worst(found):
        return f"{statistics.geometric_mean(found):.2f} ({max(found):.2f})" if found else ""

    yield hardware(read("neighbours"))
    yield "Time over the floor", *KIND_TITLES
    ratios = collections.defaultdict(lambda: collections.defaultdict(list))
    for row in read("neighbours"):
        ratio = float(row["us"]) / float(row["floor_us"])
        ratios[row["option"]][row["mode"], row["layout"]].append(ratio)
    del ratios["plain"]  # the scorecard's table has that
    for option, found in ratios.items():
        yield option[0].upper() + option[1:], *(mean_and_worst(found[kind]) for kind in KINDS)


def host():
    yield hardware(read("host"))
    yield "Wall time, µs", "Ours", "PyTorch"
    for row in read("host"):
        yield row["what"], number(row["fused_us"], 0), number(row["eager_us"], 0)


def errors():
    rows = read("errors")
    yield hardware(rows)
    columns = [column for column in rows[0] if column not in ("device", "torch")]
    yield columns
    for row in rows:
        yield [row[column] for column in columns]


def with_tables(text):
    def table(match):
        caption, header, *rows = globals()[match[2]]()
        columns = zip(header, *rows, strict=True)
        rule = ["---" if re.search("[A-Za-z]{2}", "".join(c[1:])) else "--:" for c in columns]
        lines = "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *rows))
        return match[1] + lines + f"\n{caption}\n" * bool(caption) + match[3]

    return _TABLE.sub(table, text)


def draw_chart(path):
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    models = {name: rows for name, rows in measured_models().items() if speed_up(rows, "graph")}
    inductor = sides("inductor")
    bars = {
        ("torch.compile, where measured", "#6e8db0"): [
            over_stock(inductor.get(name, {}), "Inductor", "ms") or 0 for name in models
        ],
        ("fuse(graph=True)", "#1a7f37"): [over_stock(r, "graph", "ms") for r in models.values()],
        ("Its convolutions, matrix products and attention alone", "#1f2328"): [
            float(rows["graph"]["maths_ms"] or 0) / float(rows["stock"]["ms"])
            for rows in models.values()
        ],
    }
    figure = Figure(figsize=(9.6, 4.4), layout="constrained")
    axes = figure.subplots()
    axes.axhline(1, color="#8c959f", linestyle="--", linewidth=1, label="Stock", zorder=0)
    for place, ((title, colour), shares) in enumerate(bars.items()):
        lefts = [column + 0.26 * (place - 1) for column in range(len(models))]
        axes.bar(lefts, shares, 0.26, label=title, color=colour)
    for column, rows in enumerate(models.values()):
        corner = column - 0.11, over_stock(rows, "graph", "ms") + 0.02
        axes.text(*corner, gains(rows)[0], color="#1a7f37", fontsize=8, weight="bold")
    names = list(map(label, models))
    axes.set_xticks(range(len(models)), names, rotation=35, ha="right", rotation_mode="anchor")
    axes.set(ylabel="Time against stock\n(shorter is faster)", xmargin=0.01)
    axes.set_ylim(0, max(1, *map(max, bars.values())) + 0.1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title(hardware(read("models") + read("inductor")).rstrip("."), fontsize=10)
    figure.legend(loc="outside lower center", ncols=4, frameon=False, fontsize=9)
    with rc_context({"svg.hashsalt": "", "svg.fonttype": "none"}):
        figure.savefig(path, facecolor="white", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(with_tables(page.read_text(encoding="utf-8")), encoding="utf-8")
    draw_chart(ROOT / "docs" / "models.svg")
