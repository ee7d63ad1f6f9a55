"""Gives attention with a wide head, as a VAE has it, to plain matrix products."""

import torch

from ... import compat
from ...attention.rows import WIDEST_FAST_HEAD
from ..analysis.calls import arguments_of, is_number
from ..analysis.dtypes import HALF_DTYPES
from ..analysis.values import known, value_of
from ..ops import attention_ops
from ..program import Program

_ATTENTION = "scaled_dot_product_attention"


def multiply_wide_attention(program: Program) -> None:
    for node in program.nodes(_ATTENTION) if compat.CAN_MULTIPLY_IN_FLOAT32 else ():
        given, result = arguments_of(node, _ATTENTION), value_of(node)
        operands = [given.get(name) for name in ("input", "key", "value")]
        if not (result and result.order and result.rank == 4 and all(map(value_of, operands))):
            continue
        mask, scale = given["attn_mask"], given["scale"]
        kinds = {(v.dtype, v.rank, v.shape[:2]) for v in (result, *map(known, operands))}
        if (
            len(kinds) == 1
            and result.dtype in HALF_DTYPES
            and not result.requires_grad
            and known(operands[0]).shape[3] > WIDEST_FAST_HEAD
            and (
                mask is None or (value_of(mask) and known(mask).dtype in (torch.bool, result.dtype))
            )
            and (scale is None or (type(scale) is float and scale > 0))
            and is_number(given["dropout_p"], 0)
            and given["is_causal"] is False
        ):
            program.retarget(
                node, attention_ops.wide_attention, *operands, mask, scale, result.order
            )
