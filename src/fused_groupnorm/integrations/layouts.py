"""Which memory layout the activations of swapped modules get.

Other code may mishandle a layout that it never meets in the stock model. So whatever leaves our
code has stock's layout, unless the user has asked for channels-last.
"""

from typing import Any

from torch import Tensor

from ..channels_last.choice import ChannelsLastChoice, keeps_channels_last
from ..compat import STOCK_NORM_KEEPS_LAYOUT

# Pickles of versions 0.2 and 0.3 look for the class here.
__all__ = [
    "ChannelsLastChoice",
    "as_stock_reads",
    "has_channels_last_weight",
    "keeps_channels_last",
]


def as_stock_reads(input: Tensor) -> Tensor:
    """Returns the input in the layout that gives our result, and its gradient, stock's layout."""
    return input if STOCK_NORM_KEEPS_LAYOUT else input.contiguous()


def has_channels_last_weight(conv: Any) -> bool:
    """Whether the weight is channels-last, which makes the result so whatever the input is."""
    weight = conv.weight
    return bool(weight.dim() > 3 and weight.stride(1) == 1 and weight.stride(-1) > 1)
