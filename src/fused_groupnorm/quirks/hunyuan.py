"""The parts of Hunyuan's VAEs that Dynamo traces badly."""

import sys
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from .source import fingerprint

# These modules only branch on their flags, so the type of a flag cannot show.
_PACKAGE = "diffusers.models.autoencoders.autoencoder_kl_hunyuan"
_MASK_METHOD, _MASK_FINGERPRINT = "prepare_causal_attention_mask", "d161b011c2e8"


def stand_ins(module: nn.Module) -> dict[str, Any]:
    if not type(module).__module__.startswith(_PACKAGE):
        return {}
    # A branch on one of NumPy's booleans breaks the graph, as if it were on a tensor.
    flag, own = sys.modules["numpy"].bool_, vars(module)
    found: dict[str, Any] = {
        name: bool(value) for name, value in own.items() if type(value) is flag
    }
    is_known = fingerprint(getattr(type(module), _MASK_METHOD, None)) == _MASK_FINGERPRINT
    if is_known and _MASK_METHOD not in own:
        found[_MASK_METHOD] = MethodType(prepare_causal_attention_mask, module)
    return found


def prepare_causal_attention_mask(
    self: nn.Module, n_frame: int, n_hw: int, dtype: Any, device: Any, batch_size: int | None = None
) -> Tensor:
    """HunyuanVideo 1.5 fills its mask row by row, which is thousands of nodes for each size."""
    frames = torch.arange(n_frame * n_hw, device=device) // n_hw
    never = torch.full((), -torch.inf, dtype=dtype, device=device)
    mask = torch.where(frames > frames[:, None], never, 0)
    return mask if batch_size is None else mask.expand(batch_size, -1, -1)
