"""More elements than 32 bits count."""

import mmap

import pytest
import torch

from fused_groupnorm import add_group_norm, channel_rms_norm, group_norm_silu
from fused_groupnorm.norm.launching.arguments import packer
from fused_groupnorm.norm.launching.launcher import Launcher
from fused_groupnorm.norm.planner.plan import Strategy
from fused_groupnorm.norm.planner.problem import FLOAT, Problem
from fused_groupnorm.norm.planner.ranking import candidates

from checks import in_layout, make, results, unfused, unfused_rms
from hardware import GPUS
from simt import Simulator


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("samples", "groups", "elements"), [(1, 32, 2**32), (1, 1, 2**32), (601, 32, 2**31)]
)
def test_more_elements_than_32_bits_count(device, layout, samples, groups, elements):
    """Repeating a tensor along a spatial dimension repeats its output and its gradient."""
    if torch.cuda.get_device_properties(device).total_memory < 10 * elements:
        pytest.skip("needs more GPU memory")
    tile, weight, bias = make((samples, 128, 1, 1021), device, torch.bfloat16, layout)
    weight, bias, grad_tile = weight.float(), bias.float(), torch.randn_like(tile)
    repeats = elements // tile.numel() + 2
    input, grad_output = (
        in_layout(t.expand(-1, -1, repeats, -1), layout) for t in (tile, grad_tile)
    )
    ours = results(group_norm_silu, input, groups, weight, bias, grad_output)
    del input, grad_output

    exact = results(unfused, tile, groups, weight, bias, grad_tile, torch.float64)
    for value, truth in zip(ours[:2], exact, strict=False):
        for extreme in (value.amin(2, keepdim=True), value.amax(2, keepdim=True)):
            torch.testing.assert_close(extreme.double(), truth, rtol=2**-8, atol=1e-5)
    for value, truth in zip(ours[2:], exact[2:], strict=True):
        assert (value / repeats - truth).norm() <= 1e-5 * truth.norm()
    del ours, value
    torch.cuda.empty_cache()


@pytest.mark.gpu
@pytest.mark.parametrize("norm", ["rms", "group"])
def test_neighbours_past_32_bits(device, layout, norm):
    if torch.cuda.get_device_properties(device).total_memory < 60e9:
        pytest.skip("needs more GPU memory")
    tile, weight, bias = make((1, 128, 1, 1024), device, torch.bfloat16, layout)
    input = in_layout(tile.expand(-1, -1, 2**15 + 2, -1), layout)
    options, exact = (
        {"activation": "silu", "pad": (0, 8)},
        [t.double() for t in (tile, weight, bias)],
    )
    if norm == "rms":
        output = channel_rms_norm(input, weight, bias, **options)
        expected = unfused_rms(*exact, activation="silu")
    else:
        output = add_group_norm(input, input, 32, weight, bias, **options)[0]
        expected = unfused(2 * exact[0], 32, *exact[1:])
    expected = torch.nn.functional.pad(expected, options["pad"])
    for extreme in (output.amin(2, keepdim=True), output.amax(2, keepdim=True)):
        torch.testing.assert_close(extreme.double(), expected, rtol=2**-8, atol=1e-5)
    del input, output
    torch.cuda.empty_cache()


@pytest.mark.simulator
def test_last_sample_past_32_bit_offsets(layout):
    """Simulates that sample alone, so the rest of the memory is never touched."""
    sample, weight, bias = make((1, 8, 1021), "cpu")
    samples, last = 2**32 // sample.numel() + 2, layout == "channels_last"
    problem = Problem(samples, 8, 1021, 2, last, FLOAT, FLOAT, FLOAT)
    plan = next(p for p in candidates(problem, GPUS["H100"]) if p.strategy is Strategy.BLOCK)
    no_reserve = mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000)
    input, output = (
        torch.frombuffer(mmap.mmap(-1, 4 * problem.elements, no_reserve), dtype=torch.float32)
        for _ in range(2)
    )

    def last_sample(flat):
        strides = in_layout(sample, layout).stride()
        return flat.as_strided(sample.shape, strides, problem.elements - sample.numel())

    last_sample(input).copy_(sample)
    addresses = [tensor.data_ptr() for tensor in (output, input, weight, bias)]
    launcher = Launcher(plan, Simulator(GPUS["H100"], last_blocks=plan.group_sets), {})
    launcher.run(packer("eps", "output", "input", "weight", "bias"), [1e-5, *addresses])
    torch.testing.assert_close(last_sample(output), unfused(sample, 2, weight, bias))
