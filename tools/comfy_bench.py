"""Times ComfyUI's models, stock and behind our nodes. Needs a GPU.

    COMFYUI=path/to/ComfyUI python tools/comfy_bench.py --csv comfyui.csv
    COMFYUI_FLAGS=--disable-dynamic-vram COMFYUI=... python tools/comfy_bench.py --workloads sd15

Each workload has a process of its own, and an empty cache of kernels. All make their first call at
once, and are then timed one at a time, the two sides in turns. It exits with 1 if one failed.
"""

import comfy_start  # isort: skip

import argparse
import csv
import functools
import logging
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import torch

from fused_groupnorm.comfyui import FusedGroupNormModel, FusedGroupNormVAE
from fused_groupnorm.profiling import gpu

import comfy_models

COLUMNS = (
    *("workload", "stock_ms", "node_ms", "first_call_s", "stock_kernels_ms", "node_kernels_ms"),
    *("stock_peak_mib", "node_peak_mib", "difference", "dynamic_vram", "device", "torch"),
)
MOST_DIFFERENCE = 0.05  # between two runs in half precision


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
    """One workload's process. The parent calls the methods in order."""

    def __init__(self, name):
        self.name, self._cache = name, tempfile.TemporaryDirectory()
        os.environ["FUSED_GROUPNORM_CACHE_DIR"] = self._cache.name
        logging.basicConfig(format=f"{name}: %(message)s")
        logging.getLogger("fused_groupnorm").setLevel(logging.INFO)

    def warm_up(self, options):
        torch.manual_seed(0)
        self._comfy = comfy_start.start()
        stock, node, self._run = WORKLOADS[self.name](self._comfy)
        self.sides = stock, *node.fuse(stock)
        expected = self.call(stock)[1].float()
        self._first_call, result = self.call(self.sides[1])
        self._difference = float((result.float() - expected).norm() / expected.norm())

    def call(self, side):
        torch.cuda.synchronize()
        start = time.perf_counter()
        with torch.inference_mode():
            result = self._run(side)
        torch.cuda.synchronize()
        return time.perf_counter() - start, result

    def take_turns(self, options):
        self._times, self._peaks = ([], []), [0, 0]
        for _ in range(options.rounds):
            for place, side in enumerate(self.sides):
                gpu.reset_peak()
                self._times[place].append(self.call(side)[0])
                self._peaks[place] = max(self._peaks[place], gpu.peak_bytes())

    def start_profiler(self, options):
        """Which takes a while the first time, and can slow later launches down."""
        gpu.kernel_seconds(lambda: torch.ones(1, device="cuda"))

    def finish(self, options):
        kernels = [gpu.kernel_seconds(functools.partial(self.call, side)) for side in self.sides]
        for kernel, seconds in list(kernels[1].items())[: options.kernels]:
            print(f"{self.name} {1e3 * seconds:7.2f} ms {kernel[:160]}", flush=True)
        return (
            self.name,
            *(f"{1e3 * statistics.median(times):.1f}" for times in self._times),
            f"{self._first_call:.1f}",
            *(f"{1e3 * sum(seconds.values()):.1f}" for seconds in kernels),
            *(round(peak / 2**20) for peak in self._peaks),
            f"{self._difference:.1e}",
            self._comfy.memory_management.aimdo_enabled,
            torch.cuda.get_device_name(),
            torch.__version__,
        )


worker = functools.cache(Worker)


def _call(name, method, options):
    return getattr(worker(name), method)(options)


def run(options):
    """Returns the rows of the workloads that did not fail."""
    context = multiprocessing.get_context("spawn")
    pools = {name: ProcessPoolExecutor(1, context) for name in options.workloads}

    def each(method, at_once=False):
        calls = ((name, pools[name].submit(_call, name, method, options)) for name in list(pools))
        for name, call in list(calls) if at_once else calls:
            if error := call.exception():
                print(name, "failed:", error.__cause__ or error, flush=True)
                pools.pop(name).shutdown()
            else:
                yield call.result()

    list(each("warm_up", at_once=True))
    list(each("take_turns"))
    list(each("start_profiler", at_once=True))
    return list(each("finish"))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), metavar="NAME")
    add("--csv", type=argparse.FileType("w"), default=sys.stdout, help="a file for the results")
    add("--rounds", type=int, default=7, help="in which each side makes one call")
    add("--kernels", type=int, default=0, help="list this many of the node's kernels")
    options = parser.parse_args()
    os.environ["FUSED_GROUPNORM_STRICT"] = "1"
    writer = csv.writer(vars(options).pop("csv"), lineterminator="\n")
    rows = run(options)
    writer.writerows([COLUMNS, *rows])
    right = [row for row in rows if float(row[COLUMNS.index("difference")]) < MOST_DIFFERENCE]
    return int(len(right) < len(options.workloads))


if __name__ == "__main__":
    sys.exit(main())
