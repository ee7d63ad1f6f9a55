"""Prints our errors beside PyTorch's, against float64, as CSV. Needs a GPU."""

import csv
import os
import sys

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
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(
        ["dtype", "Input", "Output", "Input gradient", "Weight gradient", "device", "torch"]
    )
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
        values = f"`{mean:g} + {deviation:g} * randn`"
        writer.writerow([name, values, *cells, torch.cuda.get_device_name(), torch.__version__])


if __name__ == "__main__":
    main()
