"""Attention with a wide head, as matrix products around our softmax."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fused_groupnorm import compat, fuse
from fused_groupnorm.attention import launch, rows

from fusing import DEVICE, prepared, randn
from hardware import GPUS, HAS_GPU

pytestmark = pytest.mark.skipif(not compat.CAN_MULTIPLY_IN_FLOAT32, reason="needs PyTorch 2.8")


@pytest.fixture(autouse=True)
def products(device, monkeypatch):
    if not HAS_GPU:
        monkeypatch.setattr(compat, "product_in_float32", lambda a, b: a.float() @ b.float())


def attended(query, key, value, mask=None, scale=0.2):
    result = torch.empty_like(query)
    rows.attend(query, key, value, mask, scale, result)
    return result


def assert_exact(ours, *operands, mask=None, scale=0.2):
    """Within the two roundings that PyTorch's own kernels make: of the weights, and the result."""
    mask = mask.double() if mask is not None and mask.is_floating_point() else mask
    wanted = F.scaled_dot_product_attention(*(t.double() for t in operands), mask, scale=scale)
    assert (ours - wanted).norm() <= 1.6 * (wanted.to(ours.dtype) - wanted).norm()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_odd_sizes_in_several_turns(dtype):
    query, key, value = (randn(2, n, 2, 8).to(dtype).transpose(1, 2) for n in (53, 37, 37))
    with mock.patch.object(rows, "weights_of", wraps=rows.weights_of) as softmax:
        assert_exact(attended(query, key, value), query, key, value)
    assert softmax.call_count == 2


def test_rows_longer_than_the_registers_hold():
    query, key, value = (randn(1, 1, n, 8).half() for n in (8, 70_001, 70_001))
    assert_exact(attended(query, key, value, scale=0.01), query, key, value, scale=0.01)


@pytest.mark.parametrize("kind", ["bool", "infinite", "lowest"])
def test_masks(kind):
    query, key, value = (randn(2, 1, 11, 8).bfloat16() for _ in range(3))
    mask = torch.ones(11, 11, dtype=torch.bool, device=DEVICE).tril(
        -1
    )  # the first row sees nothing
    if kind != "bool":
        lowest = -torch.inf if kind == "infinite" else torch.finfo(torch.bfloat16).min
        mask = torch.where(mask, 0.0, lowest).bfloat16()
    assert_exact(attended(query, key, value, mask), query, key, value, mask=mask)


def test_large_scores_and_a_nan():
    scores = torch.tensor([[3e38, -3e38, 0, 7] * 2, [0, torch.nan, 1, 2] * 2], device=DEVICE)
    weights, shares = launch.weights_of(scores, 3, 1.0, torch.float16)
    assert (weights[0] * shares[0]).tolist() == [1, *[0] * 7]
    assert shares[1].isnan()


def test_it_pays_for_a_vae_where_memory_is_fast():
    assert rows.pays(1, 16384, 16384, 512, GPUS["H100"])
    assert not rows.pays(1, 1024, 1024, 512, GPUS["H100"])
    assert not rows.pays(1, 16384, 16384, 512, GPUS["RTX 4090"])


class Attention(nn.Module):
    def __init__(self, width, **options):
        super().__init__()
        self.norm, self.options = nn.GroupNorm(2, width), options

    def forward(self, x):
        h = self.norm(x).mT.contiguous()[:, None]
        return F.scaled_dot_product_attention(h, h.flip(2), h.cos(), **self.options)


@pytest.mark.parametrize(
    ("width", "options", "trains", "is_taken"),
    [
        (264, {}, False, True),
        (264, {"scale": 0.01}, False, True),
        (256, {}, False, False),
        (264, {"is_causal": True}, False, False),
        (264, {}, True, False),
    ],
)
def test_the_pass_takes_wide_heads_in_inference(monkeypatch, width, options, trains, is_taken):
    monkeypatch.setattr(rows, "pays", lambda *_: True)
    model, input = prepared(Attention(width, **options)).half(), randn(2, width, 6).half()
    with (
        torch.set_grad_enabled(trains),
        mock.patch.object(rows, "attend", wraps=rows.attend) as ours,
    ):
        wanted = model(input)
        fuse(model, graph=True)
        result = model(input)
    assert ours.called == is_taken
    torch.testing.assert_close(result, wanted, rtol=5e-3, atol=5e-3, check_stride=True)
