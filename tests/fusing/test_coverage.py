"""How much of real architectures `fuse(graph=True)` reaches, counted as they run.

`pytest -m "" -s tests/fusing/test_coverage.py` prints the table.
"""

import copy

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakTensorKeyDictionary

from fused_groupnorm import fuse
from fused_groupnorm.norm.spec.form import GROUP

from architectures import ARCHITECTURES
from fusing import error, without_tf32
from graphs import any_kernel, fresh_dynamo, fused_calls  # noqa: F401

pytestmark = pytest.mark.usefixtures("any_kernel")
UNFUSED_PAIRS = {"transformers/EncodecModel": 14}  # its padding breaks the graph in each layer
IN_CI = {  # one of each kind
    *("diffusers/UNet2DConditionModel", "diffusers/AutoencoderKL", "timm/resnet50_gn"),
    *("diffusers/AutoencoderKLHunyuanVideo", "transformers/Wav2Vec2Model", "monai/SegResNet"),
}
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
    calls = [call for call in calls if call.form.norm == GROUP]
    fused = sum(call.activation is not None or "slope" in call.terms for call in calls)
    print(f"\n| {name} | {len(calls)} of {census.norms} | {fused} of {len(census.pairs)} |")
    return census.norms, len(calls), len(census.pairs), fused, report


def tensors_in(output):
    return [leaf for leaf in tree_leaves(output) if torch.is_tensor(leaf)]


def marks_of(name):
    if name.startswith("idioms/"):
        return []
    return [pytest.mark.models, *[pytest.mark.wide] * (name not in IN_CI)]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=marks_of(name)) for name in ARCHITECTURES]
)
def test_coverage(name):
    norms, ours, pairs, fused, report = count(name)
    assert ours == norms > 0, report
    assert pairs - fused == UNFUSED_PAIRS.get(name, 0), report
