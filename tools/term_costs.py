"""Measures what add, scale and shift cost on the scorecard, against the plain call. Needs a GPU."""

import functools
import math
import os
import statistics
from concurrent.futures import ThreadPoolExecutor

import torch

from fused_groupnorm import explain, group_norm
from fused_groupnorm.cli.bench.cases import scorecard
from fused_groupnorm.cli.bench.timing import device_microseconds

CUDA = torch.device("cuda", 0)
OPTIONS = [(), ("add",), ("scale", "shift"), ("add", "scale", "shift")]


def small_operands(case, names):
    """The terms are strided parts of one embedding for each sample."""
    shape = (case.shape[0], 3 * case.shape[1], *[1] * (len(case.shape) - 2))
    parts = torch.randn(shape, dtype=case.torch_dtype, device=CUDA).chunk(3, 1)
    tensors = {"weight": case.random_affine(CUDA), "bias": case.random_affine(CUDA)}
    tensors.update(zip(names, parts, strict=False))
    return {name: tensor.requires_grad_() for name, tensor in tensors.items()}


def microseconds(case, inputs, names, training):
    small = small_operands(case, names)

    def step(input, grad_output):
        with torch.set_grad_enabled(training):
            output = group_norm(input, case.groups, activation="silu", **small)
        if training:
            return output.detach(), torch.autograd.grad(
                output, [input, *small.values()], grad_output
            )
        return output

    return device_microseconds([functools.partial(step, *pair) for pair in inputs])


def compile_kernels(case):
    input = case.random_input(CUDA).requires_grad_()
    for names in OPTIONS:
        explain(input, case.groups, **small_operands(case, names))


def main():
    os.environ["FUSED_GROUPNORM_STRICT"] = "1"
    print(torch.cuda.get_device_name(), "PyTorch", torch.__version__)
    with ThreadPoolExecutor() as pool:
        list(pool.map(compile_kernels, scorecard()))
    torch.cuda.set_stream(torch.cuda.Stream())
    columns = {}
    for case in scorecard():
        copies = range(min(max(math.ceil(200e6 / case.bytes), 2), 100))
        inputs = [
            (case.random_input(CUDA).requires_grad_(), case.random_input(CUDA)) for _ in copies
        ]
        line = f"{case.name:11} {case.layout:14}"
        for mode in ("forward", "train"):
            plain, *others = (microseconds(case, inputs, o, mode == "train") for o in OPTIONS)
            line += f" {mode} {plain:6.1f} us"
            for names, time in zip(OPTIONS[1:], others, strict=True):
                columns.setdefault((mode, *names), []).append(time / plain)
                line += f" {time / plain:.2f}"
        print(line, flush=True)
    for title, ratios in columns.items():
        print(*title, f"mean {statistics.geometric_mean(ratios):.2f}, worst {max(ratios):.2f}")


if __name__ == "__main__":
    main()
