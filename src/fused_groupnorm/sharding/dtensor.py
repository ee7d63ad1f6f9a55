"""Unwraps DTensor operands and wraps the result. Imported only once a call brings a DTensor."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from ..spec.layout import dense_strides, output_format
from ..spec.operands import NAMES, Operands


def run_on_local(
    run: Callable[[Operands, Sequence[ProcessGroup]], Tensor], operands: Operands
) -> Tensor:
    """``run`` gets this rank's operands, and the group of each mesh dimension that splits space."""
    input = operands[0]
    if not isinstance(input, DTensor):
        raise TypeError(
            "input must be a DTensor if weight, bias, add, scale or shift is, "
            f"but got {type(input).__name__}"
        )
    mesh = input.device_mesh
    if mesh.get_coordinate() is None:
        raise RuntimeError(f"Expected this rank to be a part of the input's {mesh}")
    split_dims = [_split_dim(input, placement) for placement in input.placements]
    process_groups = [
        mesh.get_group(mesh_dim)
        for mesh_dim, dim in enumerate(split_dims)
        if dim not in (None, 0) and mesh.size(mesh_dim) > 1
    ]
    weight, bias, add, scale, shift = (
        None if operand is None else _local(name, operand, input, split_dims)
        for name, operand in zip(NAMES[1:], operands[1:], strict=True)
    )
    local = _Unwrap.apply(input, input.placements)
    output = run((local, weight, bias, add, scale, shift), process_groups)
    return _wrapped(output, mesh, input.placements, input.shape, output_format(input))


class _Unwrap(torch.autograd.Function):
    """``to_local``, which in PyTorch 2.11 gives the gradient of an uneven shard wrong strides."""

    @staticmethod
    def forward(ctx: Any, tensor: DTensor, of_gradient: Sequence[Placement]) -> Tensor:
        ctx.whole = tensor.device_mesh, of_gradient, tensor.shape, output_format(tensor)
        return tensor.to_local().detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[DTensor, None]:
        return _wrapped(gradient, *ctx.whole), None


def _wrapped(
    local: Tensor,
    mesh: DeviceMesh,
    placements: Sequence[Placement],
    shape: torch.Size,
    memory_format: torch.memory_format,
) -> DTensor:
    """The shape and format are the whole's, which all ranks agree on."""
    local, stride = (
        local.contiguous(memory_format=memory_format),
        dense_strides(shape, memory_format),
    )
    return DTensor.from_local(local, mesh, placements, shape=shape, stride=stride)


def _split_dim(input: DTensor, placement: Placement) -> int | None:
    if placement.is_replicate():
        return None
    if type(placement) is Shard and placement.dim % input.dim() != 1:
        return placement.dim % input.dim()
    raise NotImplementedError(
        "Expected a DTensor input to be replicated, or sharded on the batch or a spatial "
        f"dimension, but got placements {input.placements}. Redistribute it first"
    )


def _local(name: str, operand: Tensor, input: DTensor, split_dims: Sequence[int | None]) -> Tensor:
    """What lines up with this rank's input. The gradient returns to the operand's placements."""
    mesh = input.device_mesh
    if not isinstance(operand, DTensor):
        operand = DTensor.from_local(operand, mesh, [Replicate()] * mesh.ndim)
    elif operand.device_mesh != mesh:
        raise RuntimeError(
            f"Expected {name} to be on the input's {mesh}, but it is on {operand.device_mesh}"
        )
    missing = input.dim() - operand.dim()
    sizes = [1] * input.dim() if name in NAMES[1:3] else [1] * missing + list(operand.shape)
    if any(own not in (1, size) for own, size in zip(sizes, input.shape, strict=True)):
        raise NotImplementedError(
            f"Expected {name} of shape {list(operand.shape)} not to enlarge a DTensor input of "
            f"shape {list(input.shape)}"
        )
    placements = [
        Replicate() if dim is None or sizes[dim] == 1 else Shard(dim - missing)
        for dim in split_dims
    ]
    of_gradient = [
        Partial() if dim is not None and placement.is_replicate() else placement
        for dim, placement in zip(split_dims, placements, strict=True)
    ]
    local: Tensor = _Unwrap.apply(operand.redistribute(mesh, placements), of_gradient)
    return local
