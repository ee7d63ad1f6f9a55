"""Exact GroupNorm of a tensor that is only ever seen one tile at a time. For inference."""

from collections.abc import Iterable

import torch
from torch import Tensor

from . import context
from .norm.execution.spatial_terms import run_with_any_terms, with_per_channel_add
from .norm.reference import shards
from .norm.sharding.shard import ShardCall
from .norm.spec.activations import DEFAULT_NEGATIVE_SLOPE, Activation, checked_activation
from .norm.spec.dtypes import real_dtype
from .norm.spec.operands import Operands
from .norm.spec.validation import checked_out_dtype, plain_numbers


def tile_moments(tile: Tensor, num_groups: int, *, add: Tensor | None = None) -> Tensor:
    """The moments of ``tile + add``, for ``merge_moments``.

    Args:
        tile: ``[N, C, *]``: all samples and channels of some positions, or of none.
        num_groups: How many groups the ``C`` channels form.
        add: As in ``group_norm``. Pass the same to ``normalize_tile``.

    Returns:
        A small tensor on the tile's device. It may be moved, but its contents are private.
    """
    operands = Operands(tile, add=add)
    num_groups, _ = plain_numbers(num_groups, 0.0)
    checked_out_dtype(operands, num_groups, None, False, is_shard=True)
    _refuse_gradients(operands)
    operands = with_per_channel_add(operands)
    moments = ShardCall(operands, num_groups, Activation(), operands.input.dtype).moments()
    return _for_each_channel(moments, operands.input.shape[1] // num_groups)


def merge_moments(moments: Iterable[Tensor]) -> Tensor:
    """The moments of tiles that do not overlap, taken together. Results can be merged again."""
    parts = list(moments)
    if not parts:
        raise ValueError("moments must hold the moments of at least one tile")
    for part in parts:
        _check_moments(part)
    if len(kinds := {_kind(part) for part in parts}) > 1:
        raise RuntimeError(f"Expected moments of tiles of one tensor, but got {sorted(kinds)}")
    merged = shards.merged(torch.stack(parts)[:, :, :, 0])
    return _for_each_channel(merged, parts[0].shape[2])


def normalize_tile(
    tile: Tensor,
    moments: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    negative_slope: float = DEFAULT_NEGATIVE_SLOPE,
    add: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """The tile's part of ``group_norm`` of the whole tensor, whose merged ``moments`` are given.

    The other arguments are those of ``group_norm``.
    """
    operands = Operands(tile, weight, bias, add, scale, shift)
    asked = checked_activation(activation, negative_slope)
    _check_moments(moments)
    num_groups, eps = plain_numbers(moments.shape[1], eps)
    autocast = context.is_autocast(tile)
    out_dtype = checked_out_dtype(operands, num_groups, out_dtype, autocast, is_shard=True)
    _refuse_gradients(operands)

    def run(
        fused: Operands, num_groups: int, eps: float, activation: Activation, dtype: torch.dtype
    ) -> Tensor:
        input = fused.input
        shape = input.shape[0], num_groups, max(input.shape[1] // num_groups, 1), 4
        if (moments.shape, moments.dtype, moments.device) != (
            shape,
            real_dtype(input),
            input.device,
        ):
            raise RuntimeError(
                f"Expected moments of {shape[0]} samples and {input.shape[1]} channels in "
                f"{real_dtype(input)} on {input.device} for this tile, but got {_kind(moments)}"
            )
        stack = moments[None, :, :, 0].clone(memory_format=torch.contiguous_format)  # to align it
        return ShardCall(fused, num_groups, activation, dtype).forward(stack, eps)[0]

    return run_with_any_terms(run, operands, num_groups, eps, asked, out_dtype)


def _for_each_channel(moments: Tensor, group_channels: int) -> Tensor:
    """Repeats each group's moments per channel, so their shape gives C without a GPU sync."""
    return moments.unsqueeze(2).repeat(1, 1, max(group_channels, 1), 1)


def _kind(moments: Tensor) -> str:
    samples, groups, group_channels, _ = moments.shape
    return (
        f"{samples} samples and {groups * group_channels} channels in {groups} groups, "
        f"in {moments.dtype} on {moments.device}"
    )


def _check_moments(moments: object) -> None:
    expected = "moments must come from tile_moments or merge_moments"
    if not isinstance(moments, Tensor):
        raise TypeError(f"{expected}, but got {type(moments).__name__}")
    if moments.dim() != 4 or moments.shape[3] != 4 or 0 in moments.shape[1:]:
        raise ValueError(f"{expected}, but got a tensor of shape {list(moments.shape)}")


def _refuse_gradients(operands: Operands) -> None:
    if context.needs_autograd(operands):
        raise RuntimeError(
            "A tile's gradient depends on the other tiles, so the tile functions are for "
            "inference. Call them under torch.no_grad()"
        )
