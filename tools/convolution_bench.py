"""Times the convolution kernel beside cuDNN. Needs an H100 or H200.

    python tools/convolution_bench.py --csv layers.csv       # the manual's table
    python tools/convolution_bench.py --sweep --csv all.csv  # checks the planner's choices

Each layer has a norm, SiLU, a bias and a residual. "ours" does them all, and gathers the next
norm's moments, or for Wan applies the next RMS norm. "separate" is our norm's kernel and cuDNN.
Both take the weight as a model stores it. "cudnn" is the convolution alone, with its weight ready.
"""

import argparse
import csv
import itertools
import os
import statistics
import time

import torch

from fused_groupnorm.convolution import launch, planner
from fused_groupnorm.convolution.layer import Axis, Layer
from fused_groupnorm.convolution.operands import GroupNorm, Load, RmsNorm, Store
from fused_groupnorm.convolution.plan import Fusion
from fused_groupnorm.graph.ops import chained_ops, norm_ops
from fused_groupnorm.jit import devices
from fused_groupnorm.jit.precompile import load_kernels
from fused_groupnorm.norm.spec.activations import Activation
from fused_groupnorm.norm.spec.form import CLAMPED_RMS

DTYPE, SILU = torch.bfloat16, Activation("silu")


def layer_of(
    frames, height, width, channels, outputs=None, time_taps=1, upsamples=False, samples=1
):
    axes = Axis(frames + time_taps - 1), Axis(height, 1, 1), Axis(width, 1, 1)
    return Layer(samples, channels, outputs or channels, *axes, time_taps, upsamples)


PUBLISHED = [
    *(layer_of(1, side, side, c) for side, c in ((1024, 128), (512, 256), (256, 512), (128, 512))),
    layer_of(4, 480, 832, 96, time_taps=3),
    layer_of(4, 240, 416, 192, time_taps=3),
    layer_of(2, 120, 208, 384, time_taps=3),
    layer_of(17, 256, 256, 128, time_taps=3),
    layer_of(128, 160, 160, 32, time_taps=3),
    layer_of(64, 80, 80, 64, time_taps=3),
]


