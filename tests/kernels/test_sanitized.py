"""The tests that tools/sanitize.sh runs under the CUDA sanitizers.

Only our kernels run on the GPU, and no memory is filled first, so uninitialised reads show.
"""

import pytest
import torch

from fused_groupnorm import group_norm

from checks import make, trainable, unfused_general
from ways import WAYS

pytestmark = [pytest.mark.stress, pytest.mark.gpu]


def is_demanding(plan):
    return plan.threads > 32 and (plan.team_size > 1 or plan.strategy.name == "BLOCK")


@pytest.mark.parametrize("shape", [(2, 40, 13, 21), (3, 32, 16, 16)], ids=str)
def test_every_way(device, force, launches, way, layout, shape):
    run_twice(device, shape, 4, layout, lambda: force(way, is_demanding))
    assert len(launches) == 4


def test_replicas(device, force, launches, layout):
    def choose():
        force(WAYS["registers-block"], lambda plan: plan.problem.backward or plan.replicas == 2)

    run_twice(device, (2, 40, 13, 21), 4, layout, choose)
    assert launches[0].replicas == 2


@pytest.mark.parametrize("name", ["registers-grid", "ring-cluster"])
def test_groups_that_interleave(device, force, launches, name):
    def choose():
        force(WAYS[name], lambda plan: plan.problem.backward or plan.problem.groups_interleave)

    run_twice(device, (2, 21, 24, 22), 3, "channels_last", choose)
    assert launches[0].problem.groups_interleave


def run_twice(device, shape, groups, layout, choose_plans):
    input, weight, bias = make(shape, "cpu", layout=layout)
    input[0] += 100  # so that the register kernel sums more than once
    tensors = trainable(input, weight, bias, *torch.randn(3, *shape[:2], 1, 1))
    grad_output = torch.randn_like(input)

    def run(function, device):
        input, weight, bias, add, scale, shift = (tensor.to(device) for tensor in tensors)
        terms = {"add": add, "scale": scale, "shift": shift}
        output = function(input, groups, weight, bias, activation="silu", **terms).cpu()
        return output, *torch.autograd.grad(output, tensors, grad_output)

    expected = run(unfused_general, "cpu")
    for _ in range(2):
        choose_plans()
        torch.testing.assert_close(run(group_norm, device), expected, rtol=2e-3, atol=2e-2)
