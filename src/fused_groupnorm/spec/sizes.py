"""Questions about sizes that may be symbolic."""

import torch

_IS_BEFORE_2_8 = torch.__version__ < (2, 8)


def is_surely(condition: bool | torch.SymBool) -> bool:
    """False if the answer depends on a tensor's values, as the batch size of ``x[mask]`` does."""
    if isinstance(condition, bool) and not torch.compiler.is_compiling():
        return condition
    # Slow to import, but loaded already wherever sizes are symbolic.
    from torch.fx.experimental import symbolic_shapes

    if _IS_BEFORE_2_8:  # whose Dynamo cannot trace the other
        return symbolic_shapes.guard_size_oblivious(condition)
    return symbolic_shapes.statically_known_true(condition)
