"""`fuse(graph=True)` and the two named backends, as users meet them."""

import copy
import functools
import inspect
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from fused_groupnorm import fuse, unfuse
from fused_groupnorm.graph import backend
from fused_groupnorm.norm.launching import launcher

import tiny_diffusers as tiny
from fusing import (
    DEVICE,
    assert_same_output,
    assert_same_training,
    classes,
    dummy_group,
    error,
    fused_copy,
    prepared,
    randn,
    sandwich,
)
from graphs import any_kernel, autocast, fresh_dynamo, fused_calls  # noqa: F401
from idioms import Blocks, Swish
from offloading import offload_groups, offload_sequentially, offload_whole
from tiny_diffusers import diffusers

stand_in = pytest.mark.usefixtures("any_kernel")


def activations(check, model, stock, run, **options):
    """How many of them are fused while `check` compares the model with stock."""
    with fused_calls() as calls:
        check(model, stock, run, **options)
    return sum(call.activation is not None for call in calls)


def blocks():
    input = randn(2, 8, 6, 4)
    return prepared(Blocks(Swish)), lambda model: model(input)


@stand_in
def test_classes_and_weights_stay_stock():
    stock, run = blocks()
    model = fused_copy(stock, graph=True)
    assert activations(assert_same_training, model, stock, run) == 6
    assert classes(model) == classes(stock)
    assert all(weight.is_contiguous() for weight in model.parameters())
    assert model.state_dict().keys() == stock.state_dict().keys()
    assert inspect.signature(model.forward) == inspect.signature(stock.forward)


@stand_in
def test_channels_last_and_unfuse():
    stock, run = blocks()
    model = fused_copy(stock, graph=True, channels_last=True)
    assert not model.stem.weight.is_contiguous()
    assert activations(assert_same_training, model, stock, run) == 6
    unfuse(model)
    assert model.stem.weight.is_contiguous()
    assert [vars(m).keys() for m in model.modules()] == [vars(m).keys() for m in stock.modules()]
    assert activations(assert_same_output, model, stock, run) == 0


@stand_in
def test_report_fills_as_the_model_runs():
    model, run = sandwich(nn.GroupNorm(2, 4), nn.SELU(), nn.InstanceNorm2d(4, 0.1, 0.1, True, True))
    report = fuse(model, graph=True)
    assert "Not run in a graph so far: 3 norm(s)" in str(report)
    run(model)
    assert report.fused["1"].startswith("silu; with the bias or embedding before it")
    assert "without the activation, because the kernel has no selu" in report.norm_only["4"]
    assert report.skipped == {"6": "it has running statistics"}
    assert not report.notes
    assert fuse(model, graph=True) is report


@stand_in
def test_copies_are_independent():
    stock, run = blocks()
    model = fused_copy(stock, graph=True)
    run(model)
    twin, loaded = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    assert activations(assert_same_output, twin, stock, run) == 6
    assert activations(assert_same_output, loaded, stock, run) == 0
    fuse(loaded, graph=True)
    assert activations(assert_same_output, loaded, stock, run) == 6


def test_after_plain_fuse(device):
    stock, run = sandwich()
    model = fused_copy(stock)
    fuse(model, graph=True)
    assert activations(assert_same_training, model, stock, run) == 1
    unfuse(model)
    assert activations(assert_same_output, model, stock, run) == 0


def test_process_group_is_refused():
    model, _ = sandwich()
    with pytest.raises(ValueError, match="does not support process_group"):
        fuse(model, graph=True, process_group=dummy_group())
    assert "forward" not in vars(model)


def test_off_nvidia_nothing_changes():
    model, input = sandwich()[0].cpu(), torch.randn(2, 3, 8, 6)
    expected = model(input)
    with fused_calls() as calls:
        assert torch.compile(model, backend=backend.fused_groupnorm)(input).equal(expected)
        report = fuse(model, graph=True)
        assert model(input).equal(expected)
    assert not calls
    assert report.skipped == {"1": "it is not on an NVIDIA GPU"}


@stand_in
@pytest.mark.parametrize("tiled", [False, True])
def test_encode_and_decode(tiled):
    stock, _ = tiny.vae()
    stock.use_tiling, stock.tile_sample_min_size, stock.tile_latent_min_size = tiled, 16, 8
    model, image, latent = fused_copy(stock, graph=True), randn(1, 3, 24, 16), randn(1, 4, 12, 8)
    tiles = 4 if tiled else 1
    encode = lambda model: model.encode(image).latent_dist.mean  # noqa: E731
    assert activations(assert_same_output, model, stock, encode) == 9 * tiles
    decode = lambda model: model.decode(latent).sample  # noqa: E731
    assert activations(assert_same_output, model, stock, decode) == 13 * tiles


