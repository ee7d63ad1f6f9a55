"""What users stored with a release still opens. The files in saved/ were made by those releases."""

import copy
import json
import pickle
from pathlib import Path

import pytest
import torch

from fused_groupnorm import fuse, unfuse
from fused_groupnorm.cli.bench import report

from checks import scripted_if_possible
from fusing import without_tf32

SAVED = Path(__file__).parents[1] / "saved"


def load(name, device):
    return torch.load(SAVED / name, device, weights_only=False)


def assert_runs_a_kernel(launches, module, input, expected):
    forms = module, copy.deepcopy(module), pickle.loads(pickle.dumps(module))
    with without_tf32():
        for form in forms:
            torch.testing.assert_close(form(input), expected, rtol=1e-5, atol=1e-5)
    assert len(launches) == len(forms)


def test_module_of_version_0_1(device):
    module, input, expected = load("module-0.1.pt", device)
    for form in (module, copy.deepcopy(module), *scripted_if_possible(module)):
        torch.testing.assert_close(form(input), expected)


@pytest.mark.parametrize(
    "name", ["GroupNorm", "GroupNormSiLU", "ModelNew", "fused norm", "token norm", "Sequential"]
)
def test_modules_of_version_0_2(device, launches, name):
    assert_runs_a_kernel(launches, *load("modules-0.2.pt", device)[name])


def test_model_of_version_0_2_can_be_unfused(device):
    model, _, _ = load("modules-0.2.pt", device)["Sequential"]
    assert not model[0].weight.is_contiguous()
    unfuse(model)
    assert model[0].weight.is_contiguous()
    assert type(model[1]) is torch.nn.GroupNorm


def test_adapted_layer_of_version_0_2(device, launches):
    pytest.importorskip("timm")
    assert_runs_a_kernel(launches, *load("timm-layer-0.2.pt", device))


@pytest.mark.parametrize(
    "name", ["GroupNorm", "GroupNormSiLU", "swapped", "swapped, channels-last"]
)
def test_modules_of_version_0_3(device, launches, name):
    assert_runs_a_kernel(launches, *load("modules-0.3.pt", device)[name])


@pytest.mark.parametrize("name", ["traced", "traced, channels-last"])
def test_traced_model_of_version_0_3(device, launches, name):
    model, input, expected = load("modules-0.3.pt", device)[name]
    with without_tf32():
        torch.testing.assert_close(model(input), expected, rtol=1e-5, atol=1e-5)
    assert not launches  # it loads as a stock model
    assert model[0].weight.is_contiguous() == (name == "traced")
    report = fuse(model, graph=True)
    with without_tf32():
        torch.testing.assert_close(model(input), expected, rtol=1e-5, atol=1e-5)
    assert list(report.fused) == ["1"]
    unfuse(model)
    assert model[0].weight.is_contiguous()


@pytest.mark.parametrize("version", ["0.2", "0.3"])
def test_bench_results(version):
    path = SAVED / f"bench-{version}.json"
    assert json.loads(report.as_json(*report.load(path))) == json.loads(path.read_bytes())
