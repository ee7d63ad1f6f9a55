"""A bias and a residual sum that no norm takes become one kernel."""

import pytest
import torch
import torch.nn.functional as F

from fused_groupnorm.graph.ops import norm_ops

from graphs import any_kernel, autocast, compare, fresh_dynamo  # noqa: F401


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
def test_sum_before_another_op(name, as_if_large):
    total, expected = SUMS[name]

    def function(m, x):
        h = F.max_pool2d(total(m, F.silu(m.norm(m.first(x)))), 2).float()
        return m.other_norm(m.first(m.other_norm(m.first(h))))

    limit = 3e-2 if name == "autocast" else 1e-4
    nodes = compare(function, trains=False, limit=limit).nodes
    sums = [set(node.kwargs) - {"input"} for node in nodes if node.target is norm_ops.summed]
    assert sum(len(variant.sources) > 1 for variant in as_if_large) == len(expected)
    assert sums == expected
    if name == "bias":  # PyTorch's ops stay for what needs gradients
        assert "our_sum" not in compare(function).ops