@stand_in
def test_pipeline(tmp_path):
    stock = diffusers.DDPMPipeline(tiny.unet()[0], diffusers.DDPMScheduler())
    pipeline = copy.deepcopy(stock)

    def sample(pipeline):
        generator = torch.Generator().manual_seed(0)
        result = pipeline(generator=generator, num_inference_steps=2, output_type="np")
        return torch.from_numpy(result.images)

    report = fuse(pipeline, graph=True)
    assert activations(assert_same_output, pipeline, stock, sample) == 2 * 17
    assert "unet.conv_norm_out" in report.fused
    pipeline.save_pretrained(tmp_path)
    assert diffusers.DDIMPipeline.from_pipe(pipeline).unet is pipeline.unet


@stand_in
def test_lora_added_later_and_merged():
    peft = pytest.importorskip("peft")
    stock, run = blocks()
    model = fused_copy(stock, graph=True)
    run(model)
    for each in (stock, model):
        torch.manual_seed(3)
        config = peft.LoraConfig(r=2, target_modules=["conv1", "conv2"], init_lora_weights=False)
        peft.inject_adapter_in_model(config, each)
    assert activations(assert_same_training, model, stock, run) == 6
    for block in model.blocks:
        block.conv1.merge()
    assert activations(assert_same_output, model, stock, run) == 6


@stand_in
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(
    "offload",
    [
        offload_sequentially,
        offload_whole,
        functools.partial(offload_groups, level="leaf_level"),
        functools.partial(offload_groups, level="block_level"),
    ],
    ids=["sequential", "whole", "leaves to disk", "blocks to disk"],
)
def test_offload(tmp_path, offload, when):
    stock, run = blocks()
    model = fused_copy(stock, graph=True) if when == "after" else copy.deepcopy(stock)
    offload(model, tmp_path)
    if when == "before":
        fuse(model, graph=True)
    for _ in range(2):
        with fused_calls() as calls:
            assert_same_output(model, stock, run)
        assert len(calls) == 6
    unfuse(model)
    with fused_calls() as calls:
        assert_same_output(model, stock, run)
    assert not calls


@stand_in
def test_gradient_checkpointing():
    stock, run = tiny.unet()
    model = fused_copy(stock.train(), graph=True)
    model.enable_gradient_checkpointing()
    assert activations(assert_same_training, model, stock, run) > 17  # some of them run again


@stand_in
def test_autocast():
    stock, run = blocks()
    model = fused_copy(stock, graph=True)
    assert activations(assert_same_training, model, stock, autocast()(run), limit=0.05) == 6


@stand_in
def test_hooks_see_stock_values():
    stock, run = blocks()
    model, seen = fused_copy(stock, graph=True), []
    for each in (stock, model):
        each.blocks[1].norm2.register_forward_hook(lambda *call: seen.append((*call[1], call[2])))
    assert activations(assert_same_output, model, stock, run) == 5
    assert max(map(error, *seen)) < 1e-4


@stand_in
def test_hook_added_after_the_first_call():
    stock, run = blocks()
    model = fused_copy(stock, graph=True)
    assert_same_output(model, stock, run)
    for each in (stock, model):
        handle = each.blocks[1].norm2.register_forward_hook(lambda *call: 2 * call[2])
    assert activations(assert_same_output, model, stock, run) == 5  # all but the hooked norm's
    handle.remove()
    assert error(run(model), run(stock)) > 0.01


@stand_in
def test_monai_network_on_its_own_tensors():
    monai = pytest.importorskip("monai")
    stock = prepared(monai.networks.nets.SegResNet(2, blocks_down=(1, 1), blocks_up=(1,)))
    model, input = fused_copy(stock, graph=True), monai.data.MetaTensor(randn(2, 1, 8, 8))
    input.meta["patient"] = "A"
    assert activations(assert_same_training, model, stock, lambda model: model(input)) == 7
    assert model(input).meta["patient"] == "A"


@stand_in
def test_other_code_sees_a_tensor_subclass():
    monai = pytest.importorskip("monai")
    stock, _ = blocks()
    model, input = fused_copy(stock, graph=True), monai.data.MetaTensor(randn(2, 8, 6, 4))
    with fused_calls() as calls:
        assert_same_training(model, stock, lambda model: model(input))
    assert [call.activation for call in calls] == [None] * 6  # each norm on its own


