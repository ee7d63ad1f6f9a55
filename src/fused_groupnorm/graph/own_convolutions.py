"""Which convolutions our kernel can run, whatever their size."""

from typing import Any, NamedTuple

from torch.fx import Node

from ..convolution.layer import SIDE, has_supported_widths
from ..convolution.variant import OPERAND_DTYPES
from . import targets
from .analysis.calls import arguments_of, input_of, is_everywhere, name_of
from .analysis.dtypes import HALF_DTYPES
from .analysis.norm_call import NormCall
from .analysis.values import known, value_of
from .ops import conv_ops
from .ops.routes import Geometry

NAMES = "conv2d", "conv3d", "conv_transpose2d", "conv_transpose3d"


class OwnConvolution(NamedTuple):
    input: Node
    weight: Node  # before it was folded, if it upsamples
    bias: Node | None
    upsamples: bool
    padding: tuple[int, int, int]  # the zeros in time, height and width

    def geometry(self, norm_before: bool, norm_after: bool) -> Geometry:
        outputs, _, *taps = known(self.weight).shape
        return outputs, (1, *taps)[-3], self.upsamples, self.padding, (norm_before, norm_after)


def own_convolution(node: Node) -> OwnConvolution | None:
    given, result = arguments_of(node, *NAMES), value_of(node)
    if not (given and result and result.dtype in HALF_DTYPES) or result.requires_grad:
        return None
    input, weight, bias = given["input"], given["weight"], given["bias"]
    if upsamples := "transpose" in name_of(node):
        if getattr(weight, "target", None) is not conv_ops.upsampling_weight:
            return None
        weight = input_of(weight)
    if not (is_operand(weight) and is_operand(bias) and value_of(input)):
        return None
    outputs, channels, *taps = known(weight).shape
    padding = _padding(given, len(taps), upsamples)
    fits = (
        padding
        and known(weight).is_static
        and known(weight).rank == result.rank
        and taps[-2:] == [SIDE, SIDE]
        and known(input).dtype == result.dtype
        and has_supported_widths(channels, outputs)
        and targets.has_convolution_kernel(result.device)
    )
    return OwnConvolution(input, weight, bias, upsamples, padding) if fits else None


def is_operand(node: Any) -> bool:
    """Whether it is absent, or a tensor that the kernels can read numbers from."""
    value = value_of(node)
    return node is None or bool(
        value and value.dtype in OPERAND_DTYPES and targets.is_target(value.device)
    )


def takes_terms_of(call: NormCall) -> bool:
    """Whether the kernel can read the norm's weight, bias, scale and shift, and give its dtype."""
    input, terms = known(call.input), (call.scale, call.factor, call.shift)
    return (
        call.out_dtype == input.dtype
        and not (call.slope or call.term_upsampling)
        and all(map(is_operand, (call.weight, call.bias, *terms)))
        and all(known(term).is_per_channel(input) for term in terms if term)
    )


def _padding(given: dict[str, Any], rank: int, upsamples: bool) -> Any:
    """None unless the convolution is an ordinary one."""
    own = given["padding"]
    own = tuple(own) if isinstance(own, tuple | list) else (own,)
    own = own * rank if len(own) == 1 else own
    if upsamples:  # as absorb/upsampling.py wrote it
        return (2 - own[0] if rank == 3 else 0), *((3 - crop) // 2 for crop in own[-2:])
    if own == ("same",) * rank:
        taps = known(given["weight"]).shape[2:]
        own = tuple(size // 2 if size % 2 else None for size in taps)
    is_plain = all(is_everywhere(given[name], 1) for name in ("stride", "dilation", "groups"))
    if is_plain and all(type(amount) is int and amount >= 0 for amount in own):
        return (0, *own)[-3:]
    return None
