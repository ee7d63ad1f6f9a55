"""Small random programs give eager's outputs, strides, changed inputs and gradients."""

import os
import random
import re

import pytest
import torch
import torch.nn.functional as F

from fused_groupnorm.graph.ops import conv_ops

from checks import in_layout
from graphs import Parts, any_kernel, compare, observed, sample  # noqa: F401

PROGRAMS = int(os.environ.get("PROGRAMS", 40))

# Each line makes `new` from earlier values `a` and `b`, and all keep the shape [2, 8, 6, 6].
CONVOLUTIONS = [f"new = m.{name}(a)" for name in ("first", "second", "third", "shortcut")]
NORMS = [
    "new = m.norm(a)",
    "new = m.other_norm(a)",
    "new = F.instance_norm(a, weight=m.weight, eps=0.1)",
]
ACTIVATIONS = [
    "new = F.silu(a)",
    "new = F.silu(a, inplace=True)",
    "new = F.leaky_relu(a, 0.2, inplace=True)",
    "new = a * a.sigmoid()",
    "a *= a.sigmoid(); new = a",
    "new = F.gelu(a)",
    "new = F.prelu(a, m.bias)",
]
TERMS = [
    "new = a + m.shift",
    "new = a * (1 + m.scale) + m.shift",
    "new = m.scale * a",
    "a += m.shift; new = a",
    "new = a + b",
    "new = b + a",
    "new = a + b.mean((2, 3), keepdim=True)",
    "a += b * 1; new = a",
]
OTHERS = [
    "new = a / 1",
    "new = a.clone()",
    "new = a.contiguous()",
    "new = a.contiguous(memory_format=torch.channels_last)",
    "new = a.float()",
    "new = a.double().float()",
    "new = F.dropout(a, 0.5, False)",
    "new = F.dropout(a, 0.2)",
    "new = a.transpose(2, 3)",
    "new = a.reshape(2, 8, -1).reshape(a.shape)",
    "new = a.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)",
    "new = a.contiguous().view(2, -1).view_as(a)",
    "new = a.flip(3)",
    "new = a.reshape(2, 8, 2, 3, 6).permute(0, 1, 3, 2, 4).flatten(2, 3)",
    "new = a[:, ::2].repeat_interleave(2, 1)",
    "new = a.detach()",
    "new = torch.cat([a[:, :3], b[:, 3:]], 1)",
    "new = m.norm(torch.cat([m.first(a) + b, a], 1).chunk(2, 1)[0])",
    "c = torch.cat([m.first(a) + m.second(b), a], 1); new = (F.group_norm(c, 2) * c)[:, 4:12]",
    "new = torch.cat([m.norm(part) for part in a.split(1)])",
    "new = m.norm(a) + a",
    "new = a[..., ::2].repeat_interleave(2, -1)",
    "new = a[:, :4].repeat(1, 2, *[1] * (a.dim() - 2))",
    "new = F.pixel_shuffle(F.pixel_unshuffle(a, 2).relu(), 2)",
    "z = F.interpolate(F.max_pool2d(b, 2), (6, 6)); new = m.norm(a)*m.shortcut(z) + m.shortcut(z)",
    "new = F.pad(a, (0, 0, 0, 0))",
    "new = F.pad(a, (1, 1, 1, 1))[:, :, 2:, :-2]",
    "new = F.pad(a, (1, -1, 0, 0), value=0.5)",
    "new = F.conv2d(F.pad(a, (1, 1, 1, 1)), m.first.weight, m.second.bias)",
    "new = F.conv2d(F.pad(a, (1, 1, 2, 0), mode='replicate'), m.first.weight, m.second.bias)",
    "new = F.conv2d(F.pad(a, (1, 1, 1, 1), mode='reflect'), m.first.weight)",
    "new = F.avg_pool2d(a.contiguous(), 3, 1, 1)",
    "new = F.avg_pool2d(m.second(F.interpolate(a, scale_factor=2.0)), 2)",
    "new = F.interpolate(F.max_pool2d(a, 2), scale_factor=2.0, mode='bilinear')",
    "b.mul_(0.5); new = a",
    "b[:, :2] = 1; new = a",
    "b[0].add_(1); new = a",
]

