"""``python -m fused_groupnorm bench``."""

import argparse
import contextlib
import datetime
import os
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from ... import __version__
from ...functional import group_norm
from ...jit import devices
from ...norm.execution import dispatch
from . import chart, cliffs, precompile, report
from .cases import (
    DTYPES,
    LAYOUTS,
    QUICK,
    QUICK_WITHOUT_GPU,
    Case,
    layouts_of,
    parse_shape,
    scorecard,
)
from .measure import BASELINES, MODES, Result, measure
from .output import NewFile, say
from .sweep import Sweep, draw_sweep

_SWEEP_COUNT = 300
_LARGEST_COUNT = 100_000  # hours of timing
_SECONDS_BETWEEN_SAVES = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names = list(dict.fromkeys(case.name for case in scorecard()))
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--scorecard", action="store_true", help="run every case of the scorecard")
    which.add_argument(
        "--case", nargs="+", choices=names, metavar="NAME", help=f"any of: {', '.join(names)}"
    )
    which.add_argument("--shape", help="your own shape, such as 2x320x64x64")
    which.add_argument(
        "--sweep", action="store_true", help="look for slow cases among model and random shapes"
    )
    which.add_argument(
        "--chart",
        nargs=2,
        type=Path,
        metavar=("RESULTS", "IMAGE"),
        help="time nothing, but draw what --json saved into a new .svg or .png file",
    )
    parser.add_argument(
        "--count", type=int, help=f"with --sweep: random shapes (default: {_SWEEP_COUNT})"
    )
    parser.add_argument("--seed", type=int, help="with --sweep: picks those shapes (default: 0)")
    parser.add_argument("--groups", type=int, help="with --shape (default: 32)")
    parser.add_argument("--dtype", choices=DTYPES, help="with --shape (default: bfloat16)")
    parser.add_argument("--layout", choices=LAYOUTS, help="only this layout (default: both)")
    parser.add_argument(
        "--mode",
        nargs="+",
        choices=list(MODES),
        default=["forward"],
        help="train is forward plus backward (default: forward)",
    )
    parser.add_argument(
        "--baselines",
        nargs="*",
        choices=BASELINES,
        help="give no names for none (default: both; eager alone with --sweep or without a GPU)",
    )
    parser.add_argument(
        "--no-clusters", action="store_true", help="plan as for a GPU without clusters"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also save results in a new file")


def run(options: argparse.Namespace, parser: argparse.ArgumentParser) -> int:
    if options.chart is None:
        return _benchmark(options, parser)
    defaults = vars(parser.parse_args([]))
    if any(getattr(options, name) != defaults[name] for name in defaults.keys() - {"chart"}):
        parser.error("--chart draws saved results, and goes with no other flag")
    try:
        chart.save(*options.chart)
    except ValueError as error:
        parser.error(str(error))
    return 0


def _benchmark(options: argparse.Namespace, parser: argparse.ArgumentParser) -> int:
    device = devices.default_device()
    try:
        sweep = _chosen_sweep(options)
        cases = _chosen_cases(options, sweep, device.type == "cuda")
        file = None if options.json is None else NewFile(options.json)  # before the long part
    except (ValueError, RuntimeError) as error:
        parser.error(str(error))
    with file or contextlib.nullcontext():
        return _measure_and_report(options, cases, sweep, device, file)


def _measure_and_report(
    options: argparse.Namespace,
    cases: list[Case],
    sweep: Sweep | None,
    device: torch.device,
    file: NewFile | None,
) -> int:
    on_gpu = device.type == "cuda"
    baselines = _chosen_baselines(options, on_gpu)
    name = torch.cuda.get_device_name(device) if on_gpu else "CPU"
    say(f"fused-groupnorm {__version__}, PyTorch {torch.__version__}, {name}")
    environment = {
        "fused_groupnorm": __version__,
        "torch": str(torch.__version__),
        "device": name,
        "kernels_timed": on_gpu,
        "no_clusters": options.no_clusters,
        "date": datetime.date.today().isoformat(),
    }
    if sweep is not None:
        environment["sweep"] = {"count": sweep.count, "seed": sweep.seed}
        cases = _those_that_fit(cases, device)
    results: list[Result] = []
    work = [(case, mode) for mode in dict.fromkeys(options.mode) for case in cases]

    def save() -> ValueError | None:
        """Saves the results so far. Returns any error, so that the run can go on and print them."""
        try:
            if file is not None and results:
                file.write(report.as_json(results, environment).encode())
        except ValueError as error:
            return error
        return None

    hides_clusters = options.no_clusters and devices.is_nvidia(device)
    try:
        with (
            _timing_conditions(on_gpu),
            _without_clusters(device) if hides_clusters else contextlib.nullcontext(),
        ):
            precompile.everything(work, baselines, device)
            saved_at = 0.0
            for result in _measured(work, baselines, device):
                results.append(result)
                if time.monotonic() > saved_at + _SECONDS_BETWEEN_SAVES:  # in case it is killed
                    save()
                    saved_at = time.monotonic()
    finally:  # an interrupted run keeps and shows what it has
        failure = save()
        _print_tables(results, sweep, on_gpu)
        if failure is not None:
            say(f"FAILED: {failure}.", sys.stderr)
    if len(results) < len(work):
        say(f"{len(work) - len(results)} of {len(work)} cases FAILED.")
    return 0 if len(results) == len(work) and failure is None else 1


def _measured(
    work: Sequence[tuple[Case, str]], baselines: Sequence[str], device: torch.device
) -> Iterator[Result]:
    for number, (case, mode) in enumerate(work, 1):
        say(f"[{number}/{len(work)}] {case.name} {case.layout} {mode}", sys.stderr)
        try:
            yield measure(case, mode, baselines, device)
        except RuntimeError as error:
            say(f"FAILED: {case.name} {case.layout} {mode}: {error}", sys.stderr)


def _chosen_baselines(options: argparse.Namespace, on_gpu: bool) -> tuple[str, ...]:
    if options.baselines is not None:
        return tuple(dict.fromkeys(options.baselines))
    if options.sweep or not on_gpu:
        return ("eager",)
    if not any(map(shutil.which, [os.environ.get("CC", "gcc"), "clang"])):
        say("torch.compile is left out: it needs a C compiler on the PATH.", sys.stderr)
        return ("eager",)
    return BASELINES


def _chosen_sweep(options: argparse.Namespace) -> Sweep | None:
    if not options.sweep:
        if options.count is not None or options.seed is not None:
            raise ValueError("--count and --seed go with --sweep")
        return None
    count = _SWEEP_COUNT if options.count is None else options.count
    if count < 0:
        raise ValueError("--count cannot be negative")
    if count > _LARGEST_COUNT:
        raise ValueError(f"--count can be at most {_LARGEST_COUNT}")
    return draw_sweep(count, options.seed or 0)


def _those_that_fit(cases: list[Case], device: torch.device) -> list[Case]:
    most_bytes = 2**20  # the CPU only shows that the command works
    if device.type == "cuda":  # eager training holds about eight tensors of the input's size
        most_bytes = torch.cuda.get_device_properties(device).total_memory // 10
    fitting = [case for case in cases if case.bytes <= most_bytes]
    if len(fitting) < len(cases):
        say(f"Left out: {len(cases) - len(fitting)} cases over {most_bytes / 1e6:.0f} MB.")
    return fitting


def _chosen_cases(options: argparse.Namespace, sweep: Sweep | None, on_gpu: bool) -> list[Case]:
    if options.shape is not None:
        shape = parse_shape(options.shape)
        groups = 32 if options.groups is None else options.groups
        group_norm(torch.empty(shape, device="meta"), groups)  # checks them
        dtype = options.dtype or "bfloat16"
        cases = [Case(options.shape, shape, groups, dtype, layout) for layout in layouts_of(shape)]
    elif options.groups is not None or options.dtype is not None:
        raise ValueError("--groups and --dtype go with --shape")
    elif sweep is not None:
        cases = sweep.cases
    else:
        names = options.case or (QUICK if on_gpu else QUICK_WITHOUT_GPU)
        cases = [case for case in scorecard() if options.scorecard or case.name in names]
    cases = [case for case in cases if options.layout in (None, case.layout)]
    if not cases:
        raise ValueError("--layout channels_last needs a shape of 4 or 5 dimensions")
    return cases


@contextlib.contextmanager
def _timing_conditions(on_gpu: bool) -> Iterator[None]:
    """Seeds the data, forbids the fallback so it is never timed, and sets a capturable stream."""
    before = os.environ.get("FUSED_GROUPNORM_STRICT", "")
    os.environ["FUSED_GROUPNORM_STRICT"] = "1"
    torch.manual_seed(0)
    try:
        with torch.cuda.stream(torch.cuda.Stream()) if on_gpu else contextlib.nullcontext():
            yield
    finally:
        os.environ["FUSED_GROUPNORM_STRICT"] = before


@contextlib.contextmanager
def _without_clusters(device: torch.device) -> Iterator[None]:
    opened = devices.open_device(device)
    limits = opened.limits
    opened.limits = limits._replace(cluster_size=1)
    dispatch.forget_calls()
    try:
        yield
    finally:
        opened.limits = limits
        dispatch.forget_calls()


def _print_tables(results: list[Result], sweep: Sweep | None, on_gpu: bool) -> None:
    for mode, title in MODES.items():
        if of_mode := [result for result in results if result.mode == mode]:
            body = report.table(of_mode) if sweep is None else cliffs.summary(of_mode, sweep)
            say(f"\n{title}\n\n{body}\n\n{report.means(of_mode)}")
    say("\nerror: relative to float64. floor: PyTorch moving the same bytes.", end=" ")
    if on_gpu:
        say("MB: peak memory of one call, results included.")
    else:
        say(
            "\nNo NVIDIA GPU found, so no kernel was timed: 'fused' is the PyTorch path on the CPU."
        )
