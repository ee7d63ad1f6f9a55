"""``profile``: what each way of fusing gains on the user's own model."""

import sys
from collections.abc import Callable
from typing import Any

from .comparison import compare
from .result import Profile
from .sides import SIDES

_ROUNDS = 4


def profile(model: object, run: Callable[[Any], object], *, seconds: float = 2.0) -> Profile:
    """Compares the stock model with each way of fusing it, and leaves it as it was.

    Args:
        model: An ``nn.Module`` or a diffusers pipeline.
        run: ``run(model)`` does one step of inference or training, and returns its result. It
            must not step an optimizer.
        seconds: How long to time each side for. Each gets at least four steps.

    Returns:
        A table to print, which ends with the line to paste. Without an NVIDIA GPU nothing is
        timed, and it says what would be fused.
    """
    if not callable(run):
        raise TypeError(f"run must be a function that takes the model, not {type(run).__name__}")
    if not 0 <= seconds < float("inf"):
        raise ValueError(f"seconds must be finite and at least 0, not {seconds}")
    with compare(model, run) as comparison:
        for number, side in enumerate(SIDES, 1):
            _show(f"warming up {side.name} ({number} of {len(SIDES)})")
            comparison.warm_up(side)
        for number in range(1, _ROUNDS + 1) if comparison.is_timed else ():
            _show(f"timing, round {number} of {_ROUNDS}")
            comparison.take_turns(seconds / _ROUNDS)
        return comparison.result()


def _show(progress: str) -> None:
    print(f"fused_groupnorm.profile: {progress}", file=sys.stderr, flush=True)
