"""The model benchmark and the DDPM example, at toy size."""

import csv
import importlib
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import model_bench
import tiny_diffusers as tiny
import workloads
from graphs import any_kernel, fresh_dynamo  # noqa: F401
from tiny_diffusers import diffusers

ROOT = Path(__file__).parents[2]


@pytest.fixture
def bench(monkeypatch, any_kernel):  # noqa: F811
    toy = workloads.Workload(lambda: workloads.FluxResidual(32, 64), ((2, 32, 8, 8),), trains=True)
    monkeypatch.setattr(model_bench, "WORKLOADS", {"toy": toy})
    # A thread, since a new process would spend far longer on its imports than on the test.
    monkeypatch.setattr(model_bench, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    monkeypatch.setattr(model_bench.os, "environ", dict(model_bench.os.environ))
    model_bench._worker.cache_clear()
    return lambda *arguments: model_bench.main(["--seconds", "0", "--rounds", "1", *arguments])


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module("ddpm_cifar10")


@pytest.mark.models
@pytest.mark.parametrize("workload", workloads.WORKLOADS.values(), ids=workloads.WORKLOADS)
def test_workload_fits_its_inputs(workload):
    model, step = workload._replace(has_float32_weights=False).build(torch.device("meta"))
    assert step(model).shape[0] == workload.inputs[0][0]
    assert any(p.grad is not None for p in model.parameters()) == workload.trains


def test_bench_saves_each_side_and_overwrites_nothing(bench, tmp_path):
    results = tmp_path / "results.csv"
    assert bench("--sides", "fuse", "graph", "--csv", str(results)) == 0
    saved = results.read_text()
    rows = list(csv.DictReader(saved.splitlines()))
    counts = [(row["side"], row["norms"], row["activations"]) for row in rows]
    assert counts == [("stock", "0", "0"), ("fuse", "2", "0"), ("graph", "2", "2")]
    assert all(float(row["ms"]) > 0 and 1e-4 < float(row["error"]) < 0.05 for row in rows)
    with pytest.raises(SystemExit):
        bench("--csv", str(results))
    assert results.read_text() == saved


def test_bench_leaves_our_backend_out_where_a_graph_breaks():
    options = SimpleNamespace(sides=["Inductor", "graph and Inductor"])
    names = [[s.name for s in model_bench.sides_of(n, options)] for n in ("sd-vae", "wan-vae")]
    assert names == [options.sides, ["Inductor"]]


def test_bench_notices_a_wrong_result(bench, capsys, monkeypatch):
    monkeypatch.setattr(
        "fused_groupnorm.integrations.norm.group_norm", lambda input, *_, **__: 3 * input
    )
    assert bench("--sides", "fuse") == 1
    assert "FAILED: toy" in capsys.readouterr().out


@pytest.mark.usefixtures("any_kernel")
def test_example(example, tmp_path, capsys):
    model, output = tmp_path / "model", tmp_path / "output"
    diffusers.DDPMPipeline(tiny.unet()[0], diffusers.DDPMScheduler()).save_pretrained(model)
    arguments = ["--model", str(model), "--output", str(output), "--images", "3", "--steps", "2"]
    example.main(arguments)
    written = {path.name: path.read_bytes() for path in output.iterdir()}
    assert set(written) == set(example.FILES)
    assert json.loads(written["timings.json"])["mean_difference"] < 1e-2
    assert "silu; with the bias or embedding before it" in capsys.readouterr().out

    with pytest.raises(SystemExit):
        example.main(arguments)
    assert "exists already" in capsys.readouterr().err
    assert written == {path.name: path.read_bytes() for path in output.iterdir()}
