"""How much of real architectures `fuse(graph=True)` reaches, counted as they run.

`pytest -m matrix -s tests/graph/test_coverage.py` prints the table.
"""

import collections
import copy

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakTensorKeyDictionary

from fused_groupnorm import fuse

from architectures import ARCHITECTURES
from fusing import error, without_tf32
from graphs import any_kernel, fresh_dynamo, fused_calls  # noqa: F401

pytestmark = pytest.mark.usefixtures("any_kernel")
ACTIVATIONS = {
    *("silu", "relu", "leaky_relu", "gelu", "mish", "sigmoid"),
    *("elu", "prelu", "hardtanh", "relu6", "hardswish"),
}
BETWEEN = {
    *("add", "mul", "addcmul", "to", "type", "type_as", "float", "contiguous", "dropout"),
    *("view", "reshape", "permute", "transpose", "getitem"),
    *("flatten", "unflatten", "squeeze", "unsqueeze"),
}


class Census(TorchFunctionMode):
    """Counts a stock model's norms, and those whose result reaches an activation."""

    def __init__(self):
        super().__init__()
        self.norms, self.pairs, self.origins = 0, set(), WeakTensorKeyDictionary()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result, name = function(*args, **kwargs or {}), function.__name__.strip("_")
        origins = [self.origins[x] for x in args if torch.is_tensor(x) and x in self.origins]
        if name in ("group_norm", "instance_norm"):
            self.norms += 1
            self.origins[result] = self.norms
        elif origins and name in ACTIVATIONS:
            self.pairs.add(max(origins))
            self.origins.pop(result, None)
        elif origins and name in BETWEEN and torch.is_tensor(result):
            self.origins[result] = max(origins)
        return result


def count(name):
    torch.compiler.reset()
    stock, run = ARCHITECTURES[name]()
    model = copy.deepcopy(stock)
    report = fuse(model, graph=True)
    with torch.no_grad(), without_tf32():
        torch.manual_seed(1)
        with Census() as census:
            expected = tensors_in(run(stock))
        torch.manual_seed(1)
        with fused_calls() as calls:
            actual = tensors_in(run(model))
    assert expected
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.equal(theirs) or error(ours, theirs) < 1e-3, name
    fused = sum(call.activation is not None for call in calls)
    print(f"| {name} | {len(calls)} of {census.norms} | {fused} of {len(census.pairs)} |")
    counts = {"norms": census.norms, "ours": len(calls), "pairs": len(census.pairs), "fused": fused}
    return counts, report


def tensors_in(output):
    return [leaf for leaf in tree_leaves(output) if torch.is_tensor(leaf)]


@pytest.mark.parametrize("name", [name for name in ARCHITECTURES if name.startswith("idioms/")])
def test_idiom(name):
    counts, report = count(name)
    assert set(counts.values()) == {6}, report


@pytest.mark.matrix
def test_coverage():
    total = collections.Counter()
    for name in ARCHITECTURES:
        total.update(count(name)[0])
    print(total)
    assert total["ours"] >= 0.98 * total["norms"]
    assert total["fused"] >= 0.90 * total["pairs"]
