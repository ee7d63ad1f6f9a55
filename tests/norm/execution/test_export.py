"""Exported models hold standard ops, and run without this package."""

import subprocess
import sys

import pytest
import torch
from torch import nn

from fused_groupnorm import GroupNormSiLU, add_group_norm, channel_rms_norm, group_norm

from checks import HAS_TORCHSCRIPT, make, poisoned_memory

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

RUN_ELSEWHERE = """
import os, sys, torch
sys.modules["fused_groupnorm"] = None
for name in sys.argv[1:]:
    input, expected = torch.load(os.path.join(os.path.dirname(name), "data.pt"))
    model = torch.export.load(name).module() if name.endswith("pt2") else torch.jit.load(name)
    torch.testing.assert_close(model(input), expected)
"""


@pytest.fixture
def model(device):
    model = nn.Sequential(GroupNormSiLU(2, 8), GroupNormSiLU(4, 8, bias=False)).to(device).eval()
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    return model


def saved_artefacts(model, device, layout, folder):
    folder.mkdir()
    example, other = (make(s, device, layout=layout)[0] for s in [(3, 8, 5, 4), (5, 8, 5, 4)])
    torch.save((other, model(other).detach()), folder / "data.pt")
    batch = ({0: torch.export.Dim.DYNAMIC},)
    for strict in (True, False):
        program = torch.export.export(model, (example,), dynamic_shapes=batch, strict=strict)
        assert "aten.group_norm" in str(program.graph)
        torch.export.save(program, folder / f"{strict}.pt2")
    names = ["True.pt2", "False.pt2"]
    if HAS_TORCHSCRIPT:
        torch.jit.script(model).save(folder / "script.pt")
        torch.jit.trace(model, example).save(folder / "trace.pt")
        names += ["script.pt", "trace.pt"]
    return [folder / name for name in names]


def test_artefacts_run_without_this_package(model, device, tmp_path):
    paths = []
    for layout in ("contiguous", "channels_last"):  # in one process, which is slow to start
        paths += saved_artefacts(model, device, layout, tmp_path / layout)
    subprocess.run([sys.executable, "-c", RUN_ELSEWHERE, *paths], check=True)


class EveryForm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(8))

    def forward(self, x):
        h, total = add_group_norm(x, x.flip(1), 2, self.weight, activation="silu")
        h = channel_rms_norm(h + total, self.weight, clamp=True, pad=[1, 0], pad_mode="replicate")
        h = group_norm(h, 4, self.weight, pad=[4, 4, 4, 4], pad_mode="reflect")
        return group_norm(h, 2, self.weight, pad=[1, -2, -1, 2], pad_mode="reflect")


@pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this PyTorch has no TorchScript")
@pytest.mark.filterwarnings("ignore:Converting a tensor to a Python boolean")
@pytest.mark.parametrize("tool", ["script", "trace"])
def test_torchscript_trains_every_form(device, layout, tool):
    model = EveryForm().to(device)
    example, other = (make(s, device, layout=layout)[0] for s in [(3, 8, 5, 4), (2, 8, 6, 5)])
    compiled = torch.jit.script(model) if tool == "script" else torch.jit.trace(model, example)
    expected, leaves = model(other.requires_grad_()), (other, model.weight)
    gradient = torch.randn_like(expected)
    with poisoned_memory():  # in which PyTorch's backward of these reflections is wrong on a GPU
        output = compiled(other)
        ours = output, *torch.autograd.grad(output, leaves, gradient)
    theirs = expected, *torch.autograd.grad(expected, leaves, gradient)
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-3)


@pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this PyTorch has no TorchScript")
def test_trace_refuses_a_pad_that_it_would_fix(device):
    input = torch.randn(2, 8, 5, 4, device=device)
    with pytest.raises(RuntimeError, match="computed from sizes"):
        torch.jit.trace(lambda x: group_norm(x, 2, pad=[0, x.shape[3] % 2]), input)


class Reflecting(EveryForm):
    def forward(self, x):
        return channel_rms_norm(x, self.weight, pad=[1, 2, 2, 1], pad_mode="reflect")


@pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this PyTorch has no TorchScript")
def test_traced_pad_keeps_its_dtype_under_autocast(device):
    def padded(x):
        return group_norm(x, 2, pad=[1, 1], pad_mode="reflect", out_dtype=torch.bfloat16)

    input = torch.randn(2, 8, 5, 4, device=device)
    with torch.autocast(input.device.type, torch.bfloat16):
        assert torch.jit.trace(padded, input)(input).dtype == torch.bfloat16


@pytest.mark.parametrize("way", ["dynamo", "trace", *["script"] * HAS_TORCHSCRIPT])
def test_onnx(model, device, tmp_path, way):
    import onnxruntime

    model.append(Reflecting().to(device).eval())
    exported, dynamo = torch.jit.script(model) if way == "script" else model, way == "dynamo"
    example, other = torch.randn(2, 3, 8, 5, 4, device=device)
    path = str(tmp_path / "model.onnx")
    torch.onnx.export(exported, (example,), path, input_names=["x"], dynamo=dynamo, verbose=False)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    (output,) = session.run(None, {"x": other.cpu().numpy()})
    torch.testing.assert_close(torch.from_numpy(output), model(other).cpu())


def test_fx_records_the_call_whole(model, device, launches):
    traced = torch.fx.symbolic_trace(model)
    input = torch.randn(3, 8, 5, 4, device=device)
    assert torch.equal(traced(input), model(input))
    assert len(launches) == 4


class Masked(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm = norm

    def forward(self, input, mask):
        return self.norm(input[mask])


@pytest.mark.parametrize("strict", [True, False])
def test_batch_that_depends_on_data(model, device, layout, strict):
    masked, input = Masked(model), make((4, 8, 5, 4), device, layout=layout)[0]
    example, other = torch.tensor([[1, 0, 1, 1], [0, 0, 1, 0]], device=device).bool()
    program = torch.export.export(masked, (input, example), strict=strict).module()
    torch.testing.assert_close(program(input, other), masked(input, other))
