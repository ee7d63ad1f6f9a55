"""MONAI's ``MetaTensor``, which computes like a plain tensor and copies its metadata along."""

from typing import Any

import torch
from torch import Tensor, nn

_IGNORES_METADATA = "torch.nn.", "monai.networks."  # the packages of such modules


def is_meta_tensor(tensor: object) -> bool:
    return type(tensor).__module__ == "monai.data.meta_tensor"


def only_carries_metadata(tensor: Tensor, module: nn.Module) -> bool:
    """Whether the module would compute the same from a plain tensor."""
    return is_meta_tensor(tensor) and all(
        type(part).__module__.startswith(_IGNORES_METADATA) for part in module.modules()
    )


def with_metadata_of(source: Any, result: Tensor) -> Any:
    """The result as a ``MetaTensor`` with the source's metadata, as MONAI makes after each op."""
    return source.update_meta([result.as_subclass(type(source))], torch.clone, [source], {})[0]
