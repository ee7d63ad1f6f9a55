"""Folds nearest 2x upsampling into the 3x3 convolution after it.

Of that convolution's nine taps, only four see different pixels. So a transposed convolution does
the same with 4/9 of the arithmetic, and the upsampled tensor is never written.
"""

from typing import Any

import torch
from torch.fx import Node

from ...norm.spec.sizes import is_surely
from ..analysis.axes import only_dimension
from ..analysis.calls import (
    CASTS,
    arguments_of,
    has_geometry,
    input_of,
    is_everywhere,
    is_number,
    name_of,
    set_argument,
)
from ..analysis.dtypes import unwidened
from ..analysis.values import MOST_ELEMENTS, known, set_value, value_of
from ..ops import conv_ops
from ..ops.copies import nearest_factors
from ..own_convolutions import own_convolution
from ..program import Program
from ..targets import is_target

_FRAMES = 2  # the dimension


def fold_upsampling(program: Program) -> None:
    for conv in program.nodes("conv2d"):
        given = arguments_of(conv, "conv2d")
        if not (_is_worth_folding(conv) and known(conv).rank == 4 and has_geometry(conv, 3, 1)):
            continue
        steps = _upsampling_before(given["input"])
        if not steps or any(len(step.users) > 1 for step in steps):
            continue
        source, memory = input_of(steps[-1]), program.memory
        # Backward saves the source.
        is_safe = memory.is_private(source) or not known(conv).requires_grad
        if is_safe and memory.can_move_read([source], steps[-1], conv):
            _transpose(program, conv, source, 2, 1)
            for step in steps:
                program.remove(step)


def fold_upsampling_of_frames(program: Program) -> None:
    """The same for videos. Their frames are now repeated, joined and padded while still small."""
    for conv in program.nodes("conv3d"):
        given = arguments_of(conv, "conv3d")
        if not (_is_worth_folding(conv) and known(conv).rank == 5):
            continue
        source = given["input"]
        pad = arguments_of(source, "pad")
        margin = _margin_of_frames(pad) if pad else 0
        if margin is None or (pad and not _is_only_used_once(source)):
            continue
        steps = _steps_from_upsampling(pad["input"] if pad else source)
        in_time = next((n for n in (0, 1) if _pads_by(conv, (n, 1 - margin, 1 - margin))), None)
        if not steps or in_time is None:
            continue
        for step in steps:
            _halve(program, step, 0)
        if pad:
            _halve(program, source, margin)
        # A margin of one small pixel is two large ones, so the result is cropped by two more.
        _transpose(program, conv, source, (1, 2, 2), (2 - in_time, *[1 + 2 * margin] * 2))


def spread_by_products(program: Program) -> None:
    """An inverse wavelet transform's convolutions are mere products, which cuDNN is slow at."""
    for conv in program.nodes("conv_transpose3d"):
        given = arguments_of(conv, "conv_transpose3d")
        input, weight, result = map(value_of, (given.get("input"), given.get("weight"), conv))
        if not (input and weight and result and result.order and weight.is_static):
            continue
        stride = given["stride"] if isinstance(given["stride"], tuple | list) else [given["stride"]]
        if (
            (weight.shape[:2], input.rank) == ((result.shape[1], 1), 5)
            and all(map(is_number, (*stride,) * 3, weight.shape[2:]))
            and all(is_everywhere(given[name], 0) for name in ("padding", "output_padding"))
            and is_everywhere(given["dilation"], 1)
            and input.dtype == weight.dtype == result.dtype
            and not (given["bias"] or result.requires_grad)
            and is_target(result.device)
        ):
            program.retarget(conv, conv_ops.spread, given["input"], given["weight"])
            program.restrided.add(conv)


def _is_worth_folding(conv: Node) -> bool:
    result = value_of(conv)
    if not (result and result.order):
        return False
    if result.traced_elements > MOST_ELEMENTS:
        return own_convolution(conv) is not None
    # Another call may be larger. The phase "lower" leaves the choice for small images to each call.
    if not (result.is_static or result.requires_grad):
        return True
    return result.traced_elements // result.shape[1] >= conv_ops.FEWEST_TO_FOLD


