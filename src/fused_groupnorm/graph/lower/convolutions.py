"""Chooses cheaper forms of some convolutions, and of the casts that autocast puts before them."""

import operator
from typing import Any

import torch

from ...strided import launch
from ..analysis.calls import (
    CONVOLUTIONS,
    arguments_of,
    has_geometry,
    input_of,
    name_of,
    set_argument,
)
from ..analysis.dtypes import HALF_DTYPES, dtype_read_by
from ..analysis.values import MOST_ELEMENTS, known, value_of
from ..ops import autograd_ops, conv_ops
from ..ops.orders import channels_last
from ..program import Program, readers


def multiply_pointwise(program: Program) -> None:
    """In channels-last, a pointwise convolution is a ``linear``, which adds a bias for free."""
    for conv in program.nodes("conv2d", "conv3d"):
        if conv in program.channels_last and has_geometry(conv, 1, 0):
            given, value = arguments_of(conv, name_of(conv)), known(conv)
            # In training it also gives the weight's gradient the right strides by itself.
            trains = conv in program.mends_weight_gradient and all(
                known(input).dtype == value.dtype for input in conv.all_input_nodes
            )
            is_huge = max(value.elements, known(given["input"]).elements) > MOST_ELEMENTS
            # In float32, only convolutions use tensor cores by default.
            if value.dtype in HALF_DTYPES and (
                trains or ((given["bias"] or is_huge) and not value.requires_grad)
            ):
                arguments = given["input"], given["weight"], given["bias"]
                program.retarget(conv, conv_ops.pointwise_convolution, *arguments)
                program.mends_weight_gradient.discard(conv)


def choose_folding_in_each_call(program: Program) -> None:
    """Where the size is not fixed, folded upsampling may be too small to pay for its weight."""
    for conv in program.nodes("conv_transpose2d"):
        given, value = arguments_of(conv, "conv_transpose2d"), value_of(conv)
        folded: Any = given.get("weight")
        is_folded = getattr(folded, "target", None) is conv_ops.upsampling_weight
        if (
            is_folded
            and conv in program.channels_last
            and value
            and not (value.is_static or value.requires_grad)
        ):
            arguments = given["input"], input_of(folded), given["bias"]
            program.retarget(conv, conv_ops.upsampling_convolution, *arguments)
            program.graph.erase_node(folded)


def convolve_frames_as_images(program: Program) -> None:
    """Uses ``conv2d`` for volumes of one frame, where cuDNN's may lack tensor cores."""
    for conv in program.nodes("conv3d"):
        if conv in program.single_frames - program.mends_weight_gradient:
            program.retarget(conv, conv_ops.frame_convolution, **arguments_of(conv, "conv3d"))


def lay_out_large_weights(program: Program) -> None:
    for conv in program.nodes(*CONVOLUTIONS) if program.permissions.runs_eagerly else ():
        weight: Any = arguments_of(conv, *CONVOLUTIONS).get("weight")
        value = value_of(weight)
        if not (conv in program.channels_last and value) or known(conv).requires_grad:
            continue
        is_copied = not value.is_dense_in(channels_last(value.rank))
        if (
            is_copied
            and value.elements >= launch.FEWEST_ELEMENTS
            and value.dtype == known(conv).dtype
        ):
            set_argument(
                conv,
                "weight",
                program.call(conv, value, conv_ops.laid_out_weight, weight, input_of(conv)),
            )


def fork_for_autocast(program: Program) -> None:
    """In training, casts a float32 result once for all convolutions that read it."""
    for norm in program.norms():
        value, users = known(norm), readers(norm)
        dtypes = {user: dtype_read_by(user, norm) for user in users}
        casting = [user for user in users if dtypes[user] in HALF_DTYPES]
        if not (value.dtype == torch.float32 and value.requires_grad and len(users) > 1):
            continue
        if len({dtypes[user] for user in casting}) != 1 or not program.memory.is_private(norm):
            continue
        place, narrow = norm.next, value._replace(dtype=known(casting[0]).dtype)
        fork = program.call(place, value, autograd_ops.forked, norm, narrow.dtype, len(casting))
        wide = program.call(place, value, operator.getitem, fork, 0)
        for number, user in enumerate(casting, 1):
            user.replace_input_with(
                norm, program.call(place, narrow, operator.getitem, fork, number)
            )
        for user in users:
            user.replace_input_with(norm, wide)
