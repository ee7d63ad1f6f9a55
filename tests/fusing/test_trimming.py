"""What is taken out of the graphs of repeated blocks."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from fused_groupnorm import fuse

from fusing import DEVICE, error, randn
from graphs import any_kernel, fresh_dynamo  # noqa: F401

pytestmark = pytest.mark.usefixtures("any_kernel")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.layers = (
            nn.LayerNorm(8),
            nn.Sequential(*(nn.Linear(8, 8) for _ in range(6))),
        )

    def forward(self, x):
        heads = self.layers(self.norm(x)).unsqueeze(3).reshape(len(x), -1, 1, 8).transpose(1, 2)
        with sdpa_kernel([SDPBackend.MATH], set_priority=True):
            mixed = F.scaled_dot_product_attention(heads, heads, heads)
        return x + mixed[:, 0]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.blocks = nn.GroupNorm(2, 6), nn.Sequential(*(Block() for _ in range(4)))

    def forward(self, x):
        return self.blocks(F.silu(self.norm(x)))


@torch.no_grad()
def test_attention_gets_its_chosen_kernel_and_the_choice_is_undone():
    def run():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            result = model(x)
        return result, [event.name for event in profile.events()]

    model, x = Model().to(DEVICE), randn(2, 6, 8)
    expected, stock_ops = run()
    fuse(model, graph=True)
    model(x)
    actual, ops = run()
    assert error(actual, expected) < 1e-4
    assert ops.count("aten::_scaled_dot_product_attention_math") == 4
    assert ops.count("aten::unsqueeze") <= stock_ops.count("aten::unsqueeze") - 4
    assert torch.backends.cuda.flash_sdp_enabled()


@pytest.mark.parametrize("register", ["register_forward_pre_hook", "register_forward_hook"])
@torch.no_grad()
def test_hook_that_comes_to_take_keywords_gets_them(register):
    def hook(module, args, *rest):
        if register == "register_forward_hook":
            return rest[-1] * (1 + len(rest))
        return ((3 * args[0],), *rest) if rest else 2 * args[0]

    stock, x = Model().to(DEVICE), randn(2, 6, 8)
    model = copy.deepcopy(stock)
    fuse(model, graph=True)
    assert error(model(x), stock(x)) < 1e-4
    for takes in (False, True):
        with (
            getattr(model.blocks[1].layers[2], register)(hook, with_kwargs=takes),
            getattr(stock.blocks[1].layers[2], register)(hook, with_kwargs=takes),
        ):
            assert error(model(x), stock(x)) < 1e-4


@pytest.mark.parametrize("has_gradients", [False, True])
def test_the_callers_choice_of_attention_outlasts_a_call(has_gradients):
    model, x = Model().to(DEVICE), randn(2, 6, 8)
    report = fuse(model, graph=True)
    with torch.set_grad_enabled(has_gradients):
        for _ in range(2):
            model(x)
            assert torch.backends.cuda.flash_sdp_enabled()
            with sdpa_kernel(SDPBackend.MATH):
                model(x)
                assert not torch.backends.cuda.flash_sdp_enabled()
    assert report.fused
    assert report.notes == []
