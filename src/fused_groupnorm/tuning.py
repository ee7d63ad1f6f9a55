"""``autotune``: times the planner's leading plans on this GPU, and keeps the winners."""

import contextlib
from collections.abc import Iterator

from .norm.execution import dispatch
from .norm.launching import trials


@contextlib.contextmanager
def autotune() -> Iterator[None]:
    """Tunes each new call that any thread makes inside the block, forward and backward.

    Later calls and later processes use the winners, which may change the last bits of results.
    Nothing is tuned while a CUDA graph is captured.
    """
    token = object()
    trials.open_blocks.add(token)
    dispatch.forget_calls()
    try:
        yield
    finally:
        trials.open_blocks.discard(token)
        dispatch.forget_calls()
