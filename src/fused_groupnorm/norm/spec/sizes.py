"""Questions about sizes that may be symbolic."""

import torch

from ... import compat


def is_surely(condition: bool | torch.SymBool) -> bool:
    """False if the answer depends on a tensor's values, as the batch size of ``x[mask]`` does."""
    if isinstance(condition, bool) and not torch.compiler.is_compiling():
        return condition
    return compat.is_statically_true(condition)
