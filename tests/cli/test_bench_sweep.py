"""`bench --sweep`: what it draws, and what it finds."""

import json
import math

import torch

from fused_groupnorm.__main__ import main
from fused_groupnorm.cli.bench import cliffs, command
from fused_groupnorm.cli.bench.cases import LAYOUTS, model_shapes
from fused_groupnorm.cli.bench.measure import Result
from fused_groupnorm.cli.bench.sweep import Sweep, draw_sweep

SWEEP = draw_sweep(300, 0)


def summary(fused):
    times = {case: {"floor": case.bytes, "fused": fused(case)} for case in SWEEP.cases}
    results = [
        Result(case, "forward", 0.0, {**time, "eager": 5 * case.bytes}, {})
        for case, time in times.items()
    ]
    return cliffs.summary(results, SWEEP)


def counts(text):
    return [int(line.split(": ")[1].split()[0]) for line in text.splitlines() if "(worst" in line]


def test_cases_follow_from_the_seed():
    assert draw_sweep(300, 0) == SWEEP
    assert draw_sweep(300, 1).cases != SWEEP.cases


def test_cases_are_varied():
    assert set(model_shapes()) <= {(case.shape, case.groups) for case in SWEEP.cases}
    drawn = set(SWEEP.cases) - set(draw_sweep(0, 0).cases)
    assert len(drawn) >= 300
    assert all(case.shape[1] % case.groups == 0 for case in drawn)
    assert {len(case.shape) for case in drawn} == {3, 4, 5}
    assert {case.dtype for case in drawn} == {"float16", "bfloat16", "float32"}
    assert {case.layout for case in drawn} == set(LAYOUTS)
    assert {1, 512} <= {case.shape[0] for case in drawn}
    assert any(case.groups == 1 for case in drawn)
    assert any(case.groups == case.shape[1] for case in drawn)


def test_instance_norms_of_nnunet_are_swept_in_both_layouts():
    for shape in [(2, 32, 128, 128, 128), (2, 320, 4, 4, 4)]:
        layouts = {c.layout for c in SWEEP.cases if (c.shape, c.groups) == (shape, shape[1])}
        assert layouts == set(LAYOUTS)


def test_pairs_are_what_they_claim():
    assert min(len(SWEEP.odd_and_aligned), len(SWEEP.tenfold_and_base)) > 20
    for odd, aligned in SWEEP.odd_and_aligned:
        assert math.prod(odd.shape[2:]) % 2 == 1
        assert math.prod(aligned.shape[2:]) % 8 == 0
        assert 0.9 < odd.bytes / aligned.bytes < 1.1
    for tenfold, base in SWEEP.tenfold_and_base:
        assert tenfold.bytes == 10 * base.bytes >= 200e6


def test_each_kind_of_cliff_is_counted_and_listed():
    assert counts(summary(lambda case: case.bytes)) == [0, 0, 0, 0]
    tiny, huge = SWEEP.cases[0], SWEEP.cases[-1]
    odd, tenfold = SWEEP.odd_and_aligned[0][0], SWEEP.tenfold_and_base[0][0]
    for slow, factor, expected in [
        (tiny, 6, [1, 0, 0, 0]),
        (huge, 2.1, [0, 1, 0, 0]),
        (odd, 1.16, [0, 0, 1, 0]),
        (tenfold, 1.21, [0, 0, 0, 1]),
    ]:
        text = summary(lambda case, s=slow, f=factor: case.bytes * (f if case == s else 1))
        assert counts(text) == expected
        assert text.count(f"| {slow.name} ") == 2  # among the worst, and in its own list


def test_command(monkeypatch, tmp_path, capsys):
    cases = SWEEP.cases[:2]
    monkeypatch.setattr(command, "draw_sweep", lambda *drawn: Sweep(*drawn, cases, [], []))
    path = tmp_path / "sweep.json"
    flags = ["--sweep", "--count", "7", "--seed", "3", "--mode", "forward", "train"]
    assert main(["bench", *flags, "--json", str(path)]) == 0
    assert capsys.readouterr().out.count("Slower than eager: ") == 2
    saved = json.loads(path.read_text())
    assert saved["environment"]["sweep"] == {"count": 7, "seed": 3}
    assert [list(r["microseconds"]) for r in saved["results"]] == [["floor", "fused", "eager"]] * 4


def test_rotated_inputs_are_like_separate_tensors():
    odd = next(case for case, _ in SWEEP.odd_and_aligned if case.layout == "channels_last")
    first, second = odd.random_inputs(2, torch.device("cpu"))
    assert first.stride() == second.stride() == odd.random_input(torch.device("cpu")).stride()
    assert (second.data_ptr() - first.data_ptr()) % 512 == 0
    assert second.data_ptr() - first.data_ptr() >= odd.bytes
    assert not torch.equal(first, second)