def _transpose(program: Program, conv: Node, source: Node, stride: Any, padding: Any) -> None:
    given = arguments_of(conv, name_of(conv))
    weight = known(given["weight"])
    outputs, inputs, *taps = weight.shape
    value = weight._replace(shape=(inputs, outputs, *taps[:-2], 4, 4), order=None)
    folded = program.call(conv, value, conv_ops.upsampling_weight, given["weight"])
    function = torch.conv_transpose2d if weight.rank == 4 else torch.conv_transpose3d
    arguments = source, folded, given["bias"], stride, padding
    transposed = program.call(conv, known(conv), function, *arguments)
    transposed.meta["nn_module_stack"] = conv.meta.get("nn_module_stack")  # its name in a report
    program.replace(conv, transposed)


def _factors(node: Any) -> list[int] | None:
    """Its factors, if the node is a nearest upsampling that always doubles a frame's sides."""
    given = arguments_of(node, "interpolate")
    small = value_of(given.get("input"))
    if not (small and value_of(node)):
        return None
    if given["size"] is not None:
        given["size"] = known(node).shape[2:]
    factors = nearest_factors(small.shape, given)
    if factors and given["size"] is not None and not (small.is_static and known(node).is_static):
        old, new = (each.meta.get("example_value") for each in (given["input"], node))
        if old is None or new is None:
            return None
        pairs = zip(old.shape[2:], factors, new.shape[2:], strict=True)
        factors = factors if all(is_surely(a * f == b) for a, f, b in pairs) else None
    return factors if factors and factors[-2:] == [2, 2] else None


def _upsampling_before(node: Any) -> list[Node]:
    """The upsampling that ends in this node, with any casts around it, from last to first."""
    steps = [node, input_of(node)] if name_of(node) in CASTS else [node]
    if not (_factors(steps[-1]) and value_of(node)):
        return []
    small = input_of(steps[-1])
    if known(small).dtype != known(node).dtype and unwidened(small) is not small:
        steps.append(small)
    before, after = known(input_of(steps[-1])), known(node)
    return steps if (before.dtype, before.device) == (after.dtype, after.device) else []


def _is_only_used_once(node: Any) -> bool:
    return bool(value_of(node) and known(node).order and len(node.users) == 1)


def _steps_from_upsampling(node: Any) -> list[Node]:
    """The node and all back to the upsamplings that it is made of. Empty if it is anything else."""
    if not _is_only_used_once(node):
        return []
    if _factors(node):
        return [node]
    given = arguments_of(node, "cat", "unsqueeze")
    if known(node).rank != 5 or only_dimension(given.get("dim"), 5) != _FRAMES:
        return []
    parts = [_steps_from_upsampling(part) for part in node.all_input_nodes]
    return [node, *(step for part in parts for step in part)] if all(parts) else []


def _margin_of_frames(pad: dict[str, Any]) -> int | None:
    """0 if only time is padded, and 1 if each frame's edge is repeated once. Otherwise None."""
    amounts = pad["pad"]
    if not (isinstance(amounts, tuple | list) and len(amounts) == 6):
        return None
    if all(is_number(amount, 0) for amount in amounts[:4]):
        return 0
    return 1 if pad["mode"] == "replicate" and is_everywhere(amounts[:4], 1) else None


def _pads_by(conv: Node, padding: tuple[int, ...]) -> bool:
    """Whether it is an ordinary 3x3x3 convolution with this padding."""
    own = arguments_of(conv, "conv3d")["padding"]
    own = tuple(own) if isinstance(own, tuple | list) else (own,)
    return has_geometry(conv, 3, None) and all(map(is_number, (own * 3)[:3], padding))


def _halve(program: Program, step: Node, margin: int) -> None:
    """Has the step work on frames of half the height and width."""
    if factors := _factors(step):
        set_argument(step, "size", None)
        set_argument(step, "scale_factor", (*map(float, factors[:-2]), 1.0, 1.0))
    value = known(step)
    sides = (side // 2 + margin for side in value.shape[-2:])
    set_value(step, value._replace(shape=(*value.shape[:-2], *sides)))
    step.meta.pop("example_value", None)
    program.restrided.add(step)
