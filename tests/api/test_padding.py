"""`pad` and `pad_mode`: the kernel writes the padded tensor."""

import functools
import random

import pytest
import torch
import torch.nn.functional as F

from fused_groupnorm import channel_rms_norm, explain, group_norm

from checks import FULL, check_neighbours, in_layout, operands, poisoned_memory

MODES = "constant", "replicate", "reflect"
every_mode = pytest.mark.parametrize("mode", MODES)


def test_on_every_path(any_path, layout, request):
    mode = random.Random(request.node.name).choice(MODES)
    tensors = operands(any_path, layout, torch.bfloat16, (2, 32, 3, 7, 24))
    output = check_neighbours(4, "silu", pad=(1, 2, 2, 1, 2, 0), pad_mode=mode, **tensors)["output"]
    assert output.stride() == in_layout(output, layout).stride()


@every_mode
def test_with_a_residual(device, launches, layout, mode):
    tensors = operands(device, layout, shape=(2, 8, 9, 12), residual=FULL)
    check_neighbours(2, "silu", pad=(1, 1, 1, 1), pad_mode=mode, **tensors)
    assert launches[0].problem.is_padded
    text = str(explain(num_groups=2, pad=(1, 1), pad_mode=mode, **tensors))
    assert f"in the kernel: residual, {mode} padding" in text


@every_mode
@pytest.mark.parametrize("norm", ["group", "rms"])
def test_random_amounts_give_exactly_what_pytorch_pads(device, launches, layout, mode, norm):
    rng = random.Random(mode)
    for _ in range(25):
        sizes = [rng.randint(1, 5) for _ in range(rng.randint(0, 2))] + [rng.choice([8, 16, 3])]
        padded = sizes[::-1][: rng.randint(1, len(sizes))]
        pad = [rng.randint(0, n - 1 if mode == "reflect" else 4) for n in padded for _ in "ab"]
        input = in_layout(torch.randn(2, 24, *sizes).to(device, torch.float16), layout)
        function = (
            channel_rms_norm if norm == "rms" else functools.partial(group_norm, num_groups=3)
        )
        with poisoned_memory():
            ours = function(input, pad=pad, pad_mode=mode)
        assert launches[-1].problem.is_padded == any(pad)
        inner = F.pad(ours, [-amount for amount in pad])
        torch.testing.assert_close(inner, function(input))
        assert torch.equal(ours, F.pad(inner, pad + [0, 0] * (len(sizes) - len(padded)), mode))


@every_mode
@pytest.mark.parametrize("frames", [(2, 0), (0, 1), (1, 3)], ids=str)
def test_frames_alone(device, launches, layout, mode, frames):
    """The inner frames then take a shorter way through the kernel."""
    input = in_layout(torch.randn(2, 24, 11, 3, 8).to(device, torch.float16), layout)
    pad = 0, 0, 0, 0, *frames
    with poisoned_memory():
        ours = group_norm(input, 3, pad=pad, pad_mode=mode)
    assert launches[-1].problem.is_padded
    torch.testing.assert_close(ours, F.pad(group_norm(input, 3), pad, mode))


@pytest.mark.parametrize(
    ("pad", "mode"),
    [
        ((1, -2), "constant"),
        ((0, 0, 0, 0, 1, 2), "constant"),
        ((40, 40, 9, 9), "replicate"),
        ((1, -2, -1, 2), "reflect"),
        ((17, 17, 16, 16), "reflect"),
    ],
    ids=["cropping", "channels", "wide", "cropped reflection", "overlapping reflections"],
)
def test_what_the_kernels_leave_to_pytorch(device, layout, pad, mode):
    tensors = operands(device, layout, shape=(2, 8, 17, 18))
    check_neighbours(2, "silu", pad=pad, pad_mode=mode, **tensors)
    assert "PyTorch's ops apply pad" in str(
        explain(num_groups=2, pad=pad, pad_mode=mode, **tensors)
    )


@pytest.mark.parametrize("mode", ["replicate", "reflect"])
@pytest.mark.parametrize("pad", [(-12, 3, 1, 1), (1, 1, 2, -9)], ids=str)
def test_edges_may_be_all_that_a_crop_leaves(device, layout, pad, mode):
    check_neighbours(
        2, "silu", pad=pad, pad_mode=mode, **operands(device, layout, shape=(2, 8, 9, 12))
    )


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"pad_mode": "circular"}, ValueError, "pad_mode.*'reflect'.*'circular'"),
        ({"pad": (1, 1), "pad_mode": "unset"}, ValueError, "pad_mode.*'unset'"),
        ({"pad": 1}, TypeError, "pad must be a tuple of ints"),
        ({"pad": (1.5, 1)}, TypeError, r"pad.*1\.5"),
        ({"pad": (1, 1, 1)}, RuntimeError, "two amounts"),
        ({"pad": (1,) * 10}, RuntimeError, "at most 4 dimensions"),
        ({"pad": (5, 0), "pad_mode": "reflect"}, RuntimeError, "less than the size of dimension 3"),
        ({"pad": (-3, -3)}, RuntimeError, "leave something of dimension 3"),
        ({"pad": (-6, 1), "pad_mode": "replicate"}, RuntimeError, "leave something of dimension 3"),
    ],
)
def test_bad_padding_raises_before_any_launch(device, launches, keywords, error, message):
    input = torch.randn(2, 8, 6, 5, device=device)
    with pytest.raises(error, match=message):
        group_norm(input, 2, **keywords)
    with pytest.raises(error, match=message):
        channel_rms_norm(input, **keywords)
    assert not launches
