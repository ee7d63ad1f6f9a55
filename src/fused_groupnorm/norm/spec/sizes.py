"""Questions about sizes that may be symbolic."""

import torch

from ... import compat


def is_surely(condition: bool | torch.SymBool) -> bool:
    """Whether ``condition`` is known to hold. False if it depends on data, as in ``x[mask]``."""
    if isinstance(condition, bool) and not torch.compiler.is_compiling():
        return condition
    return compat.is_statically_true(condition)
