"""The model benchmark and the DDPM example, at toy size."""

import importlib
import json
import multiprocessing.dummy
from pathlib import Path

import pytest

import tiny_diffusers as tiny
from tiny_diffusers import diffusers

ROOT = Path(__file__).parents[2]
TINY = ["--tiny", "--seconds", "0", "--rounds", "1"]


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools")
    return importlib.import_module("model_bench")


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module("ddpm_cifar10")


def test_bench_runs_every_workload(bench, capsys):
    assert bench.main([*TINY, "--formats", "channels_last"]) == 0
    printed = capsys.readouterr().out
    assert all(f"| {name} | fused | channels_last |" in printed for name in bench.WORKLOADS)


def test_bench_compiles_in_a_worker(bench, capfd, monkeypatch):
    # A thread, since a new process would spend far longer on its imports than on the test.
    monkeypatch.setattr(multiprocessing, "get_context", lambda _: multiprocessing.dummy)
    choice = ["--workloads", "vae", "--sides", "fused+compile", "--formats", "contiguous"]
    assert bench.main([*TINY, *choice, "--profile", "2", "--rounds", "2"]) == 0
    printed = capfd.readouterr().out
    assert "| vae | fused+compile | contiguous |" in printed
    assert "ms in all kernels" in printed


def test_bench_notices_a_wrong_result(bench, capsys, monkeypatch):
    monkeypatch.setattr(
        "fused_groupnorm.integrations.norm.group_norm", lambda input, *_, **__: input
    )
    assert bench.main([*TINY, "--workloads", "vae"]) == 1
    assert "FAILED: vae fused channels_last" in capsys.readouterr().out


def test_example(example, tmp_path, capsys):
    model, output = tmp_path / "model", tmp_path / "output"
    diffusers.DDPMPipeline(tiny.unet()[0], diffusers.DDPMScheduler()).save_pretrained(model)
    arguments = ["--model", str(model), "--output", str(output), "--images", "3", "--steps", "2"]
    example.main(arguments)
    written = {path.name: path.read_bytes() for path in output.iterdir()}
    assert set(written) == set(example.FILES)
    assert json.loads(written["timings.json"])["mean_difference"] < 1e-2
    assert "silu in ResnetBlock2D" in capsys.readouterr().out

    with pytest.raises(SystemExit):
        example.main(arguments)
    assert "exists already" in capsys.readouterr().err
    assert written == {path.name: path.read_bytes() for path in output.iterdir()}
