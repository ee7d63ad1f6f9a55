"""Attention with wide heads, as a rewritten graph calls it."""

import torch.nn.functional as F
from torch import Tensor

from ...attention import rows
from ...context import may_launch
from ...jit import devices
from ...jit.errors import KernelError, recover
from .orders import Order, strides_in


def wide_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float | None,
    order: Order,
    spare_bytes: int | None = None,
) -> Tensor:
    """``scaled_dot_product_attention`` without gradients. ``order`` is that of its result."""
    samples, heads, queries, width = query.shape
    if may_launch() and devices.is_usable(query.device):
        try:
            limits = devices.open_device(query.device).limits
            if rows.pays(samples * heads, queries, key.shape[2], width, limits):
                shape = samples, heads, queries, value.shape[3]
                result = query.new_empty_strided(shape, strides_in(order, shape))
                rows.attend(query, key, value, mask, scale or width**-0.5, result, spare_bytes)
                return result
        except KernelError as error:
            recover(error)
    return F.scaled_dot_product_attention(query, key, value, mask, scale=scale)
