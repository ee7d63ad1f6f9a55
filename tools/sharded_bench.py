"""Times one rank's kernels of the sharded forward, without the collective. Needs a GPU.

It prints CSV, with times in microseconds.
"""

import csv
import functools
import os
import sys

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_groupnorm.cli.bench.cases import Case, scorecard
from fused_groupnorm.cli.bench.timing import device_microseconds
from fused_groupnorm.norm.sharding.shard import ShardCall
from fused_groupnorm.norm.spec.activations import Activation
from fused_groupnorm.norm.spec.operands import Operands

CASES = ("vae-top", "video-vae")
COPIES = 2  # each is several times the largest L2
RANKS = 8  # whose moments the second kernel merges
EPS = 1e-5


def measure(case: Case, device: torch.device) -> dict[str, float]:
    inputs = [case.random_input(device) for _ in range(COPIES)]
    weight, bias = case.random_affine(device), case.random_affine(device)

    def shard_of(input: Tensor) -> ShardCall:
        return ShardCall(
            Operands(input, weight, bias), case.groups, Activation("silu"), input.dtype
        )

    # As if every rank held the same slice, which leaves its result as it would be alone.
    stacks = [shard_of(input).moments().repeat(RANKS, 1, 1, 1) for input in inputs]
    exact = F.group_norm(
        inputs[0].contiguous().double(), case.groups, weight.double(), bias.double(), EPS
    )
    exact = F.silu(exact, inplace=True)
    output, _ = shard_of(inputs[0]).forward(stacks[0], EPS)
    if not (output - exact).norm() <= 1.1 * (exact.to(output.dtype) - exact).norm():
        sys.exit(f"{case.name} {case.layout}: wrong result")

    def time(work) -> float:
        pairs = zip(inputs, stacks, strict=True)
        return device_microseconds([functools.partial(work, *pair) for pair in pairs])

    return {
        "floor": min(time(lambda x, _: x.clone()), time(lambda x, _: -x)),
        "moments": time(lambda x, _: shard_of(x).moments()),
        "apply": time(lambda x, stack: shard_of(x).forward(stack, EPS)),
        "both": time(lambda x, stack: (shard_of(x).moments(), shard_of(x).forward(stack, EPS))),
    }


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("This needs an NVIDIA GPU")
    os.environ["FUSED_GROUPNORM_STRICT"] = "1"
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(
        ["Case", "Layout", "Floor", "Moments", "Apply", "Both", "Both / floor", "device", "torch"]
    )
    with torch.cuda.stream(torch.cuda.Stream()):  # the default stream cannot capture
        for case in scorecard():
            if case.name in CASES:
                times = measure(case, torch.device("cuda", torch.cuda.current_device()))
                cells = [f"{time:.1f}" for time in times.values()]
                cells += f"{times['both'] / times['floor']:.2f}", torch.cuda.get_device_name()
                writer.writerow([case.name, case.layout, *cells, torch.__version__])


if __name__ == "__main__":
    main()
