"""Strips give the whole call's result, whatever their height."""

import pytest
import torch
import torch.nn.functional as F
from strips import assert_exact_in_strips, pinned  # noqa: F401
from torch import nn

from fused_groupnorm.graph.analysis.calls import name_of

from architectures import VIDEO_VAES
from fusing import randn
from graphs import Parts, any_kernel  # noqa: F401

pytestmark = pytest.mark.usefixtures("any_kernel")


def convolved(h, size, rows=None, **options):
    weight = torch.arange(64.0 * size * (rows or size), device=h.device).sin().view(8, 8, -1, size)
    return F.conv2d(h, weight, **options)


def transposed(h, size, **options):
    weight = torch.arange(64.0 * size * size, device=h.device).sin().view(8, 8, size, size)
    return F.conv_transpose2d(h, weight, **options)


LOCAL = {
    "convolutions": lambda h: convolved(convolved(h, 5, padding=3), 3, dilation=2, padding="same"),
    "valid, and strided": lambda h: convolved(convolved(h, 3, 4), 3, stride=2, padding=1),
    "strides past the kernel": lambda h: convolved(h, 2, stride=3, padding=2),
    "transposed": lambda h: transposed(
        transposed(h, 4, stride=2, padding=1), 3, stride=2, padding=2, output_padding=1
    ),
    "pads": lambda h: F.pad(
        F.pad(F.pad(h, (0, 1, 3, 2), "reflect"), (1, 0, 0, 4), "replicate"), (0, 0, 5, 6), value=1.0
    ),
    "crops": lambda h: F.pad(F.pad(h, (0, 0, -2, 3)), (0, 0, 1, -4)),
    "resampling": lambda h: F.interpolate(
        F.interpolate(h, scale_factor=2, mode="bicubic"), size=(4 * h.shape[2], 5)
    ),
    "pools": lambda h: F.max_pool2d(F.avg_pool2d(h, 2, ceil_mode=True), 3, 2, 1),
    "shuffles": lambda h: F.pixel_unshuffle(F.pixel_shuffle(h, 2), 2),
    "a shuffle by views": lambda h: (
        h.view(2, 2, 2, 2, 13, 6).permute(0, 1, 4, 2, 5, 3).reshape(2, 2, 26, 12).repeat(1, 4, 1, 1)
    ),
    "tokens": lambda h: F.layer_norm(h.flatten(2).mT, (8,)).mT.reshape(h.shape).tanh(),
    "channels": lambda h: torch.cat([h[:, 4:], h[:, :4] * h.mean(1, keepdim=True)], 1),
}
WHOLE = {
    "a mean of rows": lambda h: h - h.mean(2, keepdim=True),
    "rows that are picked": lambda h: torch.cat([h[:, :, 3:], h[:, :, :3].flip(2)], 2),
    "rows and columns swapped": lambda h: h[:, :, :6] + h[:, :, :6].mT,
    "another factor": lambda h: F.interpolate(h, scale_factor=1.5),
    "circular padding": lambda h: F.pad(h, (1, 1, 1, 1), "circular"),
}


def between_norms(function):
    def model(m, x):
        h = function(m.first(F.silu(m.norm(x))))
        return m.second(F.silu(m.other_norm(h))) + h

    return Parts(model)


def whole_ops(schedule):
    """Those that take a local op's result."""
    steps = (step for step in schedule.steps[:-1] if not step.is_sweep)
    return [name_of(step.node) for step in steps if step.reads & schedule.whole]


@pytest.mark.parametrize("name", [*LOCAL, *WHOLE])
def test_ops(name):
    input = randn(2, 8, 13, 6) + torch.arange(13.0).view(-1, 1).to(randn(1))  # no two strips alike
    schedule = assert_exact_in_strips(
        between_norms((LOCAL | WHOLE)[name]), lambda m: m(input), 1, 5
    )
    assert bool(whole_ops(schedule)) == (name in WHOLE), whole_ops(schedule)


def test_full_size_terms_and_several_results():
    def modulated(m, x):
        h = m.first(x)
        h = F.silu(m.norm(h) * m.shortcut(x) + m.second(x))
        return h, m.third(h).chunk(2, 1), m.other_norm(h * m.scale)

    input = randn(2, 8, 7, 6)
    for spills in (True, False):
        assert_exact_in_strips(Parts(modulated), lambda m: m(input), 1 + 2 * spills, spills=spills)


def test_sequences():
    model = nn.Sequential(nn.Conv1d(2, 8, 5, 2), nn.GroupNorm(2, 8), nn.GELU(), nn.Conv1d(8, 2, 3))
    input = randn(3, 2, 41)
    assert not whole_ops(assert_exact_in_strips(model, lambda m: m(input), 1, 7))


CODER = {
    "down_block_types": ("DownEncoderBlock2D",) * 2,
    "up_block_types": ("UpDecoderBlock2D",) * 2,
    **{"block_out_channels": (8, 16), "norm_num_groups": 4},
}
WAN = {"base_dim": 4, "dim_mult": [1, 2], "num_res_blocks": 1, "temperal_downsample": [True]}
HUNYUAN = {"block_out_channels": (8, 8, 8, 8), "norm_num_groups": 4, "layers_per_block": 1}
FLUX = CODER | {"latent_channels": 16, "use_quant_conv": False, "use_post_quant_conv": False}
VAES = {  # the class, its options, a latent and a sample
    "SD": ("", CODER, (2, 4, 7, 5), (2, 3, 15, 10)),
    "FLUX": ("", FLUX, (1, 16, 5, 6), (1, 3, 11, 12)),
    "Wan": ("Wan", WAN, (1, 16, 3, 5, 4), (2, 3, 9, 10, 6)),
    "Qwen-Image": ("QwenImage", WAN, (2, 16, 1, 5, 4), (1, 3, 1, 14, 6)),
    "HunyuanVideo": ("HunyuanVideo", HUNYUAN, (1, 16, 2, 3, 2), (1, 3, 5, 24, 16)),
}
USUAL = {("SD", "decode"), ("SD", "encode"), ("Wan", "decode")}


@pytest.mark.models
@pytest.mark.parametrize(
    ("name", "method"),
    [
        pytest.param(name, method, marks=[] if (name, method) in USUAL else pytest.mark.wide)
        for name in VAES
        for method in ("decode", "encode")
    ],
)
def test_vaes(name, method, pinned):  # noqa: F811
    family, options, *shapes = VAES[name]
    vae = getattr(pytest.importorskip("diffusers"), f"AutoencoderKL{family}")(**options)
    input = randn(*shapes[method == "encode"])

    def run(model):
        result = getattr(model, method)(input)
        return result.sample if method == "decode" else result.latent_dist.parameters

    schedule = assert_exact_in_strips(vae, run, 1, 4, limit=1e-4)
    sweeps = [step for step in schedule.steps if step.is_sweep]
    assert len(whole_ops(schedule)) <= 4 < len(sweeps), whole_ops(schedule)  # those of attention
    assert not pinned


@pytest.mark.models
@pytest.mark.wide
def test_hunyuan_15_whose_mask_is_ours():
    vae, latent = VIDEO_VAES["HunyuanVideo15"](), randn(1, 4, 2, 5, 3)
    assert_exact_in_strips(vae, lambda m: m.decode(latent).sample, 3, limit=1e-4)
