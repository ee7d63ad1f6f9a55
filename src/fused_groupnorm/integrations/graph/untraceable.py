"""Stand-ins for the parts of a model that Dynamo traces badly, which give the same results."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..source import fingerprint


def make_flags_plain(module: nn.Module) -> None:
    """A branch on one of NumPy's booleans breaks the graph, as if it were on a tensor."""
    if numpy := sys.modules.get("numpy"):
        attributes = vars(module)
        attributes.update({k: bool(v) for k, v in attributes.items() if type(v) is numpy.bool_})


def stand_ins(module: nn.Module) -> dict[str, Callable[..., Any]]:
    """By the name of the method that each replaces."""
    return {
        function.__name__: function
        for function, known in _FINGERPRINTS.items()
        if fingerprint(getattr(type(module), function.__name__, None)) == known
    }


def prepare_causal_attention_mask(
    self: nn.Module, n_frame: int, n_hw: int, dtype: Any, device: Any, batch_size: int | None = None
) -> Tensor:
    """HunyuanVideo 1.5 fills its mask row by row, which is thousands of nodes for each size."""
    frames = torch.arange(n_frame * n_hw, device=device) // n_hw
    mask = torch.zeros(n_frame * n_hw, n_frame * n_hw, dtype=dtype, device=device)
    mask.masked_fill_(frames > frames[:, None], -torch.inf)
    return mask if batch_size is None else mask.expand(batch_size, -1, -1)


_FINGERPRINTS = {prepare_causal_attention_mask: "d161b011c2e8"}
