"""Questions about sizes that may be symbolic."""

import torch


def is_surely(condition: bool | torch.SymBool) -> bool:
    """False if the answer depends on a tensor's values, as the batch size of ``x[mask]`` does."""
    if isinstance(condition, bool) and not torch.compiler.is_compiling():
        return condition
    # Slow to import, but loaded already wherever sizes are symbolic.
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)
