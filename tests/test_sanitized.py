"""What tools/sanitize.sh runs. Only our kernels run on the GPU, and no memory is filled first."""

import pytest
import torch

from fused_groupnorm import group_norm

from checks import make, trainable, unfused_general

pytestmark = [pytest.mark.stress, pytest.mark.gpu]


@pytest.mark.parametrize("shape", [(2, 40, 13, 21), (3, 32, 16, 16)], ids=str)
def test_every_way(device, force, launches, way, layout, shape):
    def is_demanding(plan):
        return plan.threads > 32 and (plan.team_size > 1 or plan.strategy.name == "BLOCK")

    input, weight, bias = make(shape, "cpu", layout=layout)
    input[0] += 100  # so that the register kernel sums more than once
    tensors = trainable(input, weight, bias, *torch.randn(3, *shape[:2], 1, 1))
    grad_output = torch.randn_like(input)

    def run(function, device):
        input, weight, bias, add, scale, shift = (tensor.to(device) for tensor in tensors)
        terms = {"add": add, "scale": scale, "shift": shift}
        output = function(input, 4, weight, bias, activation="silu", **terms).cpu()
        return output, *torch.autograd.grad(output, tensors, grad_output)

    expected = run(unfused_general, "cpu")
    for _ in range(2):
        force(way, is_demanding)
        torch.testing.assert_close(run(group_norm, device), expected, rtol=2e-3, atol=2e-2)
    assert len(launches) == 4
