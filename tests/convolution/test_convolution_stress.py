"""Long runs of the convolution on a GPU. tools/sanitize.sh takes the "sanitized" ones."""

import pytest
import torch
from convolutions import Call, image, random_chain, video

from fused_groupnorm.attention.launch import weights_of
from fused_groupnorm.convolution.layer import Axis

pytestmark = [pytest.mark.stress, pytest.mark.gpu]


@pytest.mark.parametrize("first", range(0, 640, 20))
def test_random_layers(hopper, first):
    for seed in range(first, first + 20):
        torch.full((2**24,), torch.nan, device=hopper)  # which the allocator hands out again
        random_chain(seed, hopper, oracle=hopper)


def test_bits_repeat_beside_other_streams(hopper):
    first = Call(image(128, 128, 200, 300), hopper, blocks=132).with_sum().with_moments()
    second = Call(image(128, 128, 200, 300), hopper, blocks=132).after(first.run(), 32)
    wanted, busy, matrix = second.run().sum, torch.cuda.Stream(), torch.randn(2048, 2048).cuda()
    differences = torch.zeros((), device=hopper)
    for _ in range(2000):
        with torch.cuda.stream(busy):
            matrix @ matrix
        results = first.run()
        second.input, second.norm = results.sum, second.norm._replace(moments=results.moments)
        differences += (second.run().sum != wanted).any()
    assert not differences


@pytest.mark.parametrize("outputs", [32, 96, 128])
def test_sanitized_chain(hopper, outputs):
    frames = Axis(2, 2, 0, "replicate")
    results = (
        Call(video(32, outputs, frames, 9, 11, 2, upsamples=True), hopper).with_moments().check()
    )
    Call(image(outputs, outputs, 18, 22, 2)._replace(frames=Axis(2)), hopper).after(
        results, 8
    ).with_sum().check()
    Call(video(outputs, 3, frames, 18, 22, 2), hopper).after(results, 8).check()
    layer = video(32, outputs, Axis(5), 17, 26)
    Call(layer, hopper, cached=2).with_sum().with_rms_norm(kept_frames=2).check()


def test_sanitized_softmax(device):
    scores = torch.randn(3, 20_008)
    weights, shares = weights_of(scores.to(device), 20_008, 0.5, torch.float16)
    torch.testing.assert_close(
        weights.cpu() * shares.cpu(), (scores / 2).softmax(1), rtol=1e-3, atol=1e-8
    )
