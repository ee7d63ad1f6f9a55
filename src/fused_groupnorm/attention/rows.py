"""Attention as two matrix products with float32 scores, some rows at a time.

PyTorch's fast kernels take heads of up to 256 channels. Its kernel for wider ones reaches a sixth
of the rate of a plain product on an H100.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import compat
from ..jit.limits import DeviceLimits
from .launch import weights_of

WIDEST_FAST_HEAD = 256

# Scores and weights then take 18 times the keys' memory, which is well below a VAE's peak.
_ROWS_PER_CHANNEL = 6
MOST_TIMES_THE_KEYS = 3 * _ROWS_PER_CHANNEL + 2
_ALIGNMENT = 8  # of a row, in elements, without which cuBLAS takes slow kernels
_FEWEST_PRODUCTS = 2**31  # below it, the host's time for our calls outweighs the gain
_BYTES_PER_SCORE = 12  # a float32 and a 16-bit number, each written and read
_PYTORCH_FLOPS_PER_CYCLE = 520  # of one SM, measured on an H100


def pays(heads: int, queries: int, keys: int, width: int, limits: DeviceLimits) -> bool:
    """Whether moving the scores takes less than half the time of PyTorch's kernel."""
    cycles_of_pytorch = 4 * width / _PYTORCH_FLOPS_PER_CYCLE
    is_cheap = _BYTES_PER_SCORE / limits.sm_bytes_per_cycle < cycles_of_pytorch / 2
    return is_cheap and heads * queries * keys * width >= _FEWEST_PRODUCTS


def fewest_bytes(key: Tensor) -> int:
    """What ``attend`` takes beside its result, for the fewest rows at a time."""
    is_copied = key.shape[2] % _ALIGNMENT or min(key.shape[:2]) > 1
    return 3 * key.numel() * key.itemsize * bool(is_copied) + _ALIGNMENT * _bytes_of_row(key)


def _bytes_of_row(key: Tensor) -> int:
    samples, heads, keys, width = key.shape
    return samples * heads * (_BYTES_PER_SCORE // 2 * (keys + _ALIGNMENT) + 4 * width)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float,
    result: Tensor,
    spare_bytes: int | None = None,
) -> None:
    """Fills ``result``. All have rank 4 and the same heads, and the scale is positive.

    ``spare_bytes`` limits what it takes beyond ``fewest_bytes``.
    """
    most = _ROWS_PER_CHANNEL * key.shape[3]
    if spare_bytes is not None:
        most = min(most, (1 + spare_bytes // (_ALIGNMENT * _bytes_of_row(key))) * _ALIGNMENT)
    heads, queries, keys = query.shape[:2], query.shape[2], key.shape[2]
    if extra := -keys % _ALIGNMENT:
        key, value = (F.pad(tensor, (0, 0, 0, extra)) for tensor in (key, value))
    query, key, value = query.flatten(0, 1), key.flatten(0, 1).mT, value.flatten(0, 1)
    turns = -(-queries // most)
    rows = -(-queries // (turns * _ALIGNMENT)) * _ALIGNMENT
    for first in range(0, queries, rows):
        part = slice(first, first + rows)
        scores, factor = compat.product_in_float32(query[:, part], key), scale
        if mask is not None:
            real = scores.unflatten(0, heads)[..., :keys]
            own = mask.expand(*heads, queries, keys)[:, :, part]
            if mask.dtype == torch.bool:
                real.masked_fill_(~own, -torch.inf)
            else:
                torch.add(own, real, alpha=scale, out=real)
                factor = 1.0
            del real
        weights, shares = weights_of(scores, keys, factor, query.dtype)
        del scores
        sums = compat.product_in_float32(weights, value)
        del weights
        torch.mul(sums.unflatten(0, heads), shares.unflatten(0, heads), out=result[:, :, part])
