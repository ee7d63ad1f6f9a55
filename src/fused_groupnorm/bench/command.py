"""``python -m fused_groupnorm bench``."""

import argparse
import contextlib
import datetime
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from .. import __version__
from ..cuda import devices
from ..functional import group_norm
from . import report
from .cases import DTYPES, LAYOUTS, QUICK, QUICK_WITHOUT_GPU, Case, parse_shape, scorecard
from .measure import BASELINES, Result, measure

_TITLES = {"forward": "Forward", "train": "Forward plus backward"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names = list(dict.fromkeys(case.name for case in scorecard()))
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--scorecard", action="store_true", help="run every case of the scorecard")
    which.add_argument(
        "--case", nargs="+", choices=names, metavar="NAME", help=f"any of: {', '.join(names)}"
    )
    which.add_argument("--shape", help="your own shape, such as 2x320x64x64")
    parser.add_argument("--groups", type=int, help="with --shape (default: 32)")
    parser.add_argument("--dtype", choices=DTYPES, help="with --shape (default: bfloat16)")
    parser.add_argument("--layout", choices=LAYOUTS, help="only this layout (default: both)")
    parser.add_argument(
        "--mode",
        nargs="+",
        choices=list(_TITLES),
        default=["forward"],
        help="train is forward plus backward (default: forward)",
    )
    parser.add_argument(
        "--baselines",
        nargs="*",
        choices=BASELINES,
        help="give no names for none (default: both; eager alone without a GPU)",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also save results in a new file")


def run(options: argparse.Namespace, parser: argparse.ArgumentParser) -> int:
    device = devices.default_device()
    on_gpu = device.type == "cuda"
    try:
        cases = _chosen_cases(options, on_gpu)
    except (ValueError, RuntimeError) as error:
        parser.error(str(error))
    if options.json is not None:
        try:
            options.json.touch(exist_ok=False)  # before the long part
        except OSError as error:
            parser.error(f"cannot create {options.json}: {error.strerror}")
    baselines = BASELINES if on_gpu else ("eager",)
    if options.baselines is not None:
        baselines = tuple(dict.fromkeys(options.baselines))

    name = torch.cuda.get_device_name(device) if on_gpu else "CPU"
    print(f"fused-groupnorm {__version__}, PyTorch {torch.__version__}, {name}")
    environment = {
        "fused_groupnorm": __version__,
        "torch": str(torch.__version__),
        "device": name,
        "kernels_timed": on_gpu,
        "date": datetime.date.today().isoformat(),
    }
    results: list[Result] = []
    work = [(case, mode) for mode in dict.fromkeys(options.mode) for case in cases]
    try:
        with _timing_conditions(on_gpu):
            for number, (case, mode) in enumerate(work, 1):
                print(f"[{number}/{len(work)}] {case.name} {case.layout} {mode}", file=sys.stderr)
                try:
                    results.append(measure(case, mode, baselines, device))
                except RuntimeError as error:
                    print(f"FAILED: {case.name} {case.layout} {mode}: {error}", file=sys.stderr)
                if options.json is not None:  # after every case, in case the process is killed
                    options.json.write_text(report.as_json(results, environment), encoding="utf-8")
    finally:  # an interrupted run shows what it has
        _print_tables(results, on_gpu)
    return 0 if len(results) == len(work) else 1


def _chosen_cases(options: argparse.Namespace, on_gpu: bool) -> list[Case]:
    if options.shape is not None:
        shape = parse_shape(options.shape)
        groups = 32 if options.groups is None else options.groups
        group_norm(torch.empty(shape, device="meta"), groups)  # checks them
        layouts = LAYOUTS if len(shape) in (4, 5) else LAYOUTS[:1]
        dtype = options.dtype or "bfloat16"
        cases = [Case(options.shape, shape, groups, dtype, layout) for layout in layouts]
    elif options.groups is not None or options.dtype is not None:
        raise ValueError("--groups and --dtype go with --shape")
    else:
        names = options.case or (QUICK if on_gpu else QUICK_WITHOUT_GPU)
        cases = [case for case in scorecard() if options.scorecard or case.name in names]
    cases = [case for case in cases if options.layout in (None, case.layout)]
    if not cases:
        raise ValueError("--layout channels_last needs a shape of 4 or 5 dimensions")
    return cases


@contextlib.contextmanager
def _timing_conditions(on_gpu: bool) -> Iterator[None]:
    """Seeded data; strict, so that the fallback is never timed as a kernel; a capturable stream."""
    before = os.environ.get("FUSED_GROUPNORM_STRICT", "")
    os.environ["FUSED_GROUPNORM_STRICT"] = "1"
    torch.manual_seed(0)
    try:
        with torch.cuda.stream(torch.cuda.Stream()) if on_gpu else contextlib.nullcontext():
            yield
    finally:
        os.environ["FUSED_GROUPNORM_STRICT"] = before


def _print_tables(results: list[Result], on_gpu: bool) -> None:
    for mode, title in _TITLES.items():
        if of_mode := [result for result in results if result.mode == mode]:
            print(f"\n{title}\n\n{report.table(of_mode)}\n\n{report.means(of_mode)}")
    print("\nerror: relative to float64. floor: PyTorch moving the same bytes.", end=" ")
    if on_gpu:
        print("MB: peak memory of one call, results included.")
    else:
        print(
            "\nNo NVIDIA GPU found, so no kernel was timed: 'fused' is the PyTorch path on the CPU."
        )
