"""Folds nearest 2x upsampling into the 3x3 convolution after it.

Of that convolution's nine taps, only four see different pixels. So a transposed convolution does
the same with 4/9 of the arithmetic, and the upsampled tensor is never written.
"""

from typing import Any

import torch
from torch.fx import Node

from .. import operations
from ..calls import CASTS, arguments_of, has_geometry, input_of, name_of
from ..copies import nearest_factors
from ..program import Program
from ..values import known, value_of
from .casts import unwidened
from .regions import MOST_ELEMENTS

# The weight is folded in each call, since LoRA merges change it unseen. That has to pay.
_FEWEST_POSITIONS = 2**15


def fold_upsampling(program: Program) -> None:
    for conv in program.nodes("conv2d"):
        given, result = arguments_of(conv, "conv2d"), value_of(conv)
        if not (result and result.order and result.rank == 4 and has_geometry(conv, 3, 1)):
            continue
        steps = _upsampling_before(given["input"])
        if not steps or any(len(step.users) > 1 for step in steps):
            continue
        source, weight, memory = input_of(steps[-1]), given["weight"], program.memory
        if not (
            result.elements // result.shape[1] >= _FEWEST_POSITIONS
            and result.elements <= MOST_ELEMENTS
            and memory.can_move_read([source], steps[-1], conv)
            and (memory.is_private(source) or not result.requires_grad)  # backward saves it
        ):
            continue
        outputs, inputs = known(weight).shape[:2]
        value = known(weight)._replace(shape=(inputs, outputs, 4, 4), order=None)
        folded = program.call(conv, value, operations.upsampling_weight, weight)
        arguments = source, folded, given["bias"], 2, 1
        program.replace(conv, program.call(conv, result, torch.conv_transpose2d, *arguments))
        for step in steps:
            program.remove(step)


def _upsampling_before(node: Any) -> list[Node]:
    """Last first: the upsampling, and the casts to float32 and back that may surround it."""
    steps = [node, input_of(node)] if name_of(node) in CASTS else [node]
    given = arguments_of(steps[-1], "interpolate")
    if not (given and value_of(given["input"]) and value_of(node)):
        return []
    small = given["input"]
    is_for_any_size = given["size"] is None or known(small).is_static
    if not is_for_any_size or nearest_factors(known(small).shape, given) != [2, 2]:
        return []
    if known(small).dtype != known(node).dtype and unwidened(small) is not small:
        steps.append(small)
    before, after = known(input_of(steps[-1])), known(node)
    return steps if (before.dtype, before.device) == (after.dtype, after.device) else []
