"""A norm's scale and shift that nearest upsampling would bring to full size, read as they are."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...context import may_launch
from ...norm.sharding.shard import ShardCall
from ...norm.spec.activations import DEFINITIONS, Activation
from ...norm.spec.form import Form, kernels_can_pad
from ...norm.spec.layout import CHANNELS_LAST, output_format
from ...norm.spec.operands import Operands
from ...strided import launch
from ...strided.variant import Formula
from .autograd_ops import reordered
from .borders import fill_border, interior_of
from .copies import nearest_factors, upsampled
from .orders import channels_last

COARSE = "factor", "shift"


def frames_resampled(input: Tensor, frames: int, mode: str) -> Tensor:
    return F.interpolate(input, (frames, *input.shape[3:]), mode=mode)


def at_full_size(operands: Operands, mode: str) -> Operands:
    size = operands.input.shape[2:]
    terms = {
        name: upsampled(getattr(operands, name), size=size, scale_factor=None, mode=mode)
        for name in COARSE
    }
    return operands._replace(**terms)


def repeats_for(operands: Operands, activation: Activation, form: Form) -> list[int] | None:
    """How often each coarse element repeats. None unless ``modulated_norm`` suits the call."""
    input, (factor, shift) = operands.input, (getattr(operands, name) for name in COARSE)
    is_suited = (
        input.numel() >= launch.FEWEST_ELEMENTS
        and may_launch()
        and factor.shape == shift.shape
        and output_format(input) != torch.contiguous_format
        and kernels_can_pad(form, input.shape)
        and not DEFINITIONS[activation.name].has_negative_slope
    )
    options = {"mode": "nearest", "size": input.shape[2:]}
    return nearest_factors(factor.shape, options) if is_suited else None


def modulated_norm(
    operands: Operands,
    repeats: list[int],
    groups: int,
    eps: float,
    activation: Activation,
    dtype: torch.dtype,
    form: Form,
) -> Tensor | None:
    """One pass for the statistics, and one for the result. None if the kernel cannot run."""
    input, rank = operands.input, operands.input.dim()
    whole = torch.empty(
        form.padded(input.shape),
        dtype=dtype,
        device=input.device,
        memory_format=CHANNELS_LAST[rank],
    )
    # Each spatial dimension becomes two, and the terms are broadcast along the second.
    sizes = [size // repeat for size, repeat in zip(input.shape[2:], repeats, strict=True)]
    fine = [n for pair in zip(sizes, repeats, strict=True) for n in pair]
    target, source = (t.view(*t.shape[:2], *fine) for t in (interior_of(whole, form), input))
    terms = [
        reordered(term, channels_last(rank)).view(
            *term.shape[:2], *(n for s in sizes for n in (s, 1))
        )
        for term in (getattr(operands, name) for name in COARSE)
    ]
    by_channel = [t.view(*t.shape, *[1] * len(fine)) for t in _coefficients(operands, groups, eps)]
    sources = source, *by_channel, *terms
    is_done = launch.has_written(target, sources, activation.name, Formula.MODULATED_NORM)
    return fill_border(whole, form) if is_done else None


def _coefficients(operands: Operands, groups: int, eps: float) -> list[Tensor]:
    """For each sample and channel, the mean, gain and offset of the kernel's formula."""
    input, weight, bias, add = operands[:4]
    call = ShardCall(Operands(input, add=add), groups, Activation(), input.dtype)
    moments = call.moments().repeat_interleave(input.shape[1] // groups, 1)
    count, mean, mean_lo, squares = moments.unbind(2)
    gain = (squares / count + eps).rsqrt()
    gain = gain if weight is None else gain * weight
    offset = -mean_lo * gain if bias is None else bias - mean_lo * gain
    if add is not None:
        mean = mean - add[(None,) * (input.dim() - add.dim())].flatten(1)
    return [mean.contiguous(), gain, offset]
