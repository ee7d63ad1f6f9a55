"""`bench` and `doctor`."""

import argparse
import errno
import itertools
import json
import multiprocessing
import os
import sys
from pathlib import Path

import pytest
import torch

from fused_groupnorm import group_norm_silu
from fused_groupnorm.__main__ import main
from fused_groupnorm.cli import accuracy
from fused_groupnorm.cli.bench import command, precompile
from fused_groupnorm.cli.bench.cases import Case, scorecard
from fused_groupnorm.graph import phases
from fused_groupnorm.jit import compiler, devices
from fused_groupnorm.norm.launching import launcher

from hardware import HAS_GPU

SMALL = ["bench", "--shape", "2x16x8x8", "--groups", "4", "--dtype", "float32"]


@pytest.fixture
def slightly_wrong(monkeypatch):
    monkeypatch.setattr(accuracy, "group_norm_silu", lambda *a: group_norm_silu(*a) * 1.0001)


def test_doctor(capsys):
    assert main(["doctor"]) == 0
    report = capsys.readouterr().out
    assert all(word in report for word in ("PyTorch", "NVRTC", "GPU", "cache", "OK"))
    assert ("No kernel ran" in report) != HAS_GPU
    assert "both backends are found" in report


def test_doctor_fails_on_a_wrong_rewrite(capsys, monkeypatch):
    def forgets_the_residual(program):
        for norm in program.norms():
            norm.update_kwarg("residual", norm.kwargs["input"])

    wrong = phases.Phase("wrong", [forgets_the_residual], [])
    monkeypatch.setattr(phases, "PHASES", (*phases.PHASES, wrong))
    torch.compiler.reset()
    assert main(["doctor"]) == 1
    assert "small block:\nFAILED: the output is off" in capsys.readouterr().out


@pytest.mark.usefixtures("slightly_wrong")
def test_doctor_fails_on_a_wrong_result(capsys):
    assert main(["doctor"]) == 1
    assert "FAILED: the output is off" in capsys.readouterr().out


def test_default_bench_has_the_reference_case(capsys):
    assert main(["bench", "--baselines"]) == 0
    report = capsys.readouterr()
    assert "| ref-b1 " in report.out
    assert "[1/" in report.err
    assert ("no kernel was timed" in report.out) != HAS_GPU


def test_own_shape_and_json(tmp_path):
    path = tmp_path / "results.json"
    assert (
        main([*SMALL, "--mode", "forward", "train", "--baselines", "eager", "--json", str(path)])
        == 0
    )
    saved = json.loads(path.read_text())
    assert saved["format_version"] == 1
    assert saved["environment"]["kernels_timed"] == HAS_GPU
    assert [(r["mode"], r["case"]["layout"]) for r in saved["results"]] == [
        (mode, layout)
        for mode in ("forward", "train")
        for layout in ("contiguous", "channels_last")
    ]
    for result in saved["results"]:
        assert list(result["microseconds"]) == ["floor", "fused", "eager"]
        assert min(result["microseconds"].values()) > 0
        assert list(result["peak_bytes"]) == ["fused", "eager"] * HAS_GPU


@pytest.mark.usefixtures("slightly_wrong")
def test_bench_does_not_time_a_wrong_result(capsys):
    assert main(SMALL) == 1
    report = capsys.readouterr()
    assert "the output is off" in report.err
    assert "fused/floor" not in report.out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--shape", "2x0x4"], "positive sizes"),
        (["--shape", "2x30x4"], "divisible by num_groups"),
        (["--shape", "2x32x4", "--layout", "channels_last"], "4 or 5 dimensions"),
        (["--shape", f"2x32x{10**30}"], "too large"),
        (["--shape", "2x32x4", "--groups", str(10**30)], "divisible by num_groups"),
        (["--sweep", "--count", str(10**30)], "at most"),
        (["--groups", "4"], "go with --shape"),
        (["--seed", "4"], "go with --sweep"),
        (["--sweep", "--count", "-1"], "cannot be negative"),
        (["--case", "nothing"], "invalid choice"),
    ],
)
def test_bad_flags(capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *arguments])
    assert message in capsys.readouterr().err


def test_saved_results_are_never_overwritten(tmp_path, capsys):
    path = tmp_path / "results.json"
    path.write_text("precious")
    with pytest.raises(SystemExit, match="2"):
        main([*SMALL, "--json", str(path)])
    assert "exists" in capsys.readouterr().err
    assert path.read_text() == "precious"


