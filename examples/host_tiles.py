"""Normalises an image that stays in host memory, with one tile at a time on the GPU.

    python examples/host_tiles.py --size 2048 --rows 128

Without a GPU it takes the same steps on the CPU.
"""

import argparse

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fused_groupnorm import merge_moments, normalize_tile, tile_moments


@torch.no_grad()
def norm_silu_by_tiles(norm: nn.GroupNorm, image: Tensor, rows: int) -> Tensor:
    """Each tile visits the norm's device twice: for its moments, and to be normalised."""
    device, output = norm.weight.device, torch.empty_like(image)
    tiles = image.split(rows, dim=2)
    moments = merge_moments(tile_moments(tile.to(device), norm.num_groups) for tile in tiles)
    arguments = moments, norm.weight, norm.bias, norm.eps
    for tile, target in zip(tiles, output.split(rows, dim=2), strict=True):
        target.copy_(normalize_tile(tile.to(device), *arguments, activation="silu"))
    return output


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--size", type=int, default=1024, help="the image's height and width")
    parser.add_argument("--rows", type=int, default=64, help="the height of a tile")
    options = parser.parse_args()

    image = torch.randn(1, 64, options.size, options.size)
    image += torch.linspace(0, 5, options.size)[:, None]  # so each tile has another mean
    norm = nn.GroupNorm(32, 64, device="cuda" if torch.cuda.is_available() else "cpu")
    output = norm_silu_by_tiles(norm, image, options.rows)

    exact = F.silu(F.group_norm(image[:, :2].double(), 1))  # the first group
    torch.testing.assert_close(output[:, :2], exact.float())
    print("the first group matches the untiled result")
    print(f"image: {image.nbytes} bytes; tile: {image[:, :, : options.rows].nbytes} bytes")
    if torch.cuda.is_available():
        print(f"peak GPU memory: {torch.cuda.max_memory_allocated()} bytes")


if __name__ == "__main__":
    main()
