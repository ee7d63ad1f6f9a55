"""The modules and `explain`."""

import copy
import io

import pytest
import torch
from torch import nn

from fused_groupnorm import GroupNormSiLU, explain, group_norm, group_norm_silu
from fused_groupnorm.kernelbench import ModelNew

from checks import make, trainable


def test_reference_case(device, launches):
    stock = nn.GroupNorm(32, 256, device=device)
    for parameter in stock.parameters():
        nn.init.normal_(parameter)
    model = ModelNew(256, 32).to(device)
    model.load_state_dict(stock.state_dict())
    input = torch.randn(1, 256, 24, 24, device=device)
    torch.testing.assert_close(model(input), nn.functional.silu(stock(input)))
    assert len(launches) == 1


@pytest.mark.parametrize(
    ("keywords", "keys"),
    [({}, ["weight", "bias"]), ({"bias": False}, ["weight"]), ({"affine": False}, [])],
)
def test_arguments_and_state_dict(device, keywords, keys):
    module = GroupNormSiLU(2, 8, 0.1, device=device, dtype=torch.float64, **keywords)
    module.reset_parameters()
    assert isinstance(module, nn.GroupNorm)
    assert list(module.state_dict()) == keys
    assert f"bias={'bias' in keys}" in repr(module)
    input = torch.randn(2, 8, 6, device=device, dtype=torch.float64)
    torch.testing.assert_close(module(input), group_norm_silu(input, 2, eps=0.1))


def test_deepcopy_and_pickle_after_use(device):
    module = GroupNormSiLU(2, 8, device=device)
    nn.init.normal_(module.weight)
    input = torch.randn(2, 8, 6, device=device)
    expected = module(input)
    file = io.BytesIO()
    torch.save(module, file)
    file.seek(0)
    copies = copy.deepcopy(module), torch.load(file, weights_only=False)
    nn.init.zeros_(module.weight)
    assert all(torch.equal(other(input), expected) for other in copies)


def test_explain_describes_the_launches_without_running_them(device, launches):
    input, weight, bias = trainable(*make((2, 32, 20, 24), device))
    explanation = explain(input, 4, weight, bias)
    assert explanation.path == "kernel"
    assert not launches
    group_norm_silu(input, 4, weight, bias).sum().backward()
    for name, plan in zip(("forward", "backward"), launches, strict=True):
        assert f"{name}: {plan.strategy.name.lower()} strategy" in str(explanation)
        assert f"{plan.blocks} blocks of {plan.threads} threads" in str(explanation)
    assert "copied" not in str(explanation)
    assert "copied" in str(explain(input[..., ::2], 4))


@pytest.mark.parametrize("name", ["cpu", "meta"])
def test_explain_says_why_not(name):
    explanation = explain(torch.empty(2, 8, 6, device=name), 2)
    assert explanation.path == "pytorch"
    assert name in str(explanation)


def test_stands_in_for_pytorchs_function(any_path, monkeypatch):
    stock, input = nn.GroupNorm(4, 32, device=any_path), 100 + make((2, 32, 20, 24), any_path)[0]
    expected = nn.functional.group_norm(input.double(), 4).float()
    monkeypatch.setattr(nn.functional, "group_norm", group_norm)
    torch.testing.assert_close(stock(input), expected)


def test_replaced_functions_change_no_path(any_path, monkeypatch):
    input = 100 + make((2, 32, 20, 24), any_path)[0]
    expected = group_norm_silu(input, 4)
    for owner, name in (
        (nn.functional, "group_norm"),
        (torch, "group_norm"),
        (nn.functional, "silu"),
    ):
        monkeypatch.setattr(owner, name, None)
    assert torch.equal(group_norm_silu(input, 4), expected)
