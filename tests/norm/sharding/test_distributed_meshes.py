"""DTensor input, DDP and FSDP2, in real processes. Each `check_` function runs on every rank."""

import copy
import functools
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn

from fused_groupnorm import GroupNormSiLU, explain, fuse, group_norm
from fused_groupnorm.jit import devices

from checks import assert_accurate, in_layout, unfused_general
from hardware import HAS_GPU
from ranks import launched, run_ranks
from slices import BOTH_PASSES, stages, without_kernels

SHAPE = 3, 8, 5, 4  # no mesh divides the first or third, and four ranks leave empty shards of both


def dtensors():
    import torch.distributed.tensor  # only the ranks pay for it

    return torch.distributed.tensor


@functools.cache
def mesh_of(device, *shape):
    return dtensors().init_device_mesh(device.type, shape or (dist.get_world_size(),))


def placed(tensor, mesh, dims):
    """`dims` has the tensor dimension that each mesh dimension shards, or None."""
    api = dtensors()
    placements = [api.Replicate() if dim is None else api.Shard(dim) for dim in dims]
    return api.distribute_tensor(tensor, mesh, placements, src_data_rank=None)


def compare(device, mesh, dims, others=None, function=group_norm, values=None, **term_shapes):
    """`others` places the operands but the input; by default they are plain tensors."""
    shapes = {"weight": (8,), "bias": (8,), **term_shapes}
    if values is None:
        values = 100 + torch.randn(SHAPE).to(device, torch.float64)
    whole = {name: torch.randn(shape).to(values) for name, shape in shapes.items()}
    whole["input"], grad_output = values, torch.randn(values.shape).to(values)
    exact = {name: tensor.double().clone().requires_grad_() for name, tensor in whole.items()}
    expected = unfused_general(num_groups=2, activation="silu", **exact)
    expected.backward(grad_output.double())

    ours = {n: t if others is None else placed(t, mesh, others) for n, t in whole.items()}
    ours["input"] = placed(whole["input"], mesh, dims)
    for tensor in ours.values():
        tensor.requires_grad_()
    output = function(num_groups=2, activation="silu", **ours)
    output.backward(placed(grad_output, mesh, dims))
    assert output.placements == ours["input"].placements
    assert_accurate("output", output.detach().full_tensor(), expected.detach(), None)
    for name, tensor in ours.items():
        gradient = tensor.grad
        assert getattr(gradient, "placements", None) == getattr(tensor, "placements", None)
        gradient = gradient.full_tensor() if hasattr(gradient, "placements") else gradient
        assert_accurate(name, gradient, exact[name].grad, None)
    return output


def check_a_line_of_ranks(device):
    with without_kernels():
        for dim, others in itertools.product((None, 0, 2, 3), (None, [None], [0])):
            compare(device, mesh_of(device), [dim], others)
        last = in_layout(torch.randn(SHAPE).to(device), "channels_last")
        output = compare(device, mesh_of(device), [2], values=last)
    assert output.stride() == placed(last, mesh_of(device), [2]).stride()


def check_a_grid_of_ranks(device):
    mesh = mesh_of(device, 2, 2)
    with without_kernels():
        for dims in ([0, 2], [2, 3], [2, 2], [None, 3], [0, None], [0, 0]):
            compare(device, mesh, dims, add=(8, 1, 1), scale=(3, 8, 1, 1), shift=(3, 1, 5, 4))
            compare(device, mesh, dims, [None, 0], shift=(3, 8, 1, 1))


def check_dtensors_get_kernels(device):
    values = torch.randn(2, 8, 8, 8).to(device)
    compare(device, mesh_of(device), [2], [None], values=values)
    if dist.get_world_size() > 1:
        assert stages() == BOTH_PASSES * devices.is_nvidia(device)
    else:
        assert stages() == [(False, "WHOLE"), (True, "WHOLE")]


def check_explain(device):
    values = torch.randn(4, 8, 8, 8).to(device)
    by_rows, by_samples = (explain(placed(values, mesh_of(device), [dim]), 2) for dim in (2, 0))
    by_group = explain(values, 2, process_group=dist.group.WORLD)
    is_nvidia = devices.is_nvidia(device)
    assert by_rows.path == by_group.path == ("kernel" if is_nvidia else "pytorch")
    assert ("all-gather over 4" in by_rows.details) == is_nvidia
    assert ("all-gather over 4" in by_group.details) == is_nvidia
    assert "all-gather" not in by_samples.details
    assert not launched


def check_double_backward_of_a_split_batch(device):
    def gradient_of_penalty(function, input):
        output = function(input.requires_grad_(), 2, activation="silu")
        (gradient,) = torch.autograd.grad(output, input, torch.ones_like(output), create_graph=True)
        return torch.autograd.grad(gradient, input, gradient.detach())[0]

    whole = torch.randn(SHAPE).to(device, torch.float64)
    with without_kernels():
        ours = gradient_of_penalty(group_norm, placed(whole, mesh_of(device, 2, 2), [0, None]))
    torch.testing.assert_close(ours.full_tensor(), gradient_of_penalty(unfused_general, whole))


