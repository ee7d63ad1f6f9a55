"""The functions that a rewritten graph calls, beside PyTorch's."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from torch import Tensor
from torch.fx import GraphModule

from ... import compat, functional
from ...execution.context import is_plain_eager
from ...execution.dispatch import look_up
from ...execution.forms import run_form
from ...spec.activations import DEFAULT_NEGATIVE_SLOPE
from ...spec.dtypes import real_dtype, sum_dtype
from ...spec.form import GROUP, NO_NORM, PLAIN, UNSET, Form
from ...spec.operands import Operands
from .parameter_ops import joined

_ONLY_SUM = Form(norm=NO_NORM)


def norm(
    input: Tensor,
    num_groups: int | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    out_dtype: torch.dtype,
    activation: str | None = None,
    negative_slope: float = DEFAULT_NEGATIVE_SLOPE,
    add: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    factor: Tensor | None = None,
    residual: Tensor | None = None,
    returns_sum: bool = False,
    kind: str = GROUP,
    length: float | None = None,
    pad: Sequence[int] = (),
    pad_mode: str = "constant",
    front: Tensor | None = None,
) -> Any:
    """The output, or with ``returns_sum`` the output and the residual sum.

    ``num_groups`` is None for a group per channel. ``front`` is joined ahead of the output in
    dimension 2, before that is padded. ``length`` is what multiplies ``F.normalize``.
    """
    operands = input, weight, bias, add, scale, shift, factor, residual
    groups = input.shape[1] if num_groups is None else num_groups
    options = groups, eps, (activation, negative_slope), out_dtype
    is_sequence = input.dim() == 3
    if not (pad or is_sequence) and residual is None and kind == GROUP:
        return functional.run(operands, *options)

    named, form = Operands(*operands), PLAIN
    if pad or is_sequence or kind != GROUP:
        named, form = kernel_arguments(named, kind, length, pad, pad_mode, front)
    output, total = run_form(functional.run, named, *options, form, returns_sum)
    if is_sequence and output.dim() > input.dim():
        output, total = output.squeeze(-1), None if total is None else total.squeeze(-1)
    if front is not None:
        zeros = pad[-2]
        kept = front[:, :, -zeros:] if zeros < 0 else front
        output.narrow(2, max(zeros, 0), kept.shape[2]).copy_(kept)
    return (output, total) if returns_sum else output


def kernel_arguments(
    operands: Operands,
    kind: str,
    length: float | None,
    pad: Sequence[int],
    pad_mode: str,
    front: Tensor | None,
) -> tuple[Operands, Form]:
    input = operands.input
    if kind not in (GROUP, NO_NORM):
        operands = _with_rms_parameters(operands, length)
    if front is not None:
        pad_mode = pad_mode if pad[-2] > 0 else UNSET
        pad = *pad[:-2], pad[-2] + front.shape[2], 0
    if input.dim() == 3 and input.stride(1) == 1:  # channels-last, which needs a fourth dimension
        terms = [None if term is None else term.unsqueeze(-1) for term in operands[3:]]
        operands = Operands(input.unsqueeze(-1), operands.weight, operands.bias, *terms)
        pad = (0, 0, *pad) if pad else pad
    return operands, Form(tuple(pad), pad_mode, kind)


def _with_rms_parameters(operands: Operands, length: float | None) -> Operands:
    """Spelled out in PyTorch's ops, they may have any dtype, and dimensions of size 1."""
    input, weight, bias, residual = *operands[:3], operands.residual
    dtype = input.dtype if residual is None else sum_dtype(input, residual)
    channels = input.shape[1]
    if length is not None and not math.isclose(length, math.sqrt(channels)):
        weight = input.new_ones(channels) if weight is None else weight
        weight = weight.to(real_dtype(input)) * (length / math.sqrt(channels))
    if any(tensor is not None and tensor.dtype != dtype for tensor in (weight, bias)):
        dtype = torch.promote_types(dtype, torch.float32)
    weight, bias = (None if t is None else t.flatten().to(dtype) for t in (weight, bias))
    return operands._replace(weight=weight, bias=bias)


