"""Copies in 8-byte words, which are quick for strips of any size and in host memory."""

import torch
from torch import Tensor

WORD = torch.int64


def copy_in_words(target: Tensor, source: Tensor) -> Tensor:
    """``target.copy_(source)``, which is quicker where their channels are innermost."""
    if target.dim() > 1 and target.dtype == source.dtype:
        to, of = (in_words(tensor.movedim(1, -1)) for tensor in (target, source))
        if to.dtype == of.dtype:
            to.copy_(of)
            return target
    return target.copy_(source)


def in_words(tensor: Tensor) -> Tensor:
    """A view in 8-byte words if possible. PyTorch's strided copy moves one element per load."""
    per_word = WORD.itemsize // tensor.itemsize
    counts = tensor.shape[-1], tensor.storage_offset(), *tensor.stride()[:-1]
    fits = tensor.stride(-1) == 1 and not any(count % per_word for count in counts)
    return tensor.view(WORD) if fits and not tensor.is_neg() else tensor
