"""Measures how long a served UNet stalls for tracing, as requests change.

The UNet has SDXL's depth at a tiny width, and needs no GPU. A stall is a request's time less that
of the same request again. The unit is one trace by ``torch.compile(backend="eager")``.
"""

import argparse
import runpy
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import peft
import torch
from torch import nn

from fused_groupnorm import fuse
from fused_groupnorm.report import Report

from workloads import sdxl_unet

Request = Callable[[], object]

ATTENTION = ["to_q", "to_k", "to_v", "to_out.0"]
LORAS = {
    "attention": ATTENTION,
    "all": [*ATTENTION, "proj", "proj_in", "proj_out", "conv1", "conv2"],
}
TINY_WIDTHS = {
    **{"block_out_channels": (32, 64, 128), "attention_head_dim": (1, 2, 4)},
    **{"cross_attention_dim": 32, "addition_time_embed_dim": 8},
    "projection_class_embeddings_input_dim": 32 + 6 * 8,
}


class Server(NamedTuple):
    widths: dict[str, Any]
    device: str
    dtype: torch.dtype
    side: int  # of the first request's latent

    def load(self) -> nn.Module:
        with torch.device(self.device):
            return nn.Module.to(sdxl_unet(**self.widths), self.dtype).eval()

    def request(
        self, model: Any, batch: int = 2, size: tuple[float, float] = (1, 1), tokens: int = 77
    ) -> Request:
        def randn(*shape: int) -> torch.Tensor:
            return torch.randn(batch, *shape, device=self.device, dtype=self.dtype)

        config = model.config
        pooled = config.projection_class_embeddings_input_dim - 6 * config.addition_time_embed_dim
        latent = randn(4, *(int(self.side * factor) for factor in size))
        step, prompt = (
            torch.tensor(500, device=self.device),
            randn(tokens, config.cross_attention_dim),
        )
        added = {"text_embeds": randn(pooled), "time_ids": randn(6)}
        return lambda: model(latent, step, prompt, added_cond_kwargs=added).sample.sum().item()

    def requests(self, targets: list[str], reports: list[Report]) -> Iterator[tuple[str, Request]]:
        model: Any = self.load()
        reports.append(fuse(model, graph=True))
        yield "The first", self.request(model)
        for name, size in ("Taller", (1.5, 1)), ("Wider", (0.75, 1.25)), ("Smaller", (0.5, 0.5)):
            yield name, self.request(model, size=size)
        yield "A batch of 1", self.request(model, batch=1)
        yield "A longer prompt", self.request(model, tokens=154)
        model.add_adapter(peft.LoraConfig(r=8, target_modules=targets, init_lora_weights=False))
        yield "A LoRA", self.request(model)
        model.set_adapters("default", 0.7)
        yield "A new strength", self.request(model)
        second = self.load()
        reports.append(fuse(second, graph=True))
        yield "A second checkpoint", self.request(second)


def stall(request: Request) -> float:
    times = []
    for _ in range(2):
        start = time.perf_counter()
        request()
        times.append(time.perf_counter() - start)
    return max(times[0] - times[1], 0.0)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lora", choices=LORAS, default="attention", help="the layers it adapts")
    parser.add_argument("--sdxl", action="store_true", help="at full width on a GPU, with no unit")
    options = parser.parse_args()
    if options.sdxl:
        server = Server({}, "cuda", torch.bfloat16, 128)
    else:
        server = Server(TINY_WIDTHS, "cpu", torch.float32, 16)
        runpy.run_path(str(Path(__file__).parents[1] / "tests" / "support" / "without_gpu.py"))
        torch.set_num_threads(1)  # more would only add noise
    reports: list[Report] = []
    traces, total = 0, 0.0
    print("| Request | Traces | Stall, s |\n|---|--:|--:|")
    for name, request in server.requests(LORAS[options.lora], reports):
        seconds, before = stall(request), traces
        traces, total = sum(len(report.traces) for report in reports), total + seconds
        print(f"| {name} | {traces - before} | {seconds:.1f} |", flush=True)
    print(f"| All | {traces} | {total:.1f} |\n")
    print(*(trace for report in reports for trace in report.traces), *reports[0].notes, sep="\n")
    if not options.sdxl:
        unit = stall(server.request(torch.compile(server.load(), backend="eager")))
        print(f"\nThe unit is {unit:.1f} s, so the stalls are {total / unit:.2f} units.")


if __name__ == "__main__":
    main()