def check_compiled_dtensors(device):
    with without_kernels():
        function = torch.compile(group_norm, backend="eager")
        compare(device, mesh_of(device), [2], [None], function)


def check_what_is_refused(device):
    mesh, whole = mesh_of(device), torch.randn(SHAPE).to(device)
    input, weight = placed(whole, mesh, [2]), placed(torch.ones(8).to(device), mesh, [None])
    partial = dtensors().DTensor.from_local(whole, mesh, [dtensors().Partial()])
    for other in (placed(whole, mesh, [1]), partial):
        with pytest.raises(NotImplementedError, match="but got placements"):
            group_norm(other, 2)
    with pytest.raises(TypeError, match="input must be a DTensor"):
        group_norm(whole, 2, weight)
    with pytest.raises(ValueError, match="process_group must be None"):
        group_norm(input, 2, process_group=dist.group.WORLD)
    with pytest.raises(RuntimeError, match="Expected weight to be on the input's"):
        group_norm(placed(whole, mesh_of(device, 2, 2), [0, 2]), 2, weight)
    with pytest.raises(NotImplementedError, match="not to enlarge"):
        group_norm(placed(whole[:1], mesh, [2]), 2, scale=whole)


def compare_training(device, wrap, graph=False):
    """Against the stock model on the whole batch, over two steps."""
    stock = nn.Sequential(
        *(nn.Conv2d(3, 8, 1, bias=False), nn.GroupNorm(2, 8), nn.SiLU()),
        *(nn.GroupNorm(2, 8), nn.SiLU()),
    ).to(device)
    for parameter in stock.parameters():
        nn.init.normal_(parameter)
    model = copy.deepcopy(stock)
    model[3], model[4] = GroupNormSiLU(2, 8, device=device), nn.Identity()
    model[3].load_state_dict(stock[3].state_dict())
    torch.compiler.reset()
    report = fuse(model, graph=graph)
    model = wrap(model)
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (stock.double(), model)]
    torch.backends.cudnn.allow_tf32 = False
    for _ in range(2):
        batch = torch.randn(dist.get_world_size(), 2, 3, 4, 4).to(device)
        stock(batch.flatten(0, 1).double()).square().mean().backward()
        model(batch[dist.get_rank()]).square().mean().backward()
        for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
            gradient = ours.grad.full_tensor() if hasattr(ours, "placements") else ours.grad
            torch.testing.assert_close(gradient, theirs.grad.float(), rtol=1e-4, atol=1e-5)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert len(launched) == 8 * devices.is_nvidia(device)
    return report


def check_ddp(device):
    assert compare_training(device, nn.parallel.DistributedDataParallel).fused


def check_graphs_with_ddp(device):
    report = compare_training(device, nn.parallel.DistributedDataParallel, graph=True)
    assert "1" in (report.fused if devices.is_nvidia(device) else report.skipped)


def check_graphs_with_fsdp2(device):
    from torch.distributed.fsdp import fully_shard

    def shard(model):
        for module in (model[0], model):
            fully_shard(module, mesh=mesh_of(device))
        return model

    report = compare_training(device, shard, graph=True)
    assert "1" in (report.norm_only if devices.is_nvidia(device) else report.skipped), report


def check_fsdp2(device):
    from torch.distributed.fsdp import fully_shard

    def shard_whole(model):
        return fully_shard(model, mesh=mesh_of(device))

    def shard_norms_apart(model):
        for index in (1, 3):
            fully_shard(model[index], mesh=mesh_of(device))
        return shard_whole(model)

    compare_training(device, shard_whole)
    launched.clear()
    compare_training(device, shard_norms_apart)


@pytest.mark.wide
def test_on_four_cpu_ranks(tmp_path):
    checks = [
        check_a_line_of_ranks,
        check_a_grid_of_ranks,
        check_dtensors_get_kernels,
        check_explain,
        check_double_backward_of_a_split_batch,
        check_compiled_dtensors,
        check_what_is_refused,
        check_ddp,
        check_graphs_with_ddp,
    ]
    if torch.__version__ >= (2, 8):  # before, gloo sums for an average
        checks += check_fsdp2, check_graphs_with_fsdp2
    run_ranks(4, checks, tmp_path, kernels=None if HAS_GPU else "simulator")


@pytest.mark.gpu
def test_over_nccl_with_one_rank(tmp_path):
    checks = [check_dtensors_get_kernels, check_ddp, check_fsdp2]
    checks += check_graphs_with_ddp, check_graphs_with_fsdp2
    run_ranks(1, checks, tmp_path, kernels="gpu", backend="nccl")
