"""Long runs on a GPU. They are left out unless asked for: `pytest -m stress -n 16`."""

import faulthandler
import math
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from fused_groupnorm import group_norm, group_norm_silu

from checks import (
    ACTIVATIONS,
    check,
    check_general,
    check_neighbours,
    check_rms,
    in_layout,
    make,
    results,
)
from ways import WAYS, way_of

pytestmark = [pytest.mark.stress, pytest.mark.gpu]

# The calls of one family share their compile-time choices. Otherwise compiling would take most of
# the time.
FAMILIES, CALLS = 48, 105
VALUES = [
    torch.randn,
    torch.rand,
    lambda shape: 100 + torch.randn(shape),
    lambda shape: 1e-3 * torch.randn(shape),
    lambda shape: 3e3 * torch.randn(shape),
    lambda shape: torch.randn(shape).exp().square().clamp(max=6e4),  # heavy tails
    lambda shape: torch.randn(shape) + 5 * torch.randn(*shape[:2], *[1] * (len(shape) - 2)),
    lambda shape: torch.randn(shape) * (torch.rand(shape) < 0.5),
]


def random_shape(rng, per_groups):
    """A shape and a group count, large enough that no gradient is mere cancellation error."""
    while True:
        groups, per_group = rng.choice([1, 2, 3, 8, 32, 32, 50]), rng.choice(per_groups)
        rank = rng.choice([2, 3, 4, 4, 4, 4, 5, 5, 6])
        side = (2 ** rng.uniform(1, 16)) ** (1 / max(rank - 2, 1))
        sides = [max(round(side * rng.uniform(0.5, 1.5)), 1) for _ in range(rank - 2)]
        if rng.random() < 0.5:
            sides[-1:] = [max(side // 8, 1) * 8 for side in sides[-1:]]
        shape = (round(2 ** rng.uniform(0, 2.6) ** 2), groups * per_group, *sides)
        most = 2**23 if rng.random() < 0.1 else 2**20
        if shape[1] >= 8 and per_group * math.prod(sides) >= 16 and math.prod(shape) < most:
            return shape, groups


def random_strides(rng, tensor, offset):
    """A copy that is dense in either layout and `offset` elements into a buffer, or is a slice."""
    if tensor.dim() > 1:
        tensor = in_layout(tensor, rng.choice(["contiguous", "channels_last"]))
    if rng.random() < 0.15:
        dim = rng.randrange(tensor.dim())
        return torch.cat([tensor, tensor], dim).narrow(dim, 0, tensor.shape[dim])
    buffer = tensor.new_empty(tensor.numel() + offset)
    return buffer.as_strided(tensor.shape, tensor.stride(), offset).copy_(tensor)


def random_calls(family, device, count):
    rng = random.Random(family)
    dtype = [torch.bfloat16, torch.float16, torch.float32, torch.bfloat16, torch.float64][
        family % 5
    ]
    activation = list(ACTIVATIONS)[family % len(ACTIVATIONS)]
    small_dtype = rng.choice([dtype, torch.promote_types(dtype, torch.float32)])
    out_dtype = rng.choice([None, None, small_dtype])
    terms = rng.choice([[], [], ["add"], ["scale", "shift"], ["add", "scale", "shift"]])
    offset = rng.choice([0, 0, 0, 1, 2, 4])
    per_groups = [*rng.sample([1, 2, 3, 4, 8, 10, 16, 30, 64, 320], 2), 40]

    for _ in range(count):
        shape, groups = random_shape(rng, per_groups)
        values = rng.choice(VALUES)(shape).to(device, dtype)
        tensors = {"input": random_strides(rng, values, offset)}
        small = {name: shape[1:2] for name in ("weight", "bias") if rng.random() < 0.85}
        term_shape = (rng.choice([1, shape[0]]), shape[1], *[1] * (len(shape) - 2))
        for name, size in (small | dict.fromkeys(terms, term_shape)).items():
            values = torch.randn(size).to(device, small_dtype)
            tensors[name] = random_strides(rng, values, rng.randrange(4))
        frozen = {name for name in tensors if name != "input" and rng.random() < 0.2}
        if groups == shape[1]:
            frozen.add("add")  # its gradient is zero
        if 2 * groups == shape[1] and (dtype == torch.float64 or tensors["input"].std() < 0.01):
            frozen.add("add")  # it can be so near zero that PyTorch's own error is over the limit
        yield groups, activation, {"frozen": frozen, "out_dtype": out_dtype, **tensors}


@pytest.mark.parametrize("family", range(FAMILIES))
def test_random_calls(device, launches, family):
    mismatches = []
    for number, (groups, activation, keywords) in enumerate(random_calls(family, device, CALLS)):
        try:
            check_general(groups, activation, **keywords)
        except AssertionError as error:
            mismatches.append((number, keywords["input"].shape, groups, str(error)[:60]))
    assert mismatches == []
    assert len(launches) == 2 * CALLS


@pytest.mark.parametrize("family", range(24))
def test_random_calls_with_neighbours(device, launches, family):
    rng, mismatches, count = random.Random(family), [], 20
    is_rms = family % 3 == 0
    full = rng.choice(
        [["residual"], ["residual"], [], *[["shift"], ["scale", "shift"]] * (not is_rms)]
    )
    mode = rng.choice([None, "constant", "replicate", "reflect"])
    for number, (groups, activation, given) in enumerate(random_calls(family, device, count)):
        input = given["input"]
        given = {name: value for name, value in given.items() if name not in ("scale", "shift")}
        given |= {name: random_strides(rng, torch.randn_like(input), 0) for name in full}
        if mode and 3 <= input.dim() <= 5:
            sides = [side for side in reversed(input.shape[2:]) for _ in range(2)]
            given |= {"pad": tuple(rng.randrange(min(side, 3)) for side in sides), "pad_mode": mode}
        try:
            if is_rms:
                check_rms(activation, clamp=family % 2 == 0, **given)
            else:
                check_neighbours(groups, activation, **given)
        except AssertionError as error:
            mismatches.append((number, input.shape, groups, str(error)[:60]))
    assert mismatches == []
    assert len(launches) == 2 * count


@pytest.mark.parametrize("way", ["registers-grid", "registers-lagged", "ring-grid"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("per_group", [1, 4, 16])
def test_many_kernels_that_poll(device, force, way, layout, dtype, per_group):
    """A miscompiled polling loop shows in only a few variants, and only on a GPU."""
    input, weight, bias = make((2, 16 * per_group, 64 // per_group, 24), device, dtype, layout)
    for _ in range(12):
        force(WAYS[way], lambda plan: plan.team_size > 1)
        check(input, 16, weight, bias)


def host_and_gpu_bytes():
    torch._C._cuda_clearCublasWorkspaces()  # 32 MB for each pairing of a thread with a stream
    resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
    return resident_pages * 4096, torch.cuda.memory_allocated()


def test_threads_on_streams_beside_matrix_products(device, launches, monkeypatch):
    shapes = [(16, 64, 16, 16), (2, 320, 64, 64), (2, 64, 200, 200), (4, 32, 512, 512)]
    work = []
    for shape, layout in zip(shapes * 2, 4 * ["contiguous"] + 4 * ["channels_last"], strict=True):
        input, weight, bias = make(shape, device, torch.bfloat16, layout)
        arguments = input, 8, weight, bias, torch.randn_like(input)
        work.append((arguments, results(group_norm_silu, *arguments)))
    assert len(set(map(way_of, launches))) >= 3
    monkeypatch.undo()  # otherwise the growing record of launches would look like a leak
    matrix = torch.randn(8192, 8192, device=device, dtype=torch.bfloat16)
    streams = [torch.cuda.Stream() for _ in range(4)]
    torch.cuda.synchronize()

    def repeat(stream, calls):
        with torch.cuda.stream(stream):
            differs = torch.zeros((), dtype=torch.bool, device=device)
            for call in range(calls):
                arguments, expected = work[call % len(work)]
                if call % 101 == 0:
                    matrix @ matrix
                    outcome = results(group_norm_silu, *arguments)
                else:
                    outcome = [group_norm_silu(*arguments[:4])]
                for ours, wanted in zip(outcome, expected, strict=False):
                    differs |= (ours != wanted).any()
            return bool(differs)

    faulthandler.dump_traceback_later(300, exit=True)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert not any(pool.map(repeat, streams, [2_500] * 4))
            host_before, gpu_before = host_and_gpu_bytes()
            assert not any(pool.map(repeat, streams, [22_500] * 4))
            host, gpu = host_and_gpu_bytes()
            assert host - host_before < 8e6  # a leak of 90 bytes per call would fail this
            assert gpu == gpu_before
    finally:
        faulthandler.cancel_dump_traceback_later()


def test_call_after_running_out_of_memory(device):
    input, weight, bias = make((2, 32, 64, 64), device)
    expected = group_norm(input, 4, weight, bias)
    with pytest.raises(torch.OutOfMemoryError):
        group_norm(input[:1].expand(2**22, -1, -1, -1), 4, weight, bias)
    assert torch.equal(group_norm(input, 4, weight, bias), expected)
