"""Calls of the convolution kernel with random operands, and their oracle in float64."""

import functools
import random

import torch
import torch.nn.functional as F

from fused_groupnorm.convolution import launch, planner
from fused_groupnorm.convolution.layer import Axis, Layer
from fused_groupnorm.convolution.operands import GroupNorm, Load, RmsNorm, Store
from fused_groupnorm.graph.ops.conv_ops import upsampling_weight
from fused_groupnorm.norm.spec.activations import Activation, activate


def image(channels, outputs, height=18, width=20, samples=1, pad_mode="constant", **options):
    sides = Axis(height, 1, 1, pad_mode), Axis(width, 1, 1, pad_mode)
    return Layer(samples, channels, outputs, Axis(1), *sides, **options)


def video(channels, outputs, frames, *sizes, **options):
    return image(channels, outputs, *sizes, **options)._replace(frames=frames, time_taps=3)


def randn(*shape, dtype, device, deviation=1.0, mean=0.0):
    """Made on the CPU, so that the sanitizers see only our kernels."""
    tensor = (torch.randn(shape) * deviation + mean).to(dtype)
    if len(shape) > 3:
        tensor = tensor.movedim(1, -1).contiguous().movedim(-1, 1)
    return tensor.to(device)


def exact(tensor, device):
    return None if tensor is None else tensor.to(device).double().contiguous()


def per_channel(values):
    return values.view(-1, 1, 1, 1)


class Call:
    """Makes operands for a layer. A test may change them before it calls `run` or `check`."""

    def __init__(self, layer, device, dtype=torch.bfloat16, cached=0, blocks=3, oracle="cpu"):
        self.layer, self.dtype, self.blocks, self.oracle = layer, dtype, blocks, oracle
        self.new = functools.partial(randn, dtype=dtype, device=device)
        frame = layer.rows.size, layer.columns.size
        self.input = self.new(layer.samples, layer.channels, layer.frames.size - cached, *frame)
        self.front = self.new(layer.samples, layer.channels, cached, *frame) if cached else None
        taps = layer.channels, layer.time_taps, 3, 3
        deviation = (9 * layer.channels * layer.time_taps) ** -0.5
        self.weight = (torch.randn(layer.outputs, *taps) * deviation).to(dtype).to(device)
        self.bias = self.new(layer.outputs)
        self.norm, self.store, self.choose_plan = None, Store(), lambda plans: plans[0]

    def with_sum(self):
        sizes = self.layer.samples, self.layer.outputs
        add, residual = self.new(*sizes, 1, 1, 1), self.new(*sizes, *self.layer.result_sizes)
        self.store = self.store._replace(add=add, residual=residual)
        return self

    def with_moments(self):
        self.store = self.store._replace(gathers_moments=True)
        return self

    def with_rms_norm(self, activation="silu", eps=1e-12, clamps=True, **options):
        weight, bias = (self.new(self.layer.outputs, deviation=0.3, mean=m) for m in (1, 0))
        norm = RmsNorm(eps, clamps, Activation(activation, 0.2), weight, bias, **options)
        self.store = self.store._replace(norm=norm)
        return self

    def after(self, results, groups, activation="silu", eps=1e-6, terms=()):
        """Takes another call's results as its input, through GroupNorm."""
        samples, channels = self.input.shape[:2]
        weight, bias = (self.new(channels, deviation=0.3, mean=mean) for mean in (1, 0))
        given = {name: self.new(samples, channels, 1, 1, 1, deviation=0.5) for name in terms}
        options = groups, eps, Activation(activation, 0.2)
        self.input = results.sum
        self.norm = GroupNorm(results.moments, *options, weight, bias, **given)
        return self

    def run(self):
        load = Load(self.input, self.front, self.norm)
        plans = planner.plans(self.layer, launch.fusion_of(load, self.store), self.blocks)
        self.plan = self.choose_plan(plans)
        return launch.convolve(self.plan, load, self.weight, self.bias, self.store)

    def check(self):
        """Runs the kernel, and holds it to the error of rounding after each op, as stock does.

        The ops are the pass's: the bias and the term are summed first, and upsampling is folded.
        """
        results, norm = self.run(), self.store.norm
        wanted, stock = self._sum(lambda x: x), self._sum(self._rounded)
        if results.sum is not None:
            assert_as_close(exact(results.sum, self.oracle), stock, wanted)
        if norm:
            ours, stock = exact(results.normalised, self.oracle), self._rounded(self._rms(stock))
            assert_as_close(ours, stock, self._rms(wanted))
            if norm.kept_frames:
                assert torch.equal(
                    exact(results.kept, self.oracle), ours[:, :, -norm.kept_frames :]
                )
        return results

    def _rounded(self, tensor):
        return tensor.to(self.dtype).double()

    def _exact(self, tensor, default=None):
        return default if tensor is None else exact(tensor, self.oracle)

    def _sum(self, rounded):
        layer, x, norm = self.layer, self._exact(self.input), self.norm
        if norm:
            affine = self._exact(norm.weight), self._exact(norm.bias)
            x = rounded(F.group_norm(x, norm.groups, *affine, norm.eps))
            factor = self._exact(norm.factor, 1 + self._exact(norm.scale, 0))
            x = rounded(activate(x * factor + self._exact(norm.shift, 0), *norm.activation))
        if self.front is not None:
            x = torch.cat([self._exact(self.front), x], 2)
        for place, axis in enumerate((layer.columns, layer.rows, layer.frames)):
            amounts = [0] * 6
            amounts[2 * place : 2 * place + 2] = axis.before, axis.after
            x = F.pad(x, amounts, axis.pad_mode)
        weight = self._rounded(self._exact(self.weight))
        if layer.upsamples and rounded == self._rounded:  # the folded taps are rounded too
            folded, crop = rounded(upsampling_weight(weight)), (layer.time_taps - 1, 3, 3)
            x = F.conv_transpose3d(x, folded, None, (1, 2, 2), crop)
        elif layer.upsamples:
            x = F.conv3d(F.interpolate(x, scale_factor=(1, 2, 2))[..., 1:-1, 1:-1], weight)
        else:
            x = F.conv3d(x, weight)
        x = rounded(x)
        bias = 0 if self.bias is None else per_channel(self._exact(self.bias))
        terms = bias if self.store.add is None else rounded(bias + self._exact(self.store.add))
        return rounded(rounded(x + terms) + self._exact(self.store.residual, 0))

    def _rms(self, x):
        norm, squares = self.store.norm, x.square().mean(1, keepdim=True)
        squares = squares.clamp(min=norm.eps**2 / x.shape[1]) if norm.clamps else squares + norm.eps
        weight, bias = (per_channel(self._exact(t)) for t in (norm.weight, norm.bias))
        return activate(x * squares.rsqrt() * weight + bias, *norm.activation)


