"""Spells a tensor's few repeats along its channels as a ``cat``, which can keep any layout."""

import torch

from ..analysis.calls import input_of, is_number, repeats_of
from ..analysis.values import value_of
from ..program import Program

_MOST_REPEATS = 8


def join_repeated_channels(program: Program) -> None:
    for node in program.nodes("repeat"):
        source, counts = input_of(node), repeats_of(node)
        before, after = value_of(source), value_of(node)
        if not (before and after and before.rank == len(counts) > 3) or after.requires_grad:
            continue
        count = counts.pop(1)
        is_few = count in range(2, _MOST_REPEATS + 1)
        if (
            isinstance(count, int)
            and is_few
            and after.order
            and all(is_number(other, 1) for other in counts)
        ):
            program.replace(node, program.call(node, after, torch.cat, [source] * count, 1))
