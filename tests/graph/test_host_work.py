"""The rewrites that spare a training step small ops and casts."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fused_groupnorm.graph.lower import embeddings
from fused_groupnorm.graph.ops import autograd_ops, parameter_ops

from fusing import DEVICE
from graphs import any_kernel, autocast, compare, fresh_dynamo, sample, targets  # noqa: F401

pytestmark = pytest.mark.usefixtures("any_kernel")


class Block(nn.Module):
    def __init__(self, inputs, outputs, has_bias):
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=has_bias)
        self.projection, self.norm = nn.Linear(5, outputs), nn.GroupNorm(2, outputs)

    def forward(self, x, embedding, view):
        return F.silu(self.norm(self.conv(x) + view(self.projection(F.silu(embedding)))))


class Blocks(nn.Module):
    def __init__(self, view=lambda t: t[:, :, None, None], between=None, has_bias=True):
        super().__init__()
        widths = (8, 6), (6, 12), (12, 4), (4, 8)
        self.blocks = nn.ModuleList(Block(*pair, has_bias) for pair in widths).to(DEVICE)
        self.view, self.between = view, between

    def forward(self, x, embedding):
        x = self.blocks[0](x, embedding, self.view)
        if self.between:
            x = self.between(x, embedding)
        for block in self.blocks[1:]:
            x = block(x, embedding, self.view)
        return x


def linears_left(model, **options):
    """And how many projections were joined."""
    result = compare(model, sample(), torch.randn(2, 5).to(DEVICE), **options)
    joined = [len(n.args[2]) for n in result.nodes if n.target is parameter_ops.projections]
    return result.ops.count("linear"), joined


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("has_bias", [False, True])
def test_embeddings_are_projected_together(trains, has_bias):
    assert linears_left(Blocks(has_bias=has_bias), trains=trains) == (0, [4])


def test_projections_under_autocast_and_with_any_size():
    model = Blocks(lambda t: t[..., None].unsqueeze(-1))
    with autocast():
        assert linears_left(model, limit=3e-2, dynamic=True) == (0, [4])


def test_index_that_moves_samples_is_no_view():
    assert linears_left(Blocks(lambda t: t[[1, 0], :, None, None])) == (4, [])


def test_projection_that_no_loss_reaches_gets_no_gradient():
    assert linears_left(Blocks(between=lambda x, _: x.detach())) == (1, [3])


def test_projection_does_not_pass_a_change_of_the_embedding():
    model = Blocks(between=lambda x, embedding: x * embedding.mul_(2).sum())
    assert linears_left(model, trains=False) == (1, [3])


def test_frozen_projection_stays_apart():
    model = Blocks()
    model.blocks[2].projection.requires_grad_(False)
    assert linears_left(model) == (1, [3])


def test_distributed_training_keeps_the_order_of_its_gradients(monkeypatch):
    monkeypatch.setattr(embeddings, "is_distributed", lambda: True)
    assert linears_left(Blocks()) == (4, [])
    assert linears_left(Blocks(), trains=False) == (0, [4])


FORKS = {  # what reads a float32 result, and how many casts are shared
    "skip": (lambda m, h: m.first(h) + h, 1),
    "two convolutions": (lambda m, h: m.first(h) + m.shortcut(h), 2),
    "one without a gradient": (lambda m, h: (m.first(h).detach(), m.shortcut(h) * h), 2),
    "returned": (lambda m, h: (m.first(h), h), 0),
    "changed": (lambda m, h: m.first(h) + h[:, :1].mul_(2), 0),
}


@pytest.mark.parametrize("name", FORKS)
def test_gradients_of_a_float32_stream_meet_in_one_pass(name):
    readers, casts = FORKS[name]

    def function(m, x):
        with autocast():
            return readers(m, F.silu(m.norm(x) + x))

    result = compare(function, limit=2e-2)
    assert [n.args[2] for n in result.nodes if n.target is autograd_ops.forked] == [casts][:casts]


def test_fork_adds_gradients_as_autograd_would():
    x = torch.randn(64, requires_grad=True)
    gradients = torch.randn(64), *torch.randn(2, 64).bfloat16()
    (ours,) = torch.autograd.grad(autograd_ops.forked(x, torch.bfloat16, 2), x, gradients)
    assert torch.equal(ours, gradients[0] + gradients[1].float() + gradients[2].float())
