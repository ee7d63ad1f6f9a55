"""``group_norm`` on the CPU, in about as many passes over memory as stock GroupNorm takes.

The reference centres each group first, which costs passes and only matters when the mean is large
against the deviation. The CPU can look at the statistics without waiting for a device, so this
module normalises directly, and leaves the rare input with such a group to the reference.

An op on a tiny tensor takes a few percent of a small call's time, so there are few of them.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ... import context
from .. import reference
from ..spec.activations import Activation, activate
from ..spec.dtypes import real_dtype
from ..spec.layout import output_format
from ..spec.operands import Gradients, Operands, for_autograd, needs_from

# In standard deviations. Rounding errors grow with its square, and are a third of their limit here.
_LARGEST_MEAN = 2.0
# The float32 copies of a piece this small stay in cache, and in the allocator's free lists.
_PIECE_ELEMENTS = 2**20


class CpuCall:
    """Runs the norm on checked, plain, non-empty CPU operands, with an input like the first one."""

    def __init__(
        self, input: Tensor, num_groups: int, activation: Activation, out_dtype: torch.dtype
    ) -> None:
        self._num_groups, self._activation, self._out_dtype = num_groups, activation, out_dtype
        self._real, self._format = real_dtype(input), output_format(input)
        self._is_last = self._format != torch.contiguous_format
        self._spatial = math.prod(input.shape[2:])
        self._group_channels = input.shape[1] // num_groups
        self._last = _ChannelsLastNorm(input, num_groups)
        self._pieces = self._cut_into_pieces(input.shape[0]) if input.dtype != self._real else []

    def forward(self, operands: Operands, eps: float) -> Tensor:
        """Returns the output, which autograd can differentiate."""
        input, weight, bias = operands.input, operands.weight, operands.bias
        add, scale, shift = operands.add, operands.scale, operands.shift
        weight = self._widened(input.new_ones(input.shape[1]) if weight is None else weight)
        bias = torch.zeros_like(weight) if bias is None else self._widened(bias)
        has_autograd = context.needs_autograd(operands)
        has_terms = add is not None or scale is not None or shift is not None
        if len(self._pieces) > 1 and not (has_autograd or has_terms):
            output = self._in_pieces(input, weight, bias, eps)
        else:
            values = input if add is None else input.to(self._real) + add.to(self._real)
            output = self._normalised(values, weight, bias, eps, has_autograd)
            if output is not None:
                output = reference.modulated(output, scale, shift, None)
                output = activate(output, *self._activation, in_place=not has_autograd)
        if output is None:
            options = self._activation, self._out_dtype
            return reference.forward(operands, self._num_groups, eps, *options)
        return output if output.dtype == self._out_dtype else output.to(self._out_dtype)

    def _cut_into_pieces(self, samples: int) -> list[tuple[slice, slice]]:
        """Returns (samples, channels) slices of whole groups, or whole samples if channels-last."""
        groups = max(_PIECE_ELEMENTS // (self._group_channels * self._spatial), 1)
        sample_step = max(groups // self._num_groups, 1)
        channel_step = self._group_channels * (self._num_groups if self._is_last else groups)
        return [
            (slice(sample, sample + sample_step), slice(channel, channel + channel_step))
            for sample in range(0, samples, sample_step)
            for channel in range(0, self._num_groups * self._group_channels, channel_step)
        ]

    def _in_pieces(self, input: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor | None:
        output = torch.empty_like(input, dtype=self._out_dtype, memory_format=self._format)
        for samples, channels in self._pieces:
            piece = input[samples, channels]
            z = self._normalised(piece, weight[channels], bias[channels], eps, False)
            if z is None:
                return None
            output[samples, channels] = activate(z, *self._activation, in_place=True)
            del z  # the next piece can then have its memory
        return output

    def _normalised(
        self, input: Tensor, weight: Tensor, bias: Tensor, eps: float, has_autograd: bool
    ) -> Tensor | None:
        """Returns the norm with weight and bias, or None if a mean is too large for accuracy."""
        if self._is_last and not has_autograd:
            return self._last.forward(input, weight, bias, eps)[0]
        values = self._widened(input, self._format)
        if self._is_last:
            output: Tensor | None = _ChannelsLastFunction.apply(
                self._last, eps, *Operands(values, weight, bias)
            )
            return output
        samples, channels = values.shape[:2]
        groups = channels // self._group_channels
        z, mean, inverse_deviation = torch.native_group_norm(
            values, weight, bias, samples, channels, self._spatial, groups, eps
        )
        return z if _is_at_most((mean * inverse_deviation).abs_(), _LARGEST_MEAN, mean) else None

    def _widened(
        self, tensor: Tensor, memory_format: torch.memory_format = torch.contiguous_format
    ) -> Tensor:
        if tensor.dtype != self._real:
            return tensor.to(self._real, memory_format=memory_format)
        return tensor.contiguous(memory_format=memory_format)


def _is_at_most(measure: Tensor, limit: float, sums: Tensor) -> bool:
    """Whether ``measure <= limit`` in every group, ignoring those with a NaN or an infinity."""
    return measure.max().item() <= limit or bool(((measure <= limit) | ~sums.isfinite()).all())


class _ChannelsLastNorm:
    """The norm of any number of channels-last samples.

    PyTorch's own kernel adds one position at a time, which drifts past our limits on flat images.
    ``Tensor.sum`` adds in a tree.

    Scalars are passed as ``alpha`` and ``value``: as operands they would double a tiny op's time.
    """

    def __init__(self, input: Tensor, num_groups: int) -> None:
        _, channels, *spatial = input.shape
        self._format = output_format(input)
        self._by_group = -1, num_groups, channels // num_groups
        self._by_channel = -1, channels, *[1] * len(spatial)
        self._spatial_dims = tuple(range(2, input.dim()))
        self._count = channels // num_groups * math.prod(spatial)
        self._zero, self._one = torch.arange(2, dtype=real_dtype(input), device="cpu")

    def forward(
        self, input: Tensor, weight: Tensor, bias: Tensor, eps: float
    ) -> tuple[Tensor | None, Tensor, Tensor]:
        """Returns the output (None if a mean is too large), group sums and inverse deviations."""
        by_group, by_channel, count = self._by_group, self._by_channel, self._count
        # A copy in the parameters' dtype is the only full-size tensor that 16-bit input needs.
        is_copied = input.dtype != weight.dtype or not input.is_contiguous(
            memory_format=self._format
        )
        values = (
            input.to(weight.dtype, copy=True, memory_format=self._format) if is_copied else input
        )
        sums = values.sum(self._spatial_dims).view(by_group).sum(-1, True)
        output = values.mul_(values) if is_copied else values * values
        squares = output.sum(self._spatial_dims).view(by_group).sum(-1, True)
        spread = squares.addcmul(sums, sums, value=-1 / count).add_(self._one, alpha=eps * count)
        # This is a NaN if the squares overflow, and positive if they cancel to less than nothing.
        if not _is_at_most(squares.sub_(spread, alpha=1 + _LARGEST_MEAN**2), 0, sums):
            return None, sums, spread

        inverse_deviation = self._zero.add(spread, alpha=1 / count).rsqrt_()
        gain = inverse_deviation * weight.view(by_group)
        offset = bias.view(by_group).addcmul(sums, gain, value=-1 / count)
        values = output.copy_(input) if is_copied else input
        torch.mul(values, gain.view(by_channel), out=output).add_(offset.view(by_channel))
        return output, sums, inverse_deviation

    def backward(
        self, grad_output: Tensor, input: Tensor, weight: Tensor, sums: Tensor, inverse: Tensor
    ) -> Gradients:
        """Returns the gradients, given the sums and inverse deviations from ``forward``."""
        by_group, by_channel, share = self._by_group, self._by_channel, -1 / self._count
        products = input * grad_output
        of_bias = grad_output.sum(self._spatial_dims).view(by_group)
        of_weight = products.sum(self._spatial_dims).view(by_group)
        of_weight.addcmul_(sums, of_bias, value=share).mul_(inverse)

        # The input's gradient is gain * grad_output + slope * input + offset.
        gain, zeros = inverse * weight.reshape(by_group), torch.zeros_like(of_bias)
        slope = zeros.addcmul((gain * of_weight).sum(-1, True), inverse, value=share)
        offset = (gain * of_bias).sum(-1, True).addcmul(sums, slope)
        grad_input = torch.mul(input, slope.view(by_channel), out=products)
        grad_input.add_(offset.view(by_channel), alpha=share)
        grad_input.addcmul_(grad_output, gain.view(by_channel))
        of_weight, of_bias = of_weight.sum(0).view(-1), of_bias.sum(0).view(-1)
        return {"input": grad_input, "weight": of_weight, "bias": of_bias}


class _ChannelsLastFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, norm: _ChannelsLastNorm, eps: float, *tensors: Any) -> Tensor | None:
        input, weight, bias, *_ = tensors
        output, *statistics = norm.forward(input, weight, bias, eps)
        ctx.save_for_backward(input, weight, bias, *statistics)
        ctx.eps, ctx.norm = eps, norm
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, bias, sums, inverse = ctx.saved_tensors
        if context.needs_differentiable_backward(grad_output):
            options = sums.shape[1], ctx.eps, Activation(), needs_from(ctx.needs_input_grad)
            gradients = reference.backward(grad_output, Operands(input, weight, bias), *options)
        else:
            gradients = ctx.norm.backward(grad_output, input, weight, sums, inverse)
        return for_autograd(gradients, ctx.needs_input_grad)
