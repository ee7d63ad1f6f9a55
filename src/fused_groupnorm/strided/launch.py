"""Runs the strided kernel, where that is worth its host time."""

import functools
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import compat, context
from ..jit import devices
from ..jit.divisor import divisor
from ..jit.elements import ELEMENTS
from ..jit.errors import KernelError, recover
from ..jit.kernel import KernelLaunch
from ..jit.library import ParameterBuffer
from .variant import BLOCK_THREADS, MOST_SOURCES, Dimension, Formula, Parameters, StridedVariant
from .walk import VECTOR_BYTES, Access, Layout, Walk, walk_over

FEWEST_ELEMENTS = 2**22  # below this, our call's host time outweighs the gain

_PLANS_REMEMBERED = 2048
_buffer = ParameterBuffer(Parameters)
_pack_addresses = [struct.Struct(f"={count}Q").pack_into for count in range(2 + MOST_SOURCES)]

# A tensor's shape, strides, dtype, device, and address modulo VECTOR_BYTES.
_Signature = tuple[Sequence[int], tuple[int, ...], torch.dtype, torch.device, int]


class _Plan(NamedTuple):
    launch: KernelLaunch
    parameters: bytes  # but for the addresses
    signatures: Sequence[_Signature]


def copy(target: Tensor, source: Tensor) -> Tensor:
    """``target.copy_(source)``, for tensors that share no memory."""
    return target if has_written(target, (source,)) else target.copy_(source)


def has_written(
    target: Tensor,
    sources: Sequence[Tensor],
    activation: str | None = None,
    formula: Formula = Formula.SUM,
) -> bool:
    """Computes ``activation(formula(*sources))`` in float, or leaves that to the caller.

    The sources broadcast to the target, and share no memory with it.
    """
    if target.numel() < FEWEST_ELEMENTS or not context.may_launch():
        return False
    tensors = target, *sources
    if not all(map(_is_plain, tensors)) or context.needs_autograd(tensors):
        return False
    addresses = [tensor.data_ptr() for tensor in tensors]
    signatures = [
        (tensor.shape, tensor.stride(), tensor.dtype, tensor.device, address % VECTOR_BYTES)
        for tensor, address in zip(tensors, addresses, strict=True)
    ]
    if not devices.is_usable(target.device) or not (
        plan := _plan(formula, activation, *signatures)
    ):
        return False
    try:
        _start(plan, tensors, addresses)
    except KernelError as error:
        recover(error)
        return False
    return True


def _start(plan: _Plan, tensors: Sequence[Tensor], addresses: list[int]) -> None:
    start = devices.open_device(tensors[0].device).bind(plan.launch, plan.signatures)
    memory, pointers = _buffer.memory_and_pointers
    memory.raw = plan.parameters
    _pack_addresses[len(addresses)](memory, 0, *addresses)
    start(pointers)


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in context.PLAIN_TYPES and not (
        tensor.is_neg() or compat.is_batched(tensor) or compat.may_have_no_memory(tensor)
    )


@functools.lru_cache(_PLANS_REMEMBERED)
def _plan(formula: Formula, activation: str | None, *signatures: _Signature) -> _Plan | None:
    shapes, _, dtypes, places, _ = zip(*signatures, strict=True)
    if len(set(places)) > 1 or not ELEMENTS.keys() >= set(dtypes):
        return None
    assert torch.broadcast_shapes(*shapes) == shapes[0]
    walk = walk_over(shapes[0], [_layout(each, len(shapes[0])) for each in signatures])
    if walk is None:
        return None
    if formula is Formula.SUM and activation is None and dtypes == dtypes[:1] * 2:
        formula = Formula.COPY
    if formula is Formula.COPY and len(walk.dimensions) < 2 and walk.accesses == (Access.VECTOR,):
        return None  # PyTorch is as fast
    sources = tuple(zip(dtypes[1:], walk.accesses, strict=True))
    variant = StridedVariant(formula, activation, walk.width, dtypes[0], sources)
    launch = KernelLaunch(variant, -(-walk.vectors // BLOCK_THREADS), BLOCK_THREADS, 0)
    return _Plan(launch, _packed(walk), signatures)


def _layout(signature: _Signature, rank: int) -> Layout:
    shape, strides, dtype, _, misalignment = signature
    broadcast = (stride * (size > 1) for size, stride in zip(shape, strides, strict=True))
    return Layout((*[0] * (rank - len(shape)), *broadcast), dtype.itemsize, misalignment)


def _packed(walk: Walk) -> bytes:
    def words(numbers: Sequence[int]) -> bytes:
        return struct.pack(f"={len(numbers)}I", *numbers)

    fields: dict[str, Any] = {"target": 0, "sources": b"", "steps": words(walk.steps)}
    dimensions = (Dimension(size=divisor(n), strides=words(steps)) for n, steps in walk.dimensions)
    return Parameters(
        **fields, vectors=walk.vectors, rank=len(walk.dimensions), dimensions=b"".join(dimensions)
    )
