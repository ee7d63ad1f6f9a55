"""The convolution kernel against float64."""

import pytest
import torch
from convolutions import Call, image, random_chain, video

from fused_groupnorm.convolution.layer import Axis
from fused_groupnorm.norm.spec.activations import DEFINITIONS, activate


def gathered(device, layer, dtype=torch.bfloat16):
    return Call(layer, device, dtype).with_sum().with_moments().check()


@pytest.mark.parametrize("outputs", [32, 64, 96, 128, 192])
def test_a_norm_between_two_convolutions(hopper, outputs):
    results = gathered(hopper, image(32, outputs, 18, 26, samples=2))
    Call(image(outputs, 32, 18, 26, samples=2), hopper).after(results, 32).with_sum().check()


def test_float16_with_terms_after_the_norm(hopper):
    results = gathered(hopper, image(32, 32, samples=2), torch.float16)
    for terms in ("scale", "shift"), ("factor",):
        Call(image(32, 32, samples=2), hopper, torch.float16).after(results, 4, terms=terms).check()


@pytest.mark.parametrize("groups", [1, 3, 16, 96])
def test_any_group_size(hopper, groups):
    results = gathered(hopper, image(32, 96, 5, 7))
    Call(image(96, 32, 5, 7), hopper).after(results, groups).check()


@pytest.mark.parametrize(
    "activation",
    [
        pytest.param(name, marks=[pytest.mark.wide] * (name not in (None, "leaky_relu")))
        for name in DEFINITIONS
    ],
)
def test_activations(hopper, activation):
    results = gathered(hopper, image(32, 32, 5, 7))
    Call(image(32, 32, 5, 7), hopper).after(results, 8, activation).with_rms_norm(
        activation
    ).check()


@pytest.mark.parametrize("pad_mode", ["constant", "replicate", "reflect"])
@pytest.mark.parametrize("upsamples", [False, True])
def test_padding_of_videos(hopper, pad_mode, upsamples):
    frames = Axis(3, 2, 0, pad_mode)
    layer = video(32, 32, frames, 17, 9, pad_mode=pad_mode, upsamples=upsamples)
    results = gathered(hopper, layer)
    Call(video(32, 32, frames, *layer.result_sizes[1:], pad_mode=pad_mode), hopper).after(
        results, 8
    ).check()


@pytest.mark.parametrize(("height", "width"), [(1, 1), (1, 67), (35, 1), (16, 32)])
def test_sizes(hopper, height, width):
    results = gathered(hopper, image(32, 32, height, width, samples=4))
    Call(image(32, 32, height, width, samples=4), hopper).after(results, 2).check()


@pytest.mark.parametrize("outputs", [1, 3, 8, 12, 16])
def test_few_outputs(hopper, outputs):
    results = gathered(hopper, image(32, 32, samples=2))
    Call(image(32, outputs, samples=2), hopper).after(results, 8).check()


@pytest.mark.parametrize(("cached", "zeros", "frames"), [(1, 1, 1), (2, 0, 4), (3, -1, 2)])
def test_cached_frames_and_the_rms_norm(hopper, cached, zeros, frames):
    layer = video(32, 96, Axis(cached + frames, zeros), 6, 27, samples=2)
    results = Call(layer, hopper, cached=cached).with_sum().with_rms_norm(kept_frames=2).check()
    assert (results.kept is results.normalised) == (frames <= 2)


def test_the_rms_norm_alone_and_of_zeros(hopper):
    call = Call(image(32, 96, 5, 7), hopper).with_rms_norm(eps=0.5, clamps=False, keeps_sum=False)
    assert call.check().sum is None
    call = Call(image(32, 96, 5, 7), hopper).with_rms_norm()
    call.input, call.bias = torch.zeros_like(call.input), None
    wanted = torch.nn.functional.silu(call.store.norm.bias.float()).view(1, -1, 1, 1, 1)
    torch.testing.assert_close(
        call.run().normalised.float(), wanted.expand(1, 96, 1, 5, 7), rtol=5e-3, atol=0
    )


def test_cached_frames_are_not_normalised_again(hopper):
    results = gathered(hopper, video(32, 32, Axis(2, 2), 5, 7))
    Call(video(32, 32, Axis(4), 5, 7), hopper, cached=2).after(results, 8).check()


