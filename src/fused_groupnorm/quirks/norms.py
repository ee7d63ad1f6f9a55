"""Recognises the modules that are norms, before any of them has run."""

import inspect
import re
from collections.abc import Iterable
from typing import Any

from torch import nn

_NORMS = nn.GroupNorm, nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d
_CONVOLUTIONS = nn.Conv2d, nn.Conv3d
_RMS_NAME = re.compile("rms_?norm|pixel_?norm", re.IGNORECASE)


def norm_modules(modules: Iterable[nn.Module]) -> set[nn.Module]:
    """Those that are norms. An RMS norm shows only by its name and a convolution beside it."""
    found = set()
    for module in modules:
        is_leaf = next(module.children(), None) is None
        if isinstance(module, _NORMS) or (is_leaf and calls_group_norm(type(module))):
            found.add(module)
        named = [child for child in module.children() if _RMS_NAME.search(type(child).__name__)]
        if named and any(isinstance(part, _CONVOLUTIONS) for part in module.modules()):
            found.update(named)
    return found


def calls_group_norm(cls: Any) -> bool:
    """Whether the class's forward names the function, as the norms of EDM's code do."""
    forward = inspect.getattr_static(cls, "forward")
    return inspect.isfunction(forward) and "group_norm" in forward.__code__.co_names
