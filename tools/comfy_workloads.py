"""What runs in each process of comfy_bench.py."""

import comfy_start  # isort: skip

import functools
import logging
import statistics
import time

import torch

from fused_groupnorm.comfyui import FusedGroupNormModel, FusedGroupNormVAE, calls
from fused_groupnorm.profiling import gpu

import comfy_models

MOST_CALLS_TO_SETTLE = 60


def decoding(make, *shape):
    """All of VAE Decode, but that its result stays on the GPU."""

    def build(comfy):
        vae, latent = make(comfy), torch.randn(shape)
        vae.output_device = vae.device
        return vae, FusedGroupNormVAE(), lambda vae: torch.manual_seed(0) and vae.decode(latent)

    return build


def sampling(batch, has_control=False):
    """Five guided steps of SD 1.5 at 512 px."""

    def build(comfy):
        model, noise = comfy_models.sd15(comfy, torch.float16), torch.randn(batch, 4, 64, 64)
        control = None
        if has_control:
            control = comfy_models.control_net(comfy, torch.float16)
            control.set_cond_hint(torch.rand(1, 3, 512, 512))
        run = functools.partial(comfy_models.sample, noise=noise, control=control)
        return model, FusedGroupNormModel(), run

    return build


WORKLOADS = {
    "sd-vae": decoding(comfy_models.sd_vae, 1, 4, 128, 128),
    "wan-vae": decoding(comfy_models.wan_vae, 1, 16, 3, 60, 104),
    "cogvideox-vae": decoding(comfy_models.cogvideox_vae, 1, 16, 3, 60, 90),
    "hunyuan-vae": decoding(comfy_models.hunyuan_vae, 1, 16, 11, 32, 32),
    "ltx-vae": decoding(comfy_models.ltx_vae, 1, 128, 5, 16, 24),
    "sd15": sampling(4),
    "sd15-batch-1": sampling(1),
    "sd15-controlnet": sampling(4, has_control=True),
}


class Worker:
    """The parent calls the methods in order. Each returns some columns of the row."""

    def __init__(self, name):
        self.name = name
        logging.basicConfig(format=f"{name}: %(message)s")
        logging.getLogger("fused_groupnorm").setLevel(logging.INFO)

    def call(self, side):
        torch.cuda.synchronize()
        start = time.perf_counter()
        with torch.inference_mode():
            result = self._run(side)
        torch.cuda.synchronize()
        return time.perf_counter() - start, result

    def warm_up(self):
        torch.manual_seed(0)
        comfy = comfy_start.start()
        stock, node, self._run = WORKLOADS[self.name](comfy)
        self.sides = {"stock": stock, "node": node.fuse(stock)[0]}
        expected = self.call(stock)[1].float()
        seconds, result = self.call(self.sides["node"])
        return {
            "first_call_s": f"{seconds:.1f}",
            "difference": f"{(result.float() - expected).norm() / expected.norm():.1e}",
            "dynamic_vram": comfy.memory_management.aimdo_enabled,
            "device": torch.cuda.get_device_name(),
            "torch": str(torch.__version__),
        }

    def take_turns(self, rounds):
        for _ in range(MOST_CALLS_TO_SETTLE):  # the node may time itself against stock
            if calls.is_judging():
                self.call(self.sides["node"])
        times, peaks = ({name: [] for name in self.sides} for _ in range(2))
        for _ in range(rounds):
            for name, side in self.sides.items():
                gpu.reset_peak()
                times[name].append(1e3 * self.call(side)[0])
                peaks[name].append(gpu.peak_bytes())
        columns = {}
        for name in self.sides:
            print(f"{self.name}: {name} ms", *map(round, times[name]), flush=True)
            columns[f"{name}_ms"] = f"{statistics.median(times[name]):.1f}"
            columns[f"{name}_peak_mib"] = round(max(peaks[name]) / 2**20)
        return columns

    def profile(self, gpu_lock, listed):
        """The profiler is slow to start and to be read, so only the call itself is made alone."""

        def call_alone(side):
            with gpu_lock:
                self.call(side)

        columns = {}
        for name, side in self.sides.items():
            kernels = gpu.kernel_seconds(functools.partial(call_alone, side))
            columns[f"{name}_kernels_ms"] = f"{1e3 * sum(kernels.values()):.1f}" if kernels else ""
            for kernel, seconds in list(kernels.items())[:listed]:
                print(f"{self.name}: {name} {1e3 * seconds:7.2f} ms {kernel[:160]}", flush=True)
        return columns