# Likewise for videos, of the shape [2, 8, frames, 4, 4].
CHANNEL_NORMS = [
    "new = F.normalize(a, dim=1) * 8**0.5 * m.weight.view(8, 1, 1, 1) + 0.0",
    "new = a * (a.square().mean(1, keepdim=True) + 1e-3).rsqrt()",
    "new = F.rms_norm(a.movedim(1, -1), [8], m.weight, 1e-3).movedim(-1, 1)",
]
FRAME_CONVOLUTIONS = [
    f"new = F.conv3d({input}, m.first.weight, m.second.bias, padding={padding})"
    for input, padding in [
        ("F.pad(a, (1, 1, 1, 1, 2, 0))", 0),
        ("F.pad(a, (1, 1, 1, 1, 2, 0), mode='replicate')", 0),
        ("F.pad(torch.cat([b[:, :, -1:], a], 2), (1, 1, 1, 1, 1, 0))", 0),
        ("torch.cat([F.pad(b, (0, 0, 0, 0, 1, 0))[:, :, -2:].clone(), a], 2)", (0, 1, 1)),
        ("torch.cat([a[:, :, :1]] * 2 + [a], 2)", (0, 1, 1)),
        ("torch.cat([a[:, :, :1], a, a[:, :, -1:]], 2)", (0, 1, 1)),
    ]
]
VIDEO_OTHERS = [
    *(
        line
        for line in OTHERS
        if not re.search("2d|pad|pixel|interpolate|permute|last|transpose", line)
    ),
    "new = a.transpose(3, 4)",
    "new = a.contiguous(memory_format=torch.channels_last_3d)",
    "new = torch.cat([b[:, :, :0], a[:, :, -1:].clone(), a[:, :, 1:]], 2)",
    "new = m.second(F.interpolate(a, scale_factor=(1.0, 2.0, 2.0)))[..., ::2, ::2]",
    "new = torch.stack([a, b], 3).mean(3)",
]
IMAGES = CONVOLUTIONS, NORMS, OTHERS
VIDEOS = CONVOLUTIONS + FRAME_CONVOLUTIONS, NORMS + CHANNEL_NORMS, VIDEO_OTHERS


def random_source(rng, convolutions, norms, others):
    """Mostly blocks as models have them, with other ops and shared values thrown in."""
    kinds = []
    for _ in range(rng.randint(2, 4)):
        for kind, chance in [
            (convolutions, 0.9),
            (TERMS, 0.5),
            (norms, 0.9),
            (TERMS, 0.3),
            (ACTIVATIONS, 0.8),
        ]:
            kinds += [kind] * (rng.random() < chance) + [others] * (rng.random() < 0.25)
    lines = ["def function(m, v0):"]
    for count, kind in enumerate([*kinds, norms, convolutions], 1):
        a = count - 1 if rng.random() < 0.9 else rng.randrange(count)
        lines.append(
            f"    a, b = v{a}, v{rng.randrange(count)}; {rng.choice(kind)}; v{count} = new"
        )
    results = {count, *rng.sample(range(count), rng.choice([0, 0, 1, 2]))}
    return "\n".join([*lines, f"    return {', '.join(f'v{number}' for number in results)},"])


@pytest.mark.usefixtures("any_kernel")
@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_random_program(seed, monkeypatch, request):
    if seed % 4 < 2:  # as if the tensors were large
        request.getfixturevalue("as_if_large")
        monkeypatch.setattr(conv_ops, "FEWEST_TO_FOLD", 0)
    rng, trains = random.Random(seed), seed % 2 == 0
    lines, size = (VIDEOS, (rng.choice([1, 3]), 4, 4)) if seed % 5 < 2 else (IMAGES, (6, 6))
    input = in_layout(sample(*size), rng.choice(["contiguous"] * 3 + ["channels_last"]))
    while True:
        source, names = random_source(rng, *lines), {"torch": torch, "F": F, "__name__": __name__}
        exec(source, names)
        try:
            model = Parts(names["function"], len(size))
            observed(model, model, [input], trains)
            break
        except RuntimeError:  # it overwrote what backward needs, so eager refuses it too
            continue
    print(source)
    assert compare(names["function"], input, trains=trains, limit=1e-3).norms
