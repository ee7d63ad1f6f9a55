"""Bilinear and trilinear upsampling by two, on our kernel."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from builds import spilled_bytes

from fused_groupnorm.doubling import launch
from fused_groupnorm.graph.ops.doubling_ops import MODES, doubled

from checks import in_layout, poisoned_memory
from fusing import with_kernels  # noqa: F401
from graphs import any_kernel, compare, fresh_dynamo, sample  # noqa: F401
from hardware import BY_ARCHITECTURE


@pytest.fixture
def kernel():
    with mock.patch.object(launch, "resampled", wraps=launch.resampled) as calls:
        yield calls


@pytest.mark.parametrize("aligns", [False, True])
@pytest.mark.parametrize("shape", [(2, 8, 5, 7), (1, 4, 1, 33), (2, 12, 3, 1, 6)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_both_ways(device, kernel, shape, aligns, dtype):
    input = in_layout(torch.randn(shape).to(device, dtype), "channels_last").requires_grad_()
    exact = F.interpolate(input.double(), None, 2, MODES[len(shape)], aligns)
    gradient = torch.randn(exact.shape, device=device)
    with poisoned_memory():
        ours = doubled(input, aligns, torch.float32)
        by_input = torch.autograd.grad(ours, input, gradient)
    torch.testing.assert_close(ours, exact.float(), rtol=1e-5, atol=2e-5)
    wanted = torch.autograd.grad(exact, input, gradient.double())
    torch.testing.assert_close(by_input, wanted, rtol=2 * torch.finfo(dtype).eps, atol=4e-5)
    assert kernel.call_count == 2


def test_second_derivative(device):
    def curvature(function):
        (slope,) = torch.autograd.grad(function(input).pow(3).sum(), input, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), input)

    input = torch.randn(1, 4, 3, 2, 4, device=device, requires_grad=True)
    wanted = curvature(lambda x: F.interpolate(x, None, 2, "trilinear"))
    torch.testing.assert_close(
        curvature(lambda x: doubled(x, False, x.dtype)), wanted, rtol=1e-4, atol=1e-3
    )


@pytest.mark.usefixtures("with_kernels", "as_if_large")
@pytest.mark.parametrize(
    ("factor", "calls"), [(2, 2), ((2.0, 2.0, 2.0), 2), ((1, 2, 2), 0), (3, 0)]
)
def test_the_pass_takes_doubling(kernel, factor, calls):
    def function(m, x):
        h = F.interpolate(m.norm(m.first(x)), scale_factor=factor, mode="trilinear")
        return m.third(m.other_norm(m.second(h)))

    compare(function, sample(2, 3, 2))
    assert kernel.call_count == calls


@pytest.mark.usefixtures("any_kernel")
@pytest.mark.parametrize("mode", ["nearest", "trilinear"])
def test_training_with_a_size_that_is_not_fixed(mode):
    def function(m, x):
        h = m.second(F.silu(m.norm(m.first(x))))
        return m.third(F.interpolate(F.max_pool3d(h, 2), h.shape[2:], mode=mode) + h)

    assert compare(function, sample(4, 6, 8), dynamic=True).activations == ["silu"]


@pytest.mark.skipif(torch.version.cuda is None, reason="a CPU build brings no NVRTC")
@pytest.mark.matrix
@pytest.mark.parametrize("architecture", BY_ARCHITECTURE)
def test_it_spills_nothing(architecture):
    variant = launch.DoublingVariant(torch.float32, torch.bfloat16, is_backward=True)
    assert spilled_bytes(variant, architecture) == 0