def test_results_outlive_the_reader_of_the_output(tmp_path, monkeypatch):
    path, (read_end, write_end) = tmp_path / "results.json", os.pipe()
    os.close(read_end)
    with open(write_end, "w") as out, open(os.dup(write_end), "w") as errors:
        monkeypatch.setattr(sys, "stdout", out)
        monkeypatch.setattr(sys, "stderr", errors)
        status = main([*SMALL, "--baselines", "--json", str(path)])
        monkeypatch.undo()
    assert (status, len(json.loads(path.read_text())["results"])) == (0, 2)


@pytest.mark.parametrize("whole_saves", [0, 1])
def test_full_disk_leaves_no_half_file(tmp_path, monkeypatch, capsys, whole_saves):
    saves, write = itertools.count(), Path.write_bytes

    def write_until_full(path, content):
        if path.parent != tmp_path or next(saves) < whole_saves:
            return write(path, content)
        write(path, content[:100])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_until_full)
    assert main([*SMALL, "--baselines", "--json", str(tmp_path / "results.json")]) == 1
    printed = capsys.readouterr()
    assert "No space left" in printed.err
    assert "| channels_last |" in printed.out
    saved = [len(json.loads(path.read_text())["results"]) for path in tmp_path.iterdir()]
    assert saved == [1] * whole_saves


def test_default_baselines_need_no_compiler(monkeypatch, capsys):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    options = argparse.Namespace(baselines=None, sweep=False)
    assert command._chosen_baselines(options, on_gpu=True) == ("eager",)
    assert "needs a C compiler" in capsys.readouterr().err


def test_scorecard_is_whole():
    assert len(set(scorecard())) == 31


@pytest.mark.parametrize("wrong_channel", [0, 9])
def test_large_tensors_are_checked_in_pieces_that_miss_nothing(monkeypatch, wrong_channel):
    monkeypatch.setattr(accuracy, "_PIECE_ELEMENTS", 300)  # two of the five groups at a time
    input, gradient = torch.randn(2, 2, 10, 32)
    weight, bias = torch.randn(2, 10)
    assert accuracy.checked_error(input, 5, weight, bias, gradient) < 1e-5
    fault = 1 + 1e-4 * (torch.arange(10) == wrong_channel)[:, None]
    monkeypatch.setattr(accuracy, "group_norm_silu", lambda *a: group_norm_silu(*a) * fault)
    with pytest.raises(accuracy.WrongResultError):
        accuracy.checked_error(input, 5, weight, bias, gradient)


def test_no_clusters_is_planned_for_recorded_and_undone(device, monkeypatch, tmp_path):
    limits, sizes = devices.open_device(device).limits, []
    candidates = launcher.candidates
    monkeypatch.setattr(
        launcher, "candidates", lambda p, d: sizes.append(d.cluster_size) or candidates(p, d)
    )
    path = tmp_path / "results.json"
    assert main([*SMALL, "--baselines", "--no-clusters", "--json", str(path)]) == 0
    assert set(sizes) == {1}
    assert json.loads(path.read_text())["environment"]["no_clusters"] is True
    assert devices.open_device(device).limits == limits


@pytest.mark.parametrize("cores", [1, 2])
def test_precompiled_kernels_are_those_that_a_case_runs(device, launches, monkeypatch, cores):
    monkeypatch.setattr(precompile, "cores", lambda: cores)
    monkeypatch.setattr(precompile, "_PLANS_PER_PROCESS", 1)
    case = Case("small", (2, 16, 8, 8), 4, "float32", "channels_last")
    affine = [case.random_affine(device) for _ in range(2)]
    accuracy.checked_error(case.random_input(device), 4, *affine, case.random_input(device))
    limits, compiled = devices.open_device(device).limits, []
    monkeypatch.setattr(compiler, "nvrtc_version", lambda: (13, 0))
    monkeypatch.setattr(compiler, "binary_for", lambda variant, _: compiled.append(variant))
    precompile.kernels([(case, "forward"), (case, "train")], limits, 90)
    ran = {kernel.variant for plan in launches for kernel in launcher.kernel_launches(plan)}
    assert sorted(map(repr, compiled)) == sorted(map(repr, ran))


class EndsItsReader:
    def __reduce__(self):
        return os._exit, (1,)


def test_workers_that_die_only_cost_time(monkeypatch):
    monkeypatch.setattr(precompile, "cores", lambda: 2)
    monkeypatch.setattr(precompile, "_compile_share", EndsItsReader())
    monkeypatch.setattr(command, "measure", lambda *a, real=command.measure: real(*a[:2], [], a[3]))
    assert main([*SMALL, "--baselines", "compile"]) == 0
    assert not multiprocessing.active_children()
