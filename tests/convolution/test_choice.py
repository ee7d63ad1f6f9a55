"""The planner's choices, against the times that a sweep measured on real layers."""

import pytest
from convolution_bench import layer_of

from fused_groupnorm.convolution import planner

import figures
from hardware import GPUS

H100 = GPUS["H100"]
SIZES = "frames", "height", "width", "channels", "outputs", "time_taps", "upsamples", "samples"


def outcomes():
    """For each layer: whether it is taken, and our time over that of the norm and cuDNN."""
    for row in figures.read("convolutions-sweep"):
        layer = layer_of(*(int(row[name]) for name in SIZES))
        times = {side: float(row[f"{side}_ms"]) for side in ("norm", "separate", "bare", "ours")}
        takes_norm = planner.pays_in_store if layer.outputs == 96 else planner.pays_on_load
        is_fused = layer.upsamples or takes_norm(layer, H100)
        ours = times["ours"] if is_fused else times["bare"] + times["norm"]
        is_taken = planner.pays(layer, not layer.upsamples, layer.outputs > 16, H100)
        yield layer, is_taken, ours / times["separate"], times["separate"]


def test_no_layer_that_is_taken_loses():
    taken = {layer: ratio for layer, is_taken, ratio, _ in outcomes() if is_taken}
    assert len(taken) > 100
    assert {layer: ratio for layer, ratio in taken.items() if ratio > 1.03} == {}


def test_no_long_layer_that_would_gain_much_is_left():
    left = (each for each in outcomes() if not each[1])
    assert [layer for layer, _, ratio, ms in left if ms > 0.3 and ratio < 0.8] == []


@pytest.mark.parametrize("sizes", [(1, 8, 8, 1280), (1, 32, 32, 512), (1, 2, 4096, 128)])
def test_small_and_flat_layers_stay_with_cudnn(sizes):
    assert not planner.pays(layer_of(*sizes), True, True, H100)
