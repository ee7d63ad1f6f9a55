"""Measures what a call costs the host, on the reference case. Needs a GPU."""

import os
import subprocess
import sys
import tempfile

import torch
from torch import nn

from fused_groupnorm import GroupNormSiLU, group_norm_silu
from fused_groupnorm.cli.bench.measure import eager
from fused_groupnorm.cli.bench.timing import wall_microseconds

FIRST_CALL = """
import time, torch, fused_groupnorm
x = torch.randn(1, 256, 24, 24, device="cuda")
weight, bias = torch.randn(2, 256, device="cuda")
torch.cuda.synchronize()
start = time.perf_counter()
fused_groupnorm.group_norm_silu(x, 32, weight, bias)
torch.cuda.synchronize()
print(f"{(time.perf_counter() - start) * 1000:.0f} ms")
"""


def compare(title, fused, stock, repeats):
    rounds = [[wall_microseconds([work] * repeats) for work in (fused, stock)] for _ in range(3)]
    ours, theirs = (sorted(times)[1] for times in zip(*rounds, strict=True))
    print(f"{title}: fused {ours:.1f} us, eager {theirs:.1f} us, {theirs / ours:.2f} times faster")


def main():
    os.environ["FUSED_GROUPNORM_STRICT"] = "1"
    print(torch.cuda.get_device_name(), "PyTorch", torch.__version__)
    x = torch.randn(1, 256, 24, 24, device="cuda")
    weight, bias = torch.randn(2, 256, device="cuda")
    compare(
        "One call",
        lambda: group_norm_silu(x, 32, weight, bias),
        lambda: eager(x, 32, weight, bias),
        1000,
    )

    def training_step(make_layers):
        chain = nn.Sequential(*(layer for _ in range(20) for layer in make_layers())).cuda()
        leaves = [x.detach().requires_grad_(), *chain.parameters()]
        return lambda: torch.autograd.grad(chain(leaves[0]), leaves, x)

    compare(
        "20 layers, forward plus backward",
        training_step(lambda: [GroupNormSiLU(32, 256)]),
        training_step(lambda: [nn.GroupNorm(32, 256), nn.SiLU()]),
        10,
    )

    with tempfile.TemporaryDirectory() as folder:
        environment = {**os.environ, "FUSED_GROUPNORM_CACHE_DIR": folder, "CUDA_CACHE_DISABLE": "1"}
        for state in ("cold", "warm"):
            print(f"First call, {state} cache:", end=" ", flush=True)
            subprocess.run([sys.executable, "-c", FIRST_CALL], env=environment, check=True)


if __name__ == "__main__":
    main()
