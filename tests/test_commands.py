"""`bench` and `doctor`."""

import json

import pytest

from fused_groupnorm import accuracy, group_norm_silu
from fused_groupnorm.__main__ import main
from fused_groupnorm.bench.cases import scorecard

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
        (["--groups", "4"], "go with --shape"),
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


def test_scorecard_is_whole():
    assert len(set(scorecard())) == 31
