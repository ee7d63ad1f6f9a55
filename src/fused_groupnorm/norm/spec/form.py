"""A call's ``Form``: how its output is padded, and which kind of norm it computes."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ...context import is_jit_tracing

PAD_MODES = "constant", "replicate", "reflect"
UNSET = "unset"  # leaves the border unwritten, for the graph pass, which fills it itself

GROUP = "group"
RMS = "rms"  # over the channels of each position
CLAMPED_RMS = "clamped_rms"  # like RMS, but eps is a lower bound on the L2 norm

_MOST_POSITIONS = 2**31 - 1
_MOST_CORNER_COPIES = 1024  # border elements per corner element, all of which one thread writes


class Form(NamedTuple):
    pad: tuple[int, ...] = ()  # as in F.pad: before and after, from the last dimension
    pad_mode: str = "constant"
    norm: str = GROUP

    def margins(self, rank: int) -> list[tuple[int, int]]:
        """Returns the padding before and after each of ``rank`` dimensions, first to last."""
        pairs = [(self.pad[i - 2], self.pad[i - 1]) for i in range(len(self.pad), 0, -2)]
        return [(0, 0)] * (rank - len(pairs)) + pairs

    def padded(self, shape: Sequence[int]) -> tuple[int, ...]:
        margins = self.margins(len(shape))
        return tuple(size + margins[dim][0] + margins[dim][1] for dim, size in enumerate(shape))

    def without_padding(self) -> "Form":
        return Form((), "constant", self.norm)


PLAIN = Form()


def checked_form(pad: Any, pad_mode: object, norm: str = GROUP) -> Form:
    if not isinstance(pad_mode, str) or pad_mode not in PAD_MODES:
        raise ValueError(f"pad_mode must be one of {list(PAD_MODES)}, but got {pad_mode!r}")
    if pad is None:
        return PLAIN if norm == GROUP else Form((), "constant", norm)
    if not isinstance(pad, (tuple, list)) or not all(_is_integer(amount) for amount in pad):
        raise TypeError(f"pad must be a tuple of ints, but got {pad!r}")
    if len(pad) % 2:
        raise RuntimeError(f"Expected pad to have two amounts for each dimension, but got {pad}")
    if is_jit_tracing() and any(isinstance(amount, torch.Tensor) for amount in pad):
        raise RuntimeError(
            "torch.jit.trace would fix a pad that is computed from sizes at its present value. "
            "Leave pad out, and apply F.pad to the result"
        )
    amounts = [n if isinstance(n, (int, torch.SymInt)) else operator.index(n) for n in pad]
    return Form(tuple(amounts), pad_mode, norm)  # type: ignore[arg-type]


def check_padding(form: Form, shape: list[int]) -> None:
    is_constant = form.pad_mode in ("constant", UNSET)
    most = len(shape) if is_constant else min(len(shape) - 1, 3)
    given = f"but got pad={form.pad} and pad_mode={form.pad_mode!r} for shape {shape}"
    if len(form.pad) > 2 * most:
        raise RuntimeError(f"Expected pad to cover at most {most} dimensions, {given}")
    for dim, (before, after) in enumerate(form.margins(len(shape))):
        size = shape[dim]
        if before == 0 and after == 0:
            continue
        cropped, padded = size + min(before, 0) + min(after, 0), size + before + after
        if cropped < 0 if is_constant else size < 1 or padded < 1:
            raise RuntimeError(f"Expected pad to leave something of dimension {dim}, {given}")
        if form.pad_mode == "reflect" and max(before, after) >= size:
            raise RuntimeError(f"Expected pad to be less than the size of dimension {dim}, {given}")


def kernels_can_pad(form: Form, shape: Sequence[int]) -> bool:
    """Whether the padding suits the kernels: up to three spatial dimensions, by small margins."""
    if not form.pad:
        return True
    margins = form.margins(len(shape))
    return (
        len(shape) <= 5
        and all(amount == 0 for pair in margins[:2] for amount in pair)
        and all(amount >= 0 for amount in form.pad)
        and math.prod(shape[2:]) > 1
        and math.prod(form.padded(shape)[2:]) <= _MOST_POSITIONS
        and math.prod([1 + before + after for before, after in margins]) <= _MOST_CORNER_COPIES
    )


def _is_integer(amount: object) -> bool:
    if isinstance(amount, (int, torch.SymInt)):
        return not isinstance(amount, bool)
    return hasattr(amount, "__index__")