def real_layers():
    """Those of common VAEs and UNets, from thumbnails up."""
    image_vae = (
        (8, 512, 512),
        (4, 512, 512),
        (2, 512, 256),
        (2, 256, 256),
        (1, 256, 128),
        (1, 128, 128),
        (1, 128, 3),
    )
    wan = (8, 384, 384), (4, 384, 384), (2, 192, 192), (1, 96, 96), (1, 96, 3)
    for height, width in (256, 256), (384, 384), (512, 512), (576, 768), (832, 1216), (1024, 1024):
        for shrink, *widths in (*image_vae, *wan):
            yield layer_of(1, height // shrink, width // shrink, *widths)
        for shrink, *widths in (
            (8, 512, 512),
            (4, 512, 512),
            (2, 256, 256),
            (4, 384, 192),
            (2, 192, 96),
        ):
            yield layer_of(1, height // shrink, width // shrink, *widths, upsamples=True)
    for height, width in (128, 128), (256, 256), (480, 832):
        for shrink, *widths in (*image_vae, *wan):
            frames = {8: 1, 4: 2}.get(shrink, 4)
            yield layer_of(frames, height // shrink, width // shrink, *widths, time_taps=3)
        yield layer_of(4, height // 2, width // 2, 256, time_taps=3, upsamples=True)
    for samples, side in (2, 64), (8, 64), (32, 64), (2, 128), (8, 128):
        unet = (
            (1, 320, 320),
            (1, 640, 320),
            (2, 640, 640),
            (2, 1280, 640),
            (4, 1280, 1280),
            (4, 2560, 1280),
            (8, 1280, 1280),
        )
        for shrink, *widths in unet:
            yield layer_of(1, side // shrink, side // shrink, *widths, samples=samples)
    for samples, (side, width) in itertools.product(
        (8, 64), ((32, 128), (16, 256), (8, 256), (56, 64), (28, 128))
    ):
        yield layer_of(1, side, side, width, samples=samples)
    for side, shrink in itertools.product((64, 96, 128), (1, 2, 4, 8)):
        yield layer_of(*[side // shrink] * 3, 32 * shrink, time_taps=3)


def milliseconds(works, seconds, rounds=3):
    """The median of each. They take turns, back to back, so they feel the power limit and host."""
    counts, times = {}, {name: [] for name in works}
    for name, work in works.items():
        work()
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        counts[name] = max(3, int(seconds / rounds / (time.perf_counter() - start)))
    for _, (name, work) in itertools.product(range(rounds), works.items()):
        start, end = torch.cuda.Event(True), torch.cuda.Event(True)
        work()
        start.record()
        for _ in range(counts[name]):
            work()
        end.record()
        end.synchronize()
        times[name].append(start.elapsed_time(end) / counts[name])
    return {name: statistics.median(each) for name, each in times.items()}


def randn(*shape):
    return torch.randn(shape[0], *shape[2:], shape[1], dtype=DTYPE, device="cuda").movedim(-1, 1)


class Operands:
    def __init__(self, layer, limits):
        self.layer, self.limits, cut = layer, limits, int(layer.time_taps == 1)
        sizes = layer.frames.size, layer.rows.size, layer.columns.size
        self.input = randn(layer.samples, layer.channels, *sizes[cut:])
        taps = layer.channels, *(layer.time_taps, 3, 3)[cut:]
        self.weight = randn(layer.outputs, *taps).contiguous() / (9 * layer.channels) ** 0.5
        self.bias, self.affine = randn(1, layer.outputs)[0], 1 + randn(2, layer.channels) / 4
        self.geometry = layer.outputs, layer.time_taps, layer.upsamples, (0, 1, 1), (True, True)
        self.has_residual = layer.outputs % 32 == 0 and not layer.upsamples
        result = layer.samples, layer.outputs, *layer.result_sizes[cut:]
        self.residual = randn(*result) if self.has_residual else None
        self.is_wan = layer.channels % 96 == 0
        # Moments of a standard normal tensor, in as many rows as a convolution writes.
        moments = torch.tensor([100.0, 0, 0, 100], device="cuda").repeat(layer.channels)
        self.moments = moments.repeat(
            layer.samples, 6 * limits.sm_count // max(layer.samples, layer.channels // 128), 1
        )

    def convolution(self, input, weight):
        return chained_ops.by_pytorch(input, weight, None, self.geometry)

    def cudnn(self):
        weight = self.weight.movedim(1, -1).contiguous().movedim(-1, 1)
        return lambda: self.convolution(self.input, weight)

    def norm(self, input, **terms):
        """The norm's own kernel, on the layer's input or its result."""
        weight = self.affine[0, :1].repeat(input.shape[1])
        kind = (
            {"kind": CLAMPED_RMS, "num_groups": 1}
            if self.is_wan
            else {"num_groups": min(32, input.shape[1] // 4)}
        )
        options = {"eps": 1e-6, "out_dtype": DTYPE, "activation": "silu", **kind, **terms}
        return lambda: norm_ops.norm(input=input, weight=weight, **options)

    def separate(self):
        norm = (lambda: self.input) if self.layer.upsamples else self.norm(self.input)
        return lambda: self.convolution(norm(), self.weight)

    def kernel(self, fusion):
        plan = planner.best_plan(self.layer, fusion, self.limits)
        groups = min(32, self.layer.channels // 4)
        before = GroupNorm(self.moments, groups, 1e-6, SILU, *self.affine)
        load = Load(self.input, None, before if fusion.normalises_input else None)
        after = RmsNorm(1e-12, True, SILU, self.bias) if fusion.normalises_result else None
        store = Store(None, self.residual, fusion.gathers_moments, after)
        return lambda: launch.convolve(plan, load, self.weight, self.bias, store)


def whole_fusion(layer):
    """All of a norm's work that the kernel can take on."""
    if layer.upsamples:
        return Fusion(gathers_moments=True)
    if layer.outputs == 96:
        return Fusion(normalises_result=True, store_activation="silu")
    return Fusion(True, "silu", layer.outputs % 32 == 0)


def measure(layer, limits, seconds):
    given, fusion = Operands(layer, limits), whole_fusion(layer)
    works = {"cudnn": given.cudnn(), "separate": given.separate()}
    works |= {"bare": given.kernel(Fusion()), "ours": given.kernel(fusion)}
    if not layer.upsamples:
        works["norm"] = given.norm(given.input)
    return milliseconds(works, seconds)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--sweep", action="store_true", help="time many real layers instead")
    parser.add_argument("--csv", default=os.devnull, help="a new file for the results")
    parser.add_argument("--seconds", type=float, default=0.15, help="of timing, for each side")
    options = parser.parse_args()
    if os.path.isfile(options.csv):
        parser.error(f"{options.csv} exists already")
    gpu = devices.open_device(devices.default_device())
    layers = list(dict.fromkeys(real_layers())) if options.sweep else PUBLISHED
    kinds = [(layer, fusion) for layer in layers for fusion in (Fusion(), whole_fusion(layer))]
    plans = [planner.best_plan(*kind, gpu.limits) for kind in kinds]
    load_kernels((each for plan in plans for each in launch.launches(plan, DTYPE)), gpu)
    sides = "cudnn", "norm", "separate", "bare", "ours"
    with open(options.csv, "w", buffering=1, newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        sizes = (
            "samples",
            "frames",
            "height",
            "width",
            "channels",
            "outputs",
            "time_taps",
            "upsamples",
        )
        writer.writerow((*sizes, *(f"{side}_ms" for side in sides), "device"))
        for layer in layers:
            times = measure(layer, gpu.limits, options.seconds)
            row = (
                layer.samples,
                *layer.grid,
                layer.channels,
                layer.outputs,
                layer.time_taps,
                int(layer.upsamples),
            )
            row += tuple(f"{times.get(side, 0):.4f}" for side in sides)
            writer.writerow((*row, torch.cuda.get_device_name()))
            if not options.sweep:
                print(*row, flush=True)


if __name__ == "__main__":
    main()