def assert_as_close(ours, stock, wanted):
    """The margin allows for chance in a small tensor. Single elements are checked too."""
    assert ours.shape == wanted.shape
    error, allowed = ours - wanted, stock - wanted
    assert error.norm() <= (1.1 + 8 / error.numel() ** 0.5) * allowed.norm()
    assert error.abs().max() <= 4 * allowed.abs().max()


def random_chain(seed, device, **options):
    """Checks one random layer, and one more that takes its result through GroupNorm."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    dtype = rng.choice([torch.bfloat16, torch.float16])

    def axis(size, taps):
        mode = rng.choice(["constant", "constant", "replicate", "reflect"][: 3 + (size > 2)])
        before, after = (1, 1) if rng.random() < 0.6 else (rng.randint(0, 2), rng.randint(0, 2))
        if before + size + after < taps:
            before = after = 1
        return Axis(size, before, after, mode)

    def call(samples, channels, outputs, sizes, may_upsample):
        time_taps, cached = rng.choice([(1, 0), (3, 0), (3, 1), (3, 2)])
        frames = axis(sizes[0] + cached, 3) if time_taps > 1 else Axis(sizes[0])
        sides = (axis(size, 3) for size in sizes[1:])
        upsamples = may_upsample and rng.random() < 0.25
        layer = Layer(samples, channels, outputs, frames, *sides, time_taps, upsamples)
        made = Call(layer, device, dtype, cached, rng.choice([1, 3, 7, 132]), **options)
        made.choose_plan = rng.choice
        return made.with_sum() if outputs > 16 and rng.random() < 0.6 else made

    widths = 32, 64, 96, 128, 160, 192, 256, 384
    samples, middle = rng.randint(1, 3), rng.choice(widths)
    sizes = rng.randint(1, 4), rng.randint(1, 50), rng.randint(1, 70)
    results = call(samples, rng.choice(widths), middle, sizes, True).with_moments().check()
    outputs = rng.choice([1, 3, 8, 12, *widths])
    second = call(samples, middle, outputs, results.sum.shape[2:], False)
    if outputs <= 128 and outputs % 32 == 0 and rng.random() < 0.5:
        second.input = results.sum
        second.with_rms_norm(kept_frames=rng.randint(0, 2), keeps_sum=rng.random() < 0.5)
    else:
        groups = rng.choice([count for count in range(1, middle // 2 + 1) if middle % count == 0])
        second.after(results, groups, terms=rng.choice([(), ("scale", "shift"), ("factor",)]))
    second.check()
