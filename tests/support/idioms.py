"""Small models written in the ways that research code is. Each takes `[2, 8, *spatial]`."""

import torch
import torch.nn.functional as F
from torch import nn


def conv(kernel=3, rank=2, width=8, **options):
    return getattr(nn, f"Conv{rank}d")(8, width, kernel, **{"padding": kernel // 2, **options})


class Blocks(nn.Module):
    """Three blocks between two convolutions, with an embedding for those that want one."""

    def __init__(self, block, rank=2):
        super().__init__()
        self.stem, self.head = conv(rank=rank), conv(rank=rank)
        self.blocks = nn.ModuleList(block() for _ in range(3))
        self.embedding = nn.Parameter(torch.randn(2, 4))

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x, self.embedding)
        return self.head(x)


class Residual(nn.Module):
    """The layers that most of these blocks have."""

    norm, rank, terms = nn.GroupNorm, 2, 1

    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = self.norm(2, 8), self.norm(2, 8)
        self.conv1, self.conv2 = conv(rank=self.rank), conv(rank=self.rank)
        self.project = nn.Linear(4, 8 * self.terms)


class Swish(Residual):
    """As in latent diffusion's and FLUX's autoencoders."""

    def forward(self, x, _):
        h = self.norm1(x)
        h = self.norm2(self.conv1(h * torch.sigmoid(h)))
        return x + self.conv2(h * torch.sigmoid(h))


class SwishInPlace(Residual):
    def forward(self, x, _):
        h = x
        for norm, convolve in ((self.norm1, self.conv1), (self.norm2, self.conv2)):
            h = norm(h)
            h *= torch.sigmoid(h)
            h = convolve(h)
        h += x
        return h


class WideNorm(nn.GroupNorm):
    def forward(self, x):
        return super().forward(x.float()).type(x.dtype)


class SlicedSequential(nn.Module):
    """As in guided diffusion, which modulates between two layers of one container."""

    def __init__(self):
        super().__init__()
        self.before = nn.Sequential(WideNorm(2, 8), nn.SiLU(), conv())
        self.after = nn.Sequential(WideNorm(2, 8), nn.SiLU(), nn.Dropout(0.0), conv())
        self.project = nn.Linear(4, 16)

    def forward(self, x, embedding):
        scale, shift = self.project(embedding)[..., None, None].chunk(2, 1)
        return x + self.after[1:](self.after[0](self.before(x)) * (1 + scale) + shift)


class FunctionalNorm(nn.Module):
    def __init__(self, groups, channels):
        super().__init__()
        self.groups = groups
        self.gain, self.offset = (nn.Parameter(torch.randn(channels)) for _ in range(2))

    def forward(self, x):
        return F.group_norm(x, self.groups, self.gain.to(x.dtype), self.offset.to(x.dtype))


class OwnBias(Residual):
    """As in EDM, whose layers are functions, and whose convolutions add their biases in place."""

    norm, terms = FunctionalNorm, 2

    def forward(self, x, embedding):
        h = F.conv2d(F.silu(self.norm1(x)), self.conv1.weight, padding=1)
        h = h.add_(self.conv1.bias.reshape(1, -1, 1, 1))
        scale, shift = self.project(embedding).unsqueeze(2).unsqueeze(3).chunk(2, dim=1)
        h = self.conv2(F.silu(torch.addcmul(shift, self.norm2(h), scale + 1)))
        return h.add_(x) * 0.5**0.5


class CastingNorm(nn.GroupNorm):
    def forward(self, x):
        weight, bias = (p.to(x.device, x.dtype, copy=True) for p in (self.weight, self.bias))
        return F.group_norm(x, self.num_groups, weight, bias, self.eps)


class CastsWeights(Residual):
    """As in ComfyUI, which copies each weight when it is needed."""

    norm = CastingNorm

    def forward(self, x, embedding):
        h = self.conv1(F.silu(self.norm1(x), inplace=True))
        h = h + self.project(embedding)[:, :, None, None]
        return x + self.conv2(F.silu(self.norm2(h), inplace=True))


class Policy(Residual):
    """As in diffusion policies: one dimension, Mish, and modulation after the activation."""

    rank, terms = 1, 2

    def forward(self, x, embedding):
        terms = self.project(embedding).reshape(-1, 2, 8, 1)
        h = terms[:, 0] * F.mish(self.norm1(self.conv1(x))) + terms[:, 1]
        return x + F.mish(self.norm2(self.conv2(h)))


class FrameByFrame(Residual):
    """As in causal video autoencoders, whose norms must not look at later frames."""

    rank = 3

    def forward(self, x, _):
        h = x
        for norm, convolve in ((self.norm1, self.conv1), (self.norm2, self.conv2)):
            batch, _, frames, *image = h.shape
            h = norm(h.transpose(1, 2).reshape(batch * frames, 8, *image))
            h = convolve(F.silu(h.reshape(batch, frames, 8, *image).transpose(1, 2)))
        return x + h


class StandardisedWeights(Residual):
    """As in the annotated diffusion model."""

    terms = 2

    def forward(self, x, embedding):
        variance, mean = torch.var_mean(self.conv1.weight, (1, 2, 3), keepdim=True)
        weight = (self.conv1.weight - mean) * (variance + 1e-5).rsqrt()
        scale, shift = self.project(embedding).view(2, 16, 1, 1).chunk(2, dim=1)
        h = self.norm1(F.conv2d(x, weight, self.conv1.bias, padding=1)) * (scale + 1) + shift
        return F.silu(self.norm2(self.conv2(F.silu(h)))) + x


# Each block, with the number of its spatial dimensions.
IDIOMS = {
    block.__name__: (block, getattr(block, "rank", 2))
    for block in (
        *(Swish, SwishInPlace, SlicedSequential, OwnBias),
        *(CastsWeights, Policy, FrameByFrame, StandardisedWeights),
    )
}
