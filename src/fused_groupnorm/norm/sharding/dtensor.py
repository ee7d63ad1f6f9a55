"""Unwraps DTensor operands and wraps the result. Imported only once a call brings a DTensor."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from ..spec.layout import dense_strides, output_format
from ..spec.operands import PARAMETERS, Operands, given


def run_on_local(
    run: Callable[[Operands, Sequence[ProcessGroup]], Tensor], operands: Operands
) -> Tensor:
    """Calls ``run`` on this rank's operands and the groups that split space; returns a DTensor."""
    input, process_groups = _checked_input(operands)
    local = {name: _local(name, operand, input) for name, operand in _small(operands).items()}
    local_input = _Unwrap.apply(input, input.placements)
    output = run(Operands(local_input, **local), process_groups)
    return _wrapped(output, input.device_mesh, input.placements, input.shape, output_format(input))


def local_stand_ins(operands: Operands) -> tuple[Operands, Sequence[ProcessGroup]]:
    """Returns what ``run_on_local`` would pass on. To avoid collectives, only the input is set."""
    input, process_groups = _checked_input(operands)
    local_input, stand_ins = input.to_local(), {}
    for name, operand in _small(operands).items():
        shape = list(operand.shape)
        for placement in _local_placements(name, operand, input):
            if isinstance(placement, Shard):
                shape[placement.dim] = local_input.shape[placement.dim - operand.dim()]
        stand_in = local_input.new_empty(shape, dtype=operand.dtype)
        stand_ins[name] = stand_in.requires_grad_(operand.requires_grad)
    return Operands(local_input, **stand_ins), process_groups


def _small(operands: Operands) -> dict[str, Tensor]:
    return {name: operand for name, operand in given(operands).items() if name != "input"}


def _checked_input(operands: Operands) -> tuple[DTensor, list[ProcessGroup]]:
    input = operands.input
    if not isinstance(input, DTensor):
        raise TypeError(
            "input must be a DTensor if weight, bias, add, scale or shift is, "
            f"but got {type(input).__name__}"
        )
    mesh = input.device_mesh
    if mesh.get_coordinate() is None:
        raise RuntimeError(f"Expected this rank to be a part of the input's {mesh}")
    return input, [
        mesh.get_group(mesh_dim)
        for mesh_dim, dim in enumerate(_split_dims(input))
        if dim not in (None, 0) and mesh.size(mesh_dim) > 1
    ]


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
    """Wraps a local tensor as a DTensor. ``shape`` and ``memory_format`` are the whole tensor's."""
    local, stride = (
        local.contiguous(memory_format=memory_format),
        dense_strides(shape, memory_format),
    )
    return DTensor.from_local(local, mesh, placements, shape=shape, stride=stride)


def _split_dims(input: DTensor) -> list[int | None]:
    """For each dimension of the mesh, the dimension of the input that it splits."""
    return [_split_dim(input, placement) for placement in input.placements]


def _split_dim(input: DTensor, placement: Placement) -> int | None:
    if placement.is_replicate():
        return None
    if type(placement) is Shard and placement.dim % input.dim() != 1:
        return placement.dim % input.dim()
    raise NotImplementedError(
        "Expected a DTensor input to be replicated, or sharded on the batch or a spatial "
        f"dimension, but got placements {input.placements}. Redistribute it first"
    )


def _local_placements(name: str, operand: Tensor, input: DTensor) -> list[Placement]:
    """Returns the placements that line up each rank's part of the operand with its input."""
    if isinstance(operand, DTensor) and operand.device_mesh != input.device_mesh:
        raise RuntimeError(
            f"Expected {name} to be on the input's {input.device_mesh}, but it is on "
            f"{operand.device_mesh}"
        )
    missing = input.dim() - operand.dim()
    sizes = [1] * input.dim() if name in PARAMETERS else [1] * missing + list(operand.shape)
    if any(own not in (1, size) for own, size in zip(sizes, input.shape, strict=True)):
        raise NotImplementedError(
            f"Expected {name} of shape {list(operand.shape)} not to enlarge a DTensor input of "
            f"shape {list(input.shape)}"
        )
    return [
        Replicate() if dim is None or sizes[dim] == 1 else Shard(dim - missing)
        for dim in _split_dims(input)
    ]


def _local(name: str, operand: Tensor, input: DTensor) -> Tensor:
    """Returns this rank's part of the operand. The gradient returns to the operand's placements."""
    mesh, placements = input.device_mesh, _local_placements(name, operand, input)
    if not isinstance(operand, DTensor):
        operand = DTensor.from_local(operand, mesh, [Replicate()] * mesh.ndim)
    of_gradient = [
        Partial() if dim is not None and placement.is_replicate() else placement
        for dim, placement in zip(_split_dims(input), placements, strict=True)
    ]
    local: Tensor = _Unwrap.apply(operand.redistribute(mesh, placements), of_gradient)
    return local
