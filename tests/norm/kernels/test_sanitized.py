"""The tests that tools/sanitize.sh runs under the CUDA sanitizers.

Only our kernels run on the GPU, and no memory is filled first, so uninitialised reads show.
"""

import pytest
import torch

from fused_groupnorm import add_group_norm, channel_rms_norm, group_norm
from fused_groupnorm.graph.ops import norm_ops
from fused_groupnorm.graph.ops.doubling_ops import doubled

from checks import FULL, make, operands, trainable, unfused_general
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
        force(WAYS[name], lambda plan: plan.problem.groups_interleave)

    run_twice(device, (2, 21, 24, 22), 3, "channels_last", choose)
    assert all(plan.problem.groups_interleave for plan in launches)


def test_every_way_with_neighbours(device, force, launches, way, layout):
    force(way, is_demanding)
    tensors = operands("cpu", layout, shape=(2, 32, 13, 24), residual=FULL, shift=FULL)
    options = {"num_groups": 4, "pad": (1, 2, 2, 1), "pad_mode": "reflect"}
    compare_with_cpu(lambda **given: add_group_norm(**given, **options), tensors, device)
    assert len(launches) == 2


@pytest.mark.parametrize("shape", [(2, 24, 13, 24), (1, 2052, 3, 4)], ids=str)
def test_rms_norm(device, launches, layout, shape):
    tensors = operands("cpu", layout, shape=shape, add=(shape[1], 1, 1))
    compare_with_cpu(lambda **given: [channel_rms_norm(**given, pad=(1, 1))], tensors, device)
    assert len(launches) == 2


@pytest.mark.parametrize("kind", ["group", "rms"])
def test_kept_frames(device, launches, kind):
    clip = torch.randn(2, 24, 3, 7, 9).contiguous(memory_format=torch.channels_last_3d)
    options = {"kind": kind, "num_groups": 4, "eps": 1e-5, "out_dtype": clip.dtype}
    output, _, kept = norm_ops.norm(input=clip.to(device), kept_frames=2, **options)
    assert torch.equal(kept.cpu(), output.cpu()[:, :, -2:])
    assert len(launches) == 1


def test_slope(device, force, launches, way, layout):
    force(way, is_demanding)
    tensors = operands("cpu", layout, shape=(2, 32, 13, 24), slope=(32, 1, 1))
    options = {"num_groups": 4, "eps": 1e-5, "out_dtype": torch.float32}
    compare_with_cpu(
        lambda activation, **given: [norm_ops.norm(**given, **options)], tensors, device
    )
    assert len(launches) == 2


def test_rms_norm_with_a_shift(device, launches, layout):
    tensors = operands("cpu", layout, shape=(1, 2052, 3, 4), shift=FULL)
    options = {"kind": "rms", "num_groups": 1, "eps": 1e-5, "out_dtype": torch.float32}
    compare_with_cpu(lambda **given: [norm_ops.norm(**given, **options)], tensors, device)
    assert len(launches) == 2


def test_strided_sum(device, layout, as_if_large):
    given = operands("cpu", layout, shape=(2, 24, 13, 24), add=(24, 1, 1))
    tensors = given["input"], given["add"], torch.randn(2, 24, 24, 13).mT
    ours = norm_ops.summed(*(tensor.to(device) for tensor in tensors))
    torch.testing.assert_close(ours.cpu(), sum(tensors))
    assert len(as_if_large) == 1


@pytest.mark.parametrize("shape", [(2, 8, 5, 7), (2, 12, 3, 1, 6)], ids=str)
def test_doubling(device, shape):
    input = make(shape, "cpu", layout="channels_last")[0]
    compare_with_cpu(
        lambda input, activation: [doubled(input, False, input.dtype)], {"input": input}, device
    )


def compare_with_cpu(function, tensors, device):
    leaves = trainable(*tensors.values())

    def run(device):
        given = {name: leaf.to(device) for name, leaf in zip(tensors, leaves, strict=True)}
        outputs = [output.cpu() for output in function(activation="silu", **given)]
        return outputs, torch.autograd.grad(outputs, leaves, [y.detach().cos() for y in outputs])

    torch.testing.assert_close(run(device), run("cpu"), rtol=2e-3, atol=2e-2)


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