def summed(input: Tensor, add: Tensor, residual: Tensor | None = None) -> Tensor:
    """``input + residual + add``, all of one dtype, where no gradient is needed."""
    if is_plain_eager() and type(input) is Tensor:
        operands = Operands(input, add=add, residual=residual)
        call = look_up(operands, 1, (None, DEFAULT_NEGATIVE_SLOPE), None, False, _ONLY_SUM)
        if call is not None and call.is_for_kernels:
            return call.forward(operands, 0.0)
    return (input if residual is None else input + residual) + add


def pointwise_convolution(input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """A matrix product adds its bias as it writes, where a convolution takes another pass."""
    return F.linear(input.movedim(1, -1), weight.flatten(1), bias).movedim(-1, 1)


def frame_convolution(input: Tensor, weight: Tensor, bias: Tensor | None, **options: Any) -> Tensor:
    """``conv3d`` where the input, the weight and the result all have a depth of one."""
    planar: Any = {k: v[-2:] if isinstance(v, tuple | list) else v for k, v in options.items()}
    return F.conv2d(input.squeeze(2), weight.squeeze(2), bias, **planar).unsqueeze(2)


def convolved_term(term: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """What a per-channel term of a pointwise convolution's input adds to its result."""
    shape = torch.broadcast_shapes(term.shape, (1, *weight.shape[1:]))
    return pointwise_convolution(term.to(weight.dtype).expand(shape), weight, bias)


def upsampling_weight(weight: Tensor) -> Tensor:
    """The 4x4 transposed kernel that equals nearest 2x upsampling and then this 3x3 one."""
    taps = F.pad(weight.flip(*range(2, weight.dim())), (1, 1, 1, 1)).to(real_dtype(weight))
    rows = taps[..., :-1, :] + taps[..., 1:, :]
    return (rows[..., :-1] + rows[..., 1:]).to(weight.dtype).transpose(0, 1)


def expanded_bias(bias: Tensor, like: Tensor) -> Tensor:
    return bias.to(like.dtype).view(-1, *[1] * (like.dim() - 2)).expand_as(like)


def projections(
    input: Tensor,
    rank: int,
    weights: list[Tensor],
    biases: list[Tensor],
    other_biases: list[Tensor] | None = None,
) -> tuple[Tensor, ...]:
    """Each ``F.linear(input, weight, bias) + other_bias``, as a term for a tensor of this rank."""
    product = F.linear(input, joined(weights), joined(biases))
    if other_biases:
        product = product + joined(other_biases)
    terms = product.view(*product.shape, *[1] * (rank - 2))
    return terms.split_with_sizes([weight.shape[0] for weight in weights], 1)


def contiguous_above(tensor: Tensor, elements: int) -> Tensor:
    return tensor.contiguous() if tensor.numel() > elements else tensor


def checkpoint(body: GraphModule, owned: tuple[bool, ...], *arguments: Any, **options: Any) -> Any:
    """Dynamo makes arguments of the tensors that modules own, and those would be saved."""
    if context_fn := compat.checkpoint_context(body):
        options["context_fn"] = context_fn
    kept = {
        place: argument
        for place, argument in enumerate(arguments)
        if owned[place] or (isinstance(argument, Tensor) and argument.is_inference())
    }
    # One of them stays as an alias that nothing changes, from which to tell the GPU's generator.
    aliases = [
        t.data for t in kept.values() if type(t) is torch.nn.Parameter and not t.is_inference()
    ]
    given = [None if place in kept else argument for place, argument in enumerate(arguments)]
    count = len(given)

    def run(*inputs: Any) -> Any:
        return body.forward(*(kept.get(place, input) for place, input in enumerate(inputs[:count])))

    return torch.utils.checkpoint.checkpoint(
        run, *given, *aliases[:1], **options, use_reentrant=False
    )


def power(base: Any, exponent: Any) -> Any:
    return base**exponent
