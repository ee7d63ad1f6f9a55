"""Samples from a trained DDPM, stock and fused, from the same noise.

    python examples/ddpm_cifar10.py --output ddpm-results

Writes stock.png, fused.png, difference.png and timings.json. Needs diffusers.
"""

import argparse
import json
import math
import time
from pathlib import Path

import torch
from diffusers import DDIMScheduler, DDPMPipeline
from PIL import Image
from torch import Tensor, nn

from fused_groupnorm import fuse

FILES = "stock.png", "fused.png", "difference.png", "timings.json"


@torch.no_grad()
def sample(unet: nn.Module, scheduler: DDIMScheduler, noise: Tensor, steps: int) -> Tensor:
    """Images in [0, 1], on the CPU. DDIM adds no noise of its own, so runs can be compared."""
    scheduler.set_timesteps(steps)
    images = noise
    for step in scheduler.timesteps:
        images = scheduler.step(unet(images, step).sample, step, images).prev_sample
    return (images / 2 + 0.5).clamp(0, 1).cpu()


def timed_sample(
    unet: nn.Module, scheduler: DDIMScheduler, noise: Tensor, steps: int
) -> tuple[Tensor, float]:
    sample(unet, scheduler, noise, 2)  # the first call traces the model, and compiles kernels
    start = time.perf_counter()
    return sample(unet, scheduler, noise, steps), time.perf_counter() - start


def save_grid(images: Tensor, path: Path) -> None:
    count, _, height, width = images.shape
    columns = math.ceil(math.sqrt(count))
    grid = Image.new("RGB", (columns * width, math.ceil(count / columns) * height))
    for index, image in enumerate((images * 255).round().byte()):
        row, column = divmod(index, columns)
        pixels = image.expand(3, -1, -1).permute(1, 2, 0).numpy()
        grid.paste(Image.fromarray(pixels), (column * width, row * height))
    with path.open("xb") as file:
        grid.save(file, "PNG")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--model", default="google/ddpm-cifar10-32", help="a model hub name or a local folder")
    add("--output", type=Path, default=Path("ddpm-results"), help="the folder to write to")
    add("--images", type=int, default=16)
    add("--steps", type=int, default=50)
    add("--seed", type=int, default=0)
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add("--no-graph", action="store_true", help="swap modules instead of rewriting the graph")
    add("--channels-last", action="store_true", help="pass channels_last=True to fuse")
    options = parser.parse_args(arguments)
    if options.images < 1 or options.steps < 1:
        parser.error("--images and --steps must be at least 1")
    paths = [options.output / name for name in FILES]
    for path in paths:
        if path.exists():
            parser.error(f"{path} exists already: choose another --output")
    try:
        pipeline = DDPMPipeline.from_pretrained(options.model)
        options.output.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        parser.error(f"cannot load {options.model} or make {options.output}: {error}")

    unet = pipeline.unet.to(options.device)
    scheduler = DDIMScheduler.from_config(pipeline.scheduler.config)
    size = unet.config.sample_size
    shape = (
        options.images,
        unet.config.in_channels,
        *((size, size) if isinstance(size, int) else size),
    )
    noise = torch.randn(shape, generator=torch.manual_seed(options.seed)).to(options.device)

    stock, stock_seconds = timed_sample(unet, scheduler, noise, options.steps)
    report = fuse(unet, graph=not options.no_graph, channels_last=options.channels_last)
    fused, fused_seconds = timed_sample(unet, scheduler, noise, options.steps)
    print(report)

    difference = (fused - stock).abs()
    largest = difference.max().item()
    save_grid(stock, paths[0])
    save_grid(fused, paths[1])
    save_grid(difference / (largest or 1), paths[2])  # stretched, or it would be plain black
    summary = {
        "model": options.model,
        "device": torch.cuda.get_device_name(noise.device) if noise.is_cuda else options.device,
        "pytorch": torch.__version__,
        "images": options.images,
        "steps": options.steps,
        "stock_seconds": stock_seconds,
        "fused_seconds": fused_seconds,
        "largest_difference": largest,
        "mean_difference": difference.mean().item(),
    }
    with paths[3].open("x") as file:
        json.dump(summary, file, indent=2)
    print(json.dumps(summary, indent=2))


if __name__ == "__main__":
    main()
