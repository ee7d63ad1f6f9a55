"""The convolution's and the softmax's builds, and the simulator's checks of the queues."""

import pytest
import torch
from builds import machine_code, spilled_bytes
from convolutions import Call, image

from fused_groupnorm.attention.launch import launch_for
from fused_groupnorm.convolution import launch
from fused_groupnorm.convolution.plan import PART_WIDTHS, Fusion, Tiling
from fused_groupnorm.convolution.variant import ConvolutionVariant, PreparationVariant
from fused_groupnorm.jit import devices

from hardware import BY_ARCHITECTURE, GPUS
from simt import Simulator, SimulatorFault

needs_nvrtc = pytest.mark.skipif(torch.version.cuda is None, reason="a CPU build brings no NVRTC")
FUSIONS = {
    "group": Fusion(True, "silu", True),
    "rms": Fusion(normalises_result=True, store_activation="silu"),
    "moments": Fusion(gathers_moments=True),
}


def variants():
    for width in PART_WIDTHS:
        for name, fusion in FUSIONS.items() if width > 16 else [("last", Fusion(True, "silu"))]:
            for dtype in torch.bfloat16, torch.float16:
                variant = ConvolutionVariant(dtype, Tiling(width, name == "moments", fusion))
                is_usual = (width, name, dtype) == (128, "group", torch.bfloat16)
                marks = [] if is_usual else [pytest.mark.matrix, pytest.mark.wide]
                yield pytest.param(variant, id=f"{width}-{name}-{dtype}", marks=marks)


@needs_nvrtc
@pytest.mark.parametrize("variant", [PreparationVariant(torch.float16), *variants()])
def test_the_convolution_spills_nothing(variant):
    assert spilled_bytes(variant, 90) == 0


@needs_nvrtc
@pytest.mark.parametrize(
    "variant",
    [
        PreparationVariant(torch.float16),
        ConvolutionVariant(torch.float16, Tiling(32, False, FUSIONS["group"])),
    ],
)
def test_nothing_is_loaded_before_the_previous_kernel_has_ended(variant, tmp_path):
    """The assembler may move loads of data that it takes for constant."""
    before, after = machine_code(variant, 90, tmp_path).split("ACQBULK")
    assert "LDG" in after
    assert "LDG" not in before


@needs_nvrtc
@pytest.mark.matrix
@pytest.mark.parametrize("architecture", BY_ARCHITECTURE)
def test_the_softmax_spills_nothing(architecture):
    assert spilled_bytes(launch_for(torch.bfloat16).variant, architecture) == 0


@pytest.mark.simulator
@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("load.cuh", "shared.weight_queue.wait_until_empty(at);"),
        ("load.cuh", "shared_.input_queue.wait_until_empty(next_);"),
        ("load.cuh", "wait_for_copies<kAhead - 1>();"),
        ("multiply.cuh", "shared.input_queue.wait_until_full(inputs);"),
        ("multiply.cuh", "shared.weight_queue.wait_until_full(weights);"),
        ("multiply.cuh", "wait_for_products<1>();"),
        ("multiply.cuh", "shared.result_queue.wait_until_empty(results);"),
        ("store.cuh", "shared_.result_queue.wait_until_full(results);"),
    ],
)
def test_the_simulator_catches_each_missing_wait(hopper, monkeypatch, name, line):
    results = Call(image(32, 64, 33, 17), hopper).with_moments().run()
    headers = dict(PreparationVariant(torch.bfloat16).library().headers)
    assert headers[name].count(line) == 1
    broken = {name: headers[name].replace(line, ";")}
    simulator = Simulator(GPUS["H100"], broken, capability=90)
    monkeypatch.setattr(devices, "open_device", lambda _: simulator)
    launch.forget_launchers()
    call = Call(image(64, 32, 33, 17), hopper, blocks=1).after(results, 8)
    with pytest.raises((AssertionError, SimulatorFault)):
        _ = [call.check() for _ in range(6)]  # each launch has another order of warps
