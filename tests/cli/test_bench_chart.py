"""`bench --chart`."""

import json
import sys

import pytest

from fused_groupnorm.__main__ import main

matplotlib = pytest.importorskip("matplotlib")


def result(name, layout, fused):
    case = {"name": name, "shape": [1, 4, 2, 2], "groups": 2, "dtype": "float32", "layout": layout}
    times = {"floor": 2.0, "fused": 2 * fused, "eager": 24.6, "compile": 6.5}
    return {"case": case, "mode": "forward", "error": 0, "microseconds": times, "peak_bytes": {}}


SAVED = {
    "format_version": 1,
    "environment": {"torch": "2.99", "device": "Some GPU", "kernels_timed": True},
    "results": [
        result("a", "contiguous", 1),
        result("b", "contiguous", 4),
        result("a", "channels_last", 1.5),
    ],
}


def damaged(**fields):
    return {**SAVED, "results": [{**SAVED["results"][0], **fields}, *SAVED["results"][1:]]}


@pytest.fixture
def draw(tmp_path):
    def draw(name, *flags, saved=SAVED, encoding="utf-8"):
        (tmp_path / "results.json").write_text(json.dumps(saved), encoding)
        main(["bench", "--chart", str(tmp_path / "results.json"), str(tmp_path / name), *flags])
        return (tmp_path / name).read_bytes()

    return draw


def test_shows_the_means_the_card_and_the_version(draw):
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        text = draw("chart.svg").decode()
    for words in (">2.00<", ">1.50<", ">3.25<", ">12.3<", "Some GPU, PyTorch 2.99", "3 cases"):
        assert words in text
    assert draw("chart.png").startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "saved", "message"),
    [
        (["chart.jpg"], SAVED, ".svg or .png"),
        (["chart.svg", "--mode", "train"], SAVED, "no other flag"),
        (["nowhere/chart.svg"], SAVED, "cannot create"),
        (["chart.svg"], [], "does not hold results"),
        (["chart.svg"], {**SAVED, "format_version": 2}, "format_version"),
        (["chart.svg"], {**SAVED, "results": []}, "empty"),
        (["chart.svg"], {**SAVED, "environment": {}}, "'device' is missing"),
        (["chart.svg"], {**SAVED, "environment": {"device": None}}, "its device is None"),
        (["chart.svg"], damaged(case={**SAVED["results"][0]["case"], "layout": 3}), "layout"),
        (["chart.svg"], damaged(case={**SAVED["results"][0]["case"], "name": []}), "not hold"),
        (["chart.svg"], damaged(microseconds=["floor", "fused"]), "lacks the floor"),
        (["chart.svg"], damaged(microseconds={"floor": 1, "fused": 1}), "same baselines"),
        *(
            (["chart.svg"], damaged(microseconds={"floor": 1, "fused": time}), "fused time of a")
            for time in (float("nan"), float("inf"), -1, 0, "1", None, 10**400)
        ),
    ],
)
def test_bad_input(draw, capsys, tmp_path, arguments, saved, message):
    with pytest.raises(SystemExit, match="2"):
        draw(*arguments, saved=saved)
    assert message in capsys.readouterr().err
    assert not list(tmp_path.glob("chart*"))


def test_never_overwrites(draw, capsys, tmp_path):
    (tmp_path / "chart.svg").write_text("precious")
    with pytest.raises(SystemExit, match="2"):
        draw("chart.svg")
    assert "exists" in capsys.readouterr().err
    assert (tmp_path / "chart.svg").read_text() == "precious"


def test_without_matplotlib(draw, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(SystemExit, match="2"):
        draw("chart.svg")
    assert "pip install matplotlib" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_results_saved_by_an_editor(draw, encoding):
    assert draw("other.png", encoding=encoding) == draw("chart.png")
