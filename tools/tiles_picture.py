"""Draws what tiles do to an image, beside strips. It downloads a trained VAE, and needs a GPU.

python tools/tiles_picture.py docs/tiles.png
"""

import sys

import torch
from diffusers import AutoencoderKL
from matplotlib.figure import Figure

from fused_groupnorm import fuse
from fused_groupnorm.jit import devices

SIDE, TILE, LIMIT = 512, 256, 2**28
GAIN = 20


def scene():
    """A sunset over hills: smooth, and of another tone in each tile."""
    y, x = torch.meshgrid(*[torch.linspace(0, 1, SIDE)] * 2, indexing="ij")
    colour = lambda *values: torch.tensor(values).view(3, 1, 1)  # noqa: E731
    image = torch.lerp(colour(0.15, 0.3, 0.65), colour(1.0, 0.7, 0.4), (y / 0.7).clamp(max=1))
    glow = (-((x - 0.72) ** 2 + (y - 0.5) ** 2) / 0.006).exp()
    image = torch.lerp(image, colour(1.0, 0.97, 0.85), (1.6 * glow).clamp(max=1))
    for layer, top in enumerate((0.62, 0.72, 0.84)):
        ridge = top + 0.04 * (x * (7 + 3 * layer) + layer).sin() + 0.008 * (x * 43).sin()
        image = torch.lerp(
            image, colour(0.3, 0.26, 0.38) / (1 + layer), ((y - ridge) * 300).sigmoid()
        )
    return 2 * image[None] - 1


@torch.no_grad()
def main(path):
    torch.backends.cudnn.allow_tf32 = False
    vae = AutoencoderKL.from_pretrained("stabilityai/sd-vae-ft-mse").to(devices.default_device())
    latent = vae.encode(scene().to(vae.device)).latent_dist.mean
    whole = vae.decode(latent).sample
    vae.tile_sample_min_size, vae.tile_latent_min_size = TILE, TILE // 8
    decodes = {"stock's tiles": vae.tiled_decode(latent).sample}
    report = fuse(vae, graph=True, memory_limit=LIMIT)
    decodes["our strips"] = vae.decode(latent).sample
    assert any("cut into strips" in note for note in report.notes), report.notes

    panels = {"Decoded whole": whole}
    for name, image in decodes.items():
        error = (image - whole).norm() / whole.norm()
        panels[f"{GAIN} times the error of {name}: {error:.0e}"] = GAIN * (image - whole)
    figure = Figure(figsize=(9, 3.25), layout="constrained")
    for axes, (title, image) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        axes.imshow((image[0].permute(1, 2, 0).cpu() / 2 + 0.5).clamp(0, 1))
        axes.set_title(title, fontsize=9)
        axes.set_axis_off()
    figure.savefig(path, dpi=100, metadata={"Software": None})


if __name__ == "__main__":
    main(sys.argv[1])
