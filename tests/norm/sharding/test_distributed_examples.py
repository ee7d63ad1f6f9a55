"""The examples of docs/distributed.md."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import torch

from hardware import HAS_GPU

EXAMPLES = Path(__file__).parents[3] / "examples"


def test_torchrun_example():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--run-path", "--start-method=fork"]  # imports PyTorch once, not three times
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    interface = "lo0" if sys.platform == "darwin" else "lo"
    result = subprocess.run(
        [*torchrun, *loopback, EXAMPLES / "sharded_frames.py"],
        env={**os.environ, "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": interface},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    assert "rank 0: 9 frames match" in result.stdout
    assert "rank 1: 8 frames match" in result.stdout


def test_host_tiles_example(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["host_tiles.py", "--size=250", "--rows=16"])
    if HAS_GPU:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    runpy.run_path(str(EXAMPLES / "host_tiles.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "matches the untiled result" in printed
    if HAS_GPU:
        _, tile, peak = map(int, re.findall(r"(\d+) bytes", printed))
        assert peak - before < 2 * tile + 2**20
