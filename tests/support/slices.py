"""Lets a rank call `group_norm` on its slice as if on the whole, so that `checks` can judge it."""

import contextlib
import functools
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F

from fused_groupnorm import group_norm
from fused_groupnorm.jit import devices
from fused_groupnorm.norm.execution import dispatch

from checks import check_general, in_layout
from ranks import launched

BOTH_PASSES = [(False, "REDUCE"), (False, "APPLY"), (True, "REDUCE"), (True, "APPLY")]


def stages():
    return [(problem.backward, problem.stage.name) for problem in launched]


def of_all_ranks(tensor):
    parts = [None] * dist.get_world_size()
    dist.all_gather_object(parts, tensor.detach().cpu().clone())
    return parts


def summed(tensor):
    return sum(part.double() for part in of_all_ranks(tensor)).to(tensor)


class Shared(torch.autograd.Function):
    """Tensors that all ranks have. Their gradients are summed."""

    forward = staticmethod(lambda _, *tensors: tuple(tensor.clone() for tensor in tensors))
    backward = staticmethod(lambda _, *gradients: tuple(map(summed, gradients)))


class Summed(torch.autograd.Function):
    forward = staticmethod(lambda _, tensor: summed(tensor))
    backward = staticmethod(lambda _, gradient: gradient)


def own_slice(tensor, sizes, dim=2):
    return tensor.split(sizes, dim)[dist.get_rank()]


def by_slices(sizes, dim, layout, num_groups, activation, **whole):
    local = dict(zip(whole, Shared.apply(*whole.values()), strict=True))
    for name, tensor in local.items():
        if tensor.dim() == whole["input"].dim() and tensor.shape[dim] > 1:
            local[name] = own_slice(tensor, sizes, dim)
    input = in_layout(local.pop("input"), layout)
    output = group_norm(
        input, num_groups, activation=activation, process_group=dist.group.WORLD, **local
    )
    assert output.shape == input.shape
    assert output.numel() == 0 or output.stride() == in_layout(output, layout).stride()
    before = sum(sizes[: dist.get_rank()])
    padding = [0, 0] * (input.dim() - 1 - dim) + [before, sum(sizes) - before - input.shape[dim]]
    return Summed.apply(F.pad(output, padding))


def check_slices(sizes, num_groups, activation="silu", *, dim=2, layout="contiguous", **tensors):
    """All ranks judge the same sums, so a wrong result fails on all, and none is left waiting."""
    function = functools.partial(by_slices, sizes, dim, layout)
    return check_general(num_groups, activation, function=function, **tensors)


@contextlib.contextmanager
def without_kernels():
    dispatch.forget_calls()
    try:
        with mock.patch.object(devices, "KERNEL_DEVICE_TYPES", ()):
            yield
    finally:
        dispatch.forget_calls()