@pytest.mark.parametrize(
    ("dtype", "mean", "deviation", "outlier"),
    [
        (torch.float16, 100, 0.01, 0),
        (torch.float16, 100, 0.03, 0),
        (torch.bfloat16, 100, 1, 0),
        (torch.bfloat16, 0, 1, 1e6),
        (torch.float16, 0, 1e4, 0),
    ],
)
def test_moments_are_stable(hopper, dtype, mean, deviation, outlier):
    first = Call(image(32, 32, 40, 70), hopper, dtype).with_sum().with_moments()
    residual = first.new(1, 32, 1, 40, 70, mean=mean, deviation=deviation)
    residual[..., 0, 0] += outlier
    first.weight, first.bias = torch.zeros_like(first.weight), None
    first.store = first.store._replace(add=None, residual=residual)
    results = first.run()
    assert torch.equal(results.sum, residual)
    Call(image(32, 32, 40, 70), hopper, dtype).after(results, 8).check()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("mean", [-7, -4, 100, -1e4])
def test_the_tails_of_silu(hopper, dtype, mean):
    call = Call(image(32, 32), hopper, dtype).after(gathered(hopper, image(32, 32), dtype), 8)
    call.norm, call.bias = call.norm._replace(bias=call.new(32, mean=mean)), None
    call.check()


def test_a_constant_gives_the_activation_of_the_bias(hopper):
    first = Call(image(32, 32), hopper, torch.float16).with_moments()
    first.weight, first.bias = torch.zeros_like(first.weight), torch.full_like(first.bias, 900.5)
    second = Call(image(32, 32), hopper, torch.float16).after(first.run(), 8, eps=1e-12)
    ours = second.run().sum
    activated = activate(second.norm.bias.float(), *second.norm.activation).half()
    second.input, second.norm = activated.view(1, -1, 1, 1, 1).expand_as(second.input), None
    torch.testing.assert_close(ours, second.run().sum, rtol=1e-3, atol=1e-3)


def test_bits_repeat_and_a_nan_stays_in_its_sample(hopper):
    first = Call(image(32, 32, samples=5), hopper).with_sum().with_moments()
    second = Call(image(32, 32, samples=5), hopper).after(first.run(), 8)

    def run():
        results = first.run()
        second.input, second.norm = results.sum, second.norm._replace(moments=results.moments)
        return second.run().sum.cpu()

    clean = run()
    assert torch.equal(run(), clean)
    first.input[1, 3, 0, 17, 19] = torch.nan
    spoiled = run()
    assert spoiled[1].isnan().all()
    assert torch.equal(spoiled[[0, 2, 3, 4]], clean[[0, 2, 3, 4]])


def test_operands_of_any_strides_and_dtypes(hopper):
    call = Call(video(32, 32, Axis(4), 5, 7, samples=2), hopper, cached=2).with_sum()
    wanted = call.check().sum
    whole = torch.cat([call.front, call.input], 2).contiguous(memory_format=torch.channels_last_3d)
    call.front, call.input = whole[:, :, :2], whole[:, :, 2:]
    call.weight = call.weight.float().contiguous(memory_format=torch.channels_last_3d)
    call.bias = torch.stack([call.bias.float()] * 2, 1)[:, 1]
    call.store = call.store._replace(residual=call.store.residual.contiguous())
    assert torch.equal(call.run().sum, wanted)
    unaligned = torch.cat([whole.new_zeros(1), call.input.movedim(1, -1).flatten()])[1:]
    call.input, call.front = unaligned.view(2, 2, 5, 7, 32).movedim(-1, 1), call.front.contiguous()
    assert torch.equal(call.run().sum, wanted)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.wide
def test_random_layers(hopper, seed):
    random_chain(seed, hopper)


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements_in_a_frame(hopper):
    """The image repeats downwards, so its middle and its last rows must be a small one's."""
    period, repeats, width = 16, 520, 8200
    small = Call(image(32, 32, 3 * period, width), hopper, blocks=132).with_sum().with_moments()
    small.input = small.input[..., :period, :].repeat(1, 1, 1, 3, 1)
    small.store = small.store._replace(residual=small.input)
    huge = Call(image(32, 32), hopper, blocks=132)
    huge.layer, huge.weight, huge.bias = (
        image(32, 32, repeats * period, width),
        small.weight,
        small.bias,
    )
    huge.input = (
        small.input.movedim(1, -1)[:, :, :period].repeat(1, 1, repeats, 1, 1).movedim(-1, 1)
    )
    huge.store = small.store._replace(residual=huge.input)
    assert huge.input.numel() > 2**31
    wanted, results = small.run().sum, huge.run()
    assert torch.equal(results.sum[..., -2 * period :, :], wanted[..., period:, :])
    count, centre, total, _ = results.moments.view(-1, 32, 4).double().unbind(-1)
    assert count.sum(0).tolist() == [repeats * period * width] * 32
    mean = results.sum.mean((0, 2, 3, 4), dtype=torch.float32)
    torch.testing.assert_close(
        ((count * centre + total).sum(0) / count.sum(0)).float(), mean, rtol=0, atol=1e-3
    )
