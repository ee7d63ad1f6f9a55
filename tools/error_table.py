"""Prints our errors beside PyTorch's, against float64, for docs/accuracy.md. Needs a GPU."""

import os

import torch

from fused_groupnorm import group_norm_silu
from fused_groupnorm.cli.bench.measure import eager

SHAPE, GROUPS = (2, 320, 64, 64), 32
INPUTS = [
    (torch.float32, 0, 1),
    (torch.float32, 100, 0.01),
    (torch.float32, 1e4, 1),
    (torch.bfloat16, 0, 1),
    (torch.bfloat16, 100, 1),
    (torch.float16, 0, 1),
]


def results(function, tensors, dtype):
    input, weight, bias, grad_output = (t.detach().to(dtype).requires_grad_() for t in tensors)
    output = function(input, GROUPS, weight, bias)
    return output.detach(), *torch.autograd.grad(output, (input, weight), grad_output)


def main():
    os.environ["FUSED_GROUPNORM_STRICT"] = "1"
    torch.manual_seed(0)
    print(torch.cuda.get_device_name(), "PyTorch", torch.__version__)
    print("\n| dtype | Input | Output | Input gradient | Weight gradient |\n|---|---|---|---|---|")
    for dtype, mean, deviation in INPUTS:
        input, grad_output = torch.randn(2, *SHAPE, device="cuda")
        weight, bias = torch.randn(2, SHAPE[1], device="cuda")
        tensors = [t.to(dtype) for t in (mean + deviation * input, weight, bias, grad_output)]
        exact = results(eager, tensors, torch.float64)
        sides = [results(function, tensors, dtype) for function in (group_norm_silu, eager)]
        cells = [
            " / ".join(f"{(value - truth).norm() / truth.norm():.1e}" for value in values)
            for truth, *values in zip(exact, *sides, strict=True)
        ]
        name = str(dtype).removeprefix("torch.")
        print(f"| {name} | `{mean:g} + {deviation:g} * randn` | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