@stand_in
def test_graph_break_in_a_loop():
    class Loop(nn.ModuleList):
        def forward(self, x):
            for layer in self:
                torch._dynamo.graph_break()
                x = layer(x)
            return x

    inner, run = sandwich()
    stock = prepared(Loop([inner, nn.GroupNorm(2, 4)]))
    with fused_calls() as calls:
        assert_same_training(fused_copy(stock, graph=True), stock, run)
    assert [call.activation for call in calls] == ["silu", None]


@pytest.mark.gpu
def test_cuda_graph():
    stock, _ = blocks()
    model, input, graph = fused_copy(stock, graph=True), randn(2, 8, 6, 4), torch.cuda.CUDAGraph()
    with torch.no_grad():
        model(input)
        with fused_calls() as calls, torch.cuda.graph(graph):
            output = model(input)
        input.normal_()
        graph.replay()
        assert error(output, stock(input)) < 1e-2
    assert [call.has_kernel for call in calls] == [True] * 6


@pytest.mark.parametrize("trains", [False, True])
def test_kernels_are_compiled_before_the_first_run(device, launches, monkeypatch, trains):
    foreseen, first_launches = set(), launcher.first_launches
    monkeypatch.setattr(
        launcher, "first_launches", lambda p, limits: foreseen.add(p) or first_launches(p, limits)
    )
    stock, run = blocks()
    check = assert_same_training if trains else assert_same_output
    check(fused_copy(stock, graph=True), stock, run)
    assert launches
    assert {plan.problem for plan in launches} == foreseen


def test_backends_are_found_by_name():
    program = """
import sys, torch
assert "fused_groupnorm" not in sys.modules
for name in ("fused_groupnorm", "fused_groupnorm_inductor"):
    assert torch._dynamo.lookup_backend(name).__name__ == name
assert torch.compile(lambda x: x + 1, backend="fused_groupnorm")(torch.ones(1)) == 2
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_script_runs_the_pass_without_a_gpu():
    program = """
import without_gpu, torch, fused_groupnorm
model, x = torch.nn.Sequential(torch.nn.GroupNorm(2, 8), torch.nn.SiLU()), torch.randn(2, 8, 4)
expected, report = model(x), fused_groupnorm.fuse(model, graph=True)
torch.testing.assert_close(model(x), expected)
assert report.fused == {"0": "silu"}, report
"""
    folder = Path(tiny.__file__).parent
    run = subprocess.run(
        [sys.executable, "-c", program], cwd=folder, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    assert "Exception ignored" not in run.stderr  # at exit


def test_python_backend_takes_no_mode():
    compiled = torch.compile(lambda x: x + 1, backend=backend.fused_groupnorm, mode="max-autotune")
    with pytest.raises(RuntimeError, match="Use backend='fused_groupnorm_inductor'"):
        compiled(torch.ones(1))


@pytest.mark.parametrize(
    ("choice", "setting"),
    [
        ({"mode": "reduce-overhead"}, "triton.cudagraphs"),
        ({"options": {"max_autotune": True}}, "max_autotune"),
    ],
)
def test_inductor_gets_the_rewritten_graph_and_options(any_kernel, monkeypatch, choice, setting):  # noqa: F811
    given = {}

    def compile_fx(module, inputs, config_patches, **_):
        given.update(config_patches)
        return module.forward

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", compile_fx)
    stock, run = blocks()
    compiled = torch.compile(stock, backend=backend.fused_groupnorm_inductor, **choice)
    assert activations(assert_same_output, compiled, stock, run) == 6
    assert given[setting] is True


@pytest.mark.skipif(DEVICE == "cpu", reason="Inductor takes a minute to compile for the CPU")
@pytest.mark.parametrize("dynamic", [False, True])
def test_with_inductor(dynamic):
    stock, run = blocks()
    model = copy.deepcopy(stock)
    model.compile(backend=backend.fused_groupnorm_inductor, dynamic=dynamic)
    assert activations(assert_same_training, model, stock, run) == 6


@pytest.mark.parametrize("dynamic", [False, True])
def test_rewritten_graph_can_be_traced(device, dynamic, monkeypatch):
    """Inductor's first step, which needs no compiler."""
    aot_eager = torch._dynamo.lookup_backend("aot_eager")
    monkeypatch.setattr(backend.compat, "compile_with_inductor", lambda *a: aot_eager(*a[:2]))
    stock, run = blocks()
    model = copy.deepcopy(stock)
    model.compile(backend=backend.fused_groupnorm_inductor, dynamic=dynamic)
    assert activations(assert_same_training, model, stock, run) == 6
