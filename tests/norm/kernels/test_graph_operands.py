"""The operands that only the graph pass gives: PReLU's slope, and a shift after an RMS norm."""

import pytest
import torch
import torch.nn.functional as F

from fused_groupnorm.graph.ops import norm_ops

from checks import ACTIVATIONS, FULL, check_against, operands, unfused_general, unfused_rms


def ours(**options):
    def call(input, **given):
        return norm_ops.norm(input=input, out_dtype=input.dtype, **given, **options)

    return call


def check_slope(tensors):
    def stock(slope, activation, **given):
        z = unfused_general(num_groups=4, **given)
        return F.prelu(z, slope.flatten()) if activation else z

    def with_slope(activation, **given):
        return ours(num_groups=4, eps=1e-5)(**given)

    check_against(with_slope, stock, "relu", **tensors)  # which has the same kink


def test_slope_in_every_way(device, force, launches, way):
    force(way)
    layout = "contiguous" if len(way.strategy.name) % 2 else "channels_last"
    check_slope(operands(device, layout, slope=(32, 1, 1), add=(3, 32, 1, 1)))
    assert [plan.problem.activation for plan in launches] == ["PReLU"] * 2


def test_one_slope_for_all_channels(device, layout):
    check_slope(operands(device, layout, torch.bfloat16, slope=(1, 1, 1)))


@pytest.mark.parametrize("shape", [(3, 32, 9, 11), (1, 4104, 2, 3)], ids=str)
def test_shift_after_an_rms_norm(device, launches, layout, shape):
    def stock(shift, activation, **given):
        return ACTIVATIONS[activation](unfused_rms(**given) + shift)

    tensors = operands(device, layout, shape=shape, shift=FULL)
    check_against(ours(kind="rms", num_groups=1, eps=1e-8), stock, "silu", **tensors)
    assert len(launches) == 2
