"""A bias and a residual sum that no norm takes become one kernel."""

import pytest
import torch
import torch.nn.functional as F

from fused_groupnorm.graph.ops import norm_ops
from fused_groupnorm.norm.planner.problem import Norm

from checks import in_layout, poisoned_memory
from graphs import any_kernel, autocast, compare, fresh_dynamo  # noqa: F401


@pytest.mark.parametrize("has_residual", [False, True])
def test_kernel_rounds_once(device, launches, layout, dtype, has_residual, monkeypatch):
    monkeypatch.setattr(norm_ops, "FEWEST_TO_SUM", 0)
    for shape in (2, 24, 7, 8), (1, 4104, 3, 1, 8):  # the second has too many channels for a block
        input, residual = (in_layout(torch.randn(shape).to(device, dtype), layout) for _ in "ab")
        add = torch.randn(*shape[:2], *[1] * (len(shape) - 2)).to(device, dtype)
        with poisoned_memory():
            ours = norm_ops.summed(input, add, residual if has_residual else None)
        wide = input.to(torch.promote_types(dtype, torch.float32))
        assert torch.equal(ours, (wide + residual * has_residual + add).to(dtype))
        assert ours.stride() == input.stride()
    assert [plan.problem.norm for plan in launches] == [Norm.NONE] * 2


def changed_between(m, h):
    other = F.relu(h)
    total = h + other
    other.mul_(2)
    return m.second(total + m.shift) + other


def with_autocast(m, h):
    with autocast():
        return m.second(h) + m.third(h)


SUMS = {  # and the operands of each kernel
    "bias": (lambda m, h: m.second(h), [{"add"}]),
    "bias and residual": (lambda m, h: h + m.second(h), [{"add", "residual"}]),
    "two biases": (lambda m, h: m.second(h) + m.third(h), [{"add", "residual"}]),
    "autocast": (with_autocast, [{"add", "residual"}]),
    "used twice": (lambda m, h: ((c := m.second(h)) + h) * c, [{"add"}]),
    "alpha": (lambda m, h: torch.add(h, m.second(h), alpha=2), [{"add"}]),
    "changed": (changed_between, [{"add", "residual"}] * 2),
}


@pytest.mark.usefixtures("any_kernel")
@pytest.mark.parametrize("name", SUMS)
def test_sum_before_another_op(name, monkeypatch):
    monkeypatch.setattr(norm_ops, "FEWEST_TO_SUM", 0)
    total, expected = SUMS[name]

    def function(m, x):
        h = F.max_pool2d(total(m, F.silu(m.norm(m.first(x)))), 2).float()
        return m.other_norm(m.first(m.other_norm(m.first(h))))

    limit = 3e-2 if name == "autocast" else 1e-4
    calls = compare(function, trains=False, limit=limit).norms
    sums = [call.terms for call in calls if call.form.norm == "none"]
    assert sums == expected
    if name == "bias":  # PyTorch's ops stay for what needs gradients
        assert "our_sum" not in compare(function).ops
