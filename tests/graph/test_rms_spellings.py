"""The RMS norm over channels gets our kernel, however it is spelled."""

import pytest
import torch
import torch.nn.functional as F

from fusing import with_kernels  # noqa: F401
from graphs import compare, fresh_dynamo, sample  # noqa: F401


def column(parameter):
    return parameter.view(8, 1, 1, 1)


def last(norm):
    return lambda m, x: norm(m, x.movedim(1, -1)).movedim(-1, 1)


SPELLINGS = {
    "wan": lambda m, x: F.normalize(x.float(), dim=1).to(x.dtype) * 8**0.5 * column(m.weight) + 0.0,
    "wan with bias": lambda m, x: F.normalize(x) * 8**0.5 * column(m.weight) + column(m.bias),
    "another length": lambda m, x: 3 * F.normalize(x, 2, -4, 0.5),
    "negative length": lambda m, x: F.normalize(x) * -(8**0.5),
    "no length": lambda m, x: F.normalize(x) * column(m.weight).float(),
    "pixel norm": lambda m, x: x / torch.sqrt(torch.mean(x**2, dim=1, keepdim=True) + 1e-8),
    "product": lambda m, x: (0.1 + (x * x).mean([1], True)).rsqrt() * x,
    "ltx": last(
        lambda m, x: (x * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-8)).to(x.dtype)
    ),
    "square": last(lambda m, x: x * (x.square().mean(-1, True) + 0.1).rsqrt() * m.weight + m.bias),
    "F.rms_norm": lambda m, x: F.rms_norm(x.permute(0, 2, 3, 4, 1), (8,), m.weight, 1e-5).permute(
        0, 4, 1, 2, 3
    ),
    "transposed": lambda m, x: torch.rms_norm(x.transpose(1, 4), [8], None, 0.1).transpose(4, 1),
}


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-4), (torch.bfloat16, 3e-2)])
@pytest.mark.parametrize("name", SPELLINGS)
def test_spelling(name, dtype, limit):
    def function(m, x):
        total = x + m.first(x)
        return total * m.second(F.silu(SPELLINGS[name](m, total)).to(dtype))

    result = compare(function, sample(3, 4, 6, dtype=dtype), dtype=dtype, limit=limit)
    assert (result.activations, result.terms) == (["silu"], [{"add", "residual"}])
    assert result.norms[0].has_kernel
    assert {"normalize", "rms_norm", "mean", "movedim", "permute"}.isdisjoint(result.ops)


def test_norm_that_stays_permuted():
    def function(m, x):
        return F.gelu(F.rms_norm(x.movedim(1, -1), (8,), m.weight))

    assert compare(function, sample(3, 4, 6)).activations == ["gelu"]


@pytest.mark.parametrize(("samples", "activation"), [(1, "silu"), (2, None)])
def test_modulation_of_one_sample_is_a_weight_and_bias(samples, activation):
    def function(m, x):
        h = SPELLINGS["ltx"](m, x)
        return F.silu(h * (1 + m.scale[:samples]) + m.shift[:samples])

    assert compare(function, sample(3, 4, 6)[:samples]).activations == [activation]


def changes_the_mean(m, x):
    mean = x.pow(2).mean(1, keepdim=True)
    mean[0] = 1
    return x * torch.rsqrt(mean + 1e-6)


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: F.normalize(x),
        lambda m, x: F.normalize(x, p=1) * 2,
        lambda m, x: F.normalize(x, dim=2) * 2,
        lambda m, x: F.normalize(x, dim=(1, 2)) * 2,
        lambda m, x: F.rms_norm(x, (6,)),
        lambda m, x: F.rms_norm(x.movedim(1, -1), (6, 8)),
        lambda m, x: x * torch.rsqrt(x.pow(4).mean(1, keepdim=True) + 1e-6),
        lambda m, x: x * torch.rsqrt(x.sin().pow(2).mean(1, keepdim=True) + 1e-6),
        lambda m, x: x * torch.sqrt(x.pow(2).mean(1, keepdim=True) + 1e-6),
        lambda m, x: x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + m.scale.abs()),
        changes_the_mean,
    ],
)
def test_what_only_looks_like_it(function):
    assert not compare(function, sample(3, 4, 6), trains=False).norms
