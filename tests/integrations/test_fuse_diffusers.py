"""`fuse` on diffusers' models, and with the features that diffusers' users rely on."""

import copy
import functools
import inspect
import json
import pickle
import re

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fused_groupnorm import fuse, unfuse
from fused_groupnorm.integrations import norm

import tiny_diffusers as tiny
from fusing import (
    DEVICE,
    as_on_cuda,
    assert_same_output,
    assert_same_training,
    classes,
    compiled_options,
    count,
    fused_copy,
    norm_calls,
    randn,
    with_kernels,  # noqa: F401
)
from offloading import offload_groups, offload_sequentially, offload_whole
from slices import without_kernels
from tiny_diffusers import Decoder, ResnetBlock2D, diffusers

MODELS = [
    tiny.unet,
    tiny.conditional_unet,
    functools.partial(tiny.conditional_unet, use_linear_projection=True),
    functools.partial(tiny.vae, layers=2),
    tiny.video_unet,
    tiny.video_decoder,
    tiny.hunyuan_vae,
]


def names(model, *endings):
    return {
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.GroupNorm) and name.endswith(endings)
    }


def assert_fully_fused(calls, model):
    assert len(calls) == len(names(model, ""))
    assert count(calls, "activation") == len(names(model, "norm1", "norm2", "conv_norm_out"))
    owed = [len(m.resnets) - 1 for m in model.modules() if type(m).__name__ == "UpDecoderBlock2D"]
    assert count(calls, "add") == len(names(model, "norm2")) + sum(owed)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("build", MODELS)
def test_models(build, channels_last):
    stock, run = build()
    model = copy.deepcopy(stock)
    report = fuse(model, channels_last=channels_last)
    assert set(report.fused) == names(stock, "norm1", "norm2", "conv_norm_out")
    assert not report.skipped
    assert "unknown version" not in str(report)
    assert_fully_fused(assert_same_training(model, stock, run), stock)
    assert list(model.state_dict()) == list(stock.state_dict())
    assert fuse(model) == report

    unfuse(model)
    assert classes(model) == classes(stock)
    assert not assert_same_output(model, stock, run, limit=1e-6)


@pytest.mark.parametrize(
    "options",
    [
        {"time_embedding_norm": "scale_shift"},
        {"temb_channels": None},
        {"skip_time_act": True, "output_scale_factor": 1.5},
        {"in_channels": 16, "dropout": 0.5},
        {"conv_shortcut_bias": False, "conv_2d_out_channels": 4},
        {"non_linearity": "mish"},
        {"up": True},
        {"up": True, "kernel": "sde_vp", "batch": 64},
        {"down": True, "kernel": "fir"},
    ],
    ids=str,
)
def test_resnet_options(options):
    stock, run = tiny.resnet(**options)
    model = fused_copy(stock.train())
    first, second = assert_same_training(model, stock, run)
    modulation = {"scale", "shift"} if "time_embedding_norm" in options else set()
    assert (set(first), set(second)) == ({"activation"}, {"activation", "add"} | modulation)
    assert type(model.nonlinearity) is type(stock.nonlinearity)


def test_resnet_raises_as_stock_does():
    model = fused_copy(tiny.resnet(time_embedding_norm="scale_shift", temb_channels=None)[0])
    with pytest.raises(ValueError, match="should not be None"):
        model(randn(2, 8, 4, 4), None)


def test_final_norm_is_plain_outside_the_models_call():
    stock, _ = tiny.vae()
    input = randn(2, 8, 4, 4)
    run = lambda model: model.decoder.conv_norm_out(input)  # noqa: E731
    assert assert_same_output(fused_copy(stock), stock, run) == [{}]


def test_output_is_contiguous():
    stock, run = tiny.vae()
    assert run(fused_copy(stock)).is_contiguous()


@pytest.mark.parametrize("build", [tiny.resnet, tiny.vae, tiny.hunyuan_vae])
def test_a_hook_on_any_layer_sees_stock_values(build):
    stock, run = build()
    model = fused_copy(stock)
    parts = ("decoder.conv_", "decoder.up_blocks.1.resnets.")
    watched = [n for n, _ in stock.named_modules() if build is tiny.resnet or n.startswith(parts)]
    assert len(watched) > 8
    for name in watched:
        seen = {stock: [], model: []}
        handles = [
            each.get_submodule(name).register_forward_hook(
                lambda _, inputs, output, log=log: log.append((inputs[0], output))
            )
            for each, log in seen.items()
        ]
        assert_same_output(model, stock, run)
        assert seen[stock]
        torch.testing.assert_close(seen[model], seen[stock], rtol=1e-3, atol=1e-3)
        for handle in handles:
            handle.remove()


def rewritten(cls, tmp_path, old, new):
    """The class's forward as another release might have it."""
    source = "if True:\n" + inspect.getsource(cls.forward)
    assert old in source
    file = tmp_path / "release.py"
    file.write_text(source.replace(old, new))
    scope = dict(cls.forward.__globals__)
    exec(compile(file.read_text(), str(file), "exec"), scope)
    return scope["forward"]


@pytest.mark.parametrize(
    ("cls", "old", "new"),
    [
        (ResnetBlock2D, "self.norm2(hidden_states)", "self.norm2(hidden_states) * 2"),
        (Decoder, "self.conv_act(sample)", "self.conv_act(sample + 1)"),
        (Decoder, "sample = self.conv_act(", "kept = sample; sample = self.conv_act("),
        (Decoder, "return sample", "self.last = sample; return sample"),
    ],
)
@pytest.mark.parametrize("when", ["before", "after", "unpickled"])
def test_unknown_version_gets_the_norm_alone(monkeypatch, tmp_path, cls, old, new, when):
    stock, run = tiny.vae()
    model = copy.deepcopy(stock) if when == "before" else fused_copy(stock)
    saved = pickle.dumps(model)
    monkeypatch.setattr(cls, "forward", rewritten(cls, tmp_path, old, new))
    affected = names(stock, *(["decoder.conv_norm_out"] if cls is Decoder else ["norm1", "norm2"]))
    if when == "before":
        report = fuse(model)
        for name in affected:
            assert f"unknown version of {cls.__name__}.forward" in report.norm_only[name]
    calls = assert_same_output(pickle.loads(saved) if when == "unpickled" else model, stock, run)
    assert calls.count({}) == len(affected | names(stock, "group_norm"))


@pytest.mark.parametrize(
    ("cls", "old", "new"),
    [
        (ResnetBlock2D, "self.norm2(hidden_states)", "self.norm2(  # reworded\n hidden_states)"),
        (Decoder, "self.conv_in(sample)", "self.conv_in(sample * 2)"),
    ],
)
def test_harmless_change_is_still_fused(monkeypatch, tmp_path, cls, old, new):
    monkeypatch.setattr(cls, "forward", rewritten(cls, tmp_path, old, new))
    stock, run = tiny.vae()
    assert_fully_fused(assert_same_output(fused_copy(stock), stock, run), stock)


def test_patch_disguised_by_wraps(monkeypatch):
    forward = ResnetBlock2D.forward
    monkeypatch.setattr(ResnetBlock2D, "forward", functools.wraps(forward)(lambda *a: -forward(*a)))
    stock, run = tiny.resnet()
    assert assert_same_output(fused_copy(stock), stock, run) == [{}, {}]


def test_subclass_gets_the_norm_alone():
    stock, run = tiny.resnet()
    stock.__class__ = type("ResnetBlock2D", (ResnetBlock2D,), {})
    assert assert_same_output(fused_copy(stock), stock, run) == [{}, {}]


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(
    ("offload", "wraps_norms"),
    [
        (offload_sequentially, True),
        (offload_whole, False),
        (functools.partial(offload_groups, level="leaf_level"), True),
        (functools.partial(offload_groups, level="block_level"), False),
    ],
    ids=["sequential", "whole", "leaves to disk", "blocks to disk"],
)
def test_offload(tmp_path, offload, wraps_norms, when):
    stock, run = tiny.unet()
    model = fused_copy(stock) if when == "after" else copy.deepcopy(stock)
    offload(model, tmp_path)
    report = fuse(model) if when == "before" else None
    for _ in range(2):
        calls = assert_same_output(model, stock, run)
    assert len(calls) == len(names(stock, ""))
    fusable = names(stock, "norm1", "norm2", "conv_norm_out")
    assert count(calls, "activation") == (0 if wraps_norms else len(fusable))
    assert report is None or len(report.fused) == count(calls, "activation")
    unfuse(model)
    assert not assert_same_output(model, stock, run)


def test_fused_again_once_offload_is_removed():
    accelerate = pytest.importorskip("accelerate")
    stock, run = tiny.unet()
    model = copy.deepcopy(stock)
    offload_sequentially(model, None)
    fuse(model)
    accelerate.hooks.remove_hook_from_module(model, recurse=True)
    model.to(DEVICE)
    assert_fully_fused(assert_same_output(model, stock, run), stock)


def test_layerwise_casting():
    stock, run = tiny.unet()
    model = fused_copy(stock)
    for each in (stock, model):
        each.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
    assert count(assert_same_output(model, stock, run), "activation")


@pytest.mark.parametrize("target", ["conv1", "conv2", "conv_shortcut"])
def test_lora_in_a_vae(target):
    peft = pytest.importorskip("peft")
    stock, run = tiny.vae()
    model = fused_copy(stock)
    for each in (stock, model):
        torch.manual_seed(3)
        config = peft.LoraConfig(r=2, target_modules=[target], init_lora_weights=False)
        peft.inject_adapter_in_model(config, each)
    assert count(assert_same_training(model, stock, run), "activation")


@pytest.mark.parametrize("when", ["before", "after"])
def test_lora(when):
    peft = pytest.importorskip("peft")
    stock, run = tiny.conditional_unet()
    model = fused_copy(stock) if when == "after" else copy.deepcopy(stock)
    targets = ["conv1", "conv2", "conv_shortcut", "conv_out", "time_emb_proj", "proj_out"]
    for each in (stock, model):
        torch.manual_seed(3)
        each.add_adapter(peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False))
    if when == "before":
        fuse(model, channels_last=True)
    calls = assert_same_training(model, stock, run)
    assert count(calls, "activation") == len(names(stock, "norm1", "norm2", "conv_norm_out"))
    inputs, scale = (randn(2, 4, 8, 8), 5, randn(2, 3, 8)), {"scale": 0.3}
    assert_same_output(model, stock, lambda m: m(*inputs, cross_attention_kwargs=scale).sample)


def test_gradient_checkpointing():
    stock, run = tiny.conditional_unet()
    model = fused_copy(stock.train())
    model.enable_gradient_checkpointing()
    calls = assert_same_training(model, stock, run)
    assert count(calls, "add") > len(names(stock, "norm2"))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_are_fused_and_independent(duplicate):
    stock, run = tiny.conditional_unet()
    model = fused_copy(stock)
    twin = duplicate(model)
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    assert_fully_fused(assert_same_output(twin, stock, run), stock)


def test_names_that_pickles_hold():
    data = pickle.dumps(fused_copy(tiny.vae()[0]), protocol=2)
    assert b"fused_groupnorm.integrations.classes\nblank_module" in data
    assert b"fused_groupnorm.integrations.norm\nTokenGroupNorm" in data


def test_replica_uses_its_own_layers():
    stock, run = tiny.resnet()
    replica = fused_copy(tiny.resnet()[0])._replicate_for_data_parallel()
    replica._modules = fused_copy(stock)._modules
    assert_fully_fused(assert_same_output(replica, stock, run), stock)


def test_classes_look_the_same_to_diffusers():
    stock, _ = tiny.conditional_unet()
    model = fused_copy(stock)
    assert [type(m).__name__ for m in model.modules()] == [
        type(m).__name__ for m in stock.modules()
    ]
    assert inspect.signature(model.forward) == inspect.signature(stock.forward)


@pytest.mark.parametrize("build", [tiny.conditional_unet, tiny.vae])
def test_autocast_writes_half_for_convolutions(build):
    stock, run = build()
    with torch.autocast(DEVICE, torch.bfloat16):
        calls = assert_same_output(fused_copy(stock), stock, run, limit=5e-2)
    for call in calls:
        assert call.get("out_dtype") == (torch.bfloat16 if "activation" in call else None)


def vae_decoder():
    model, input = tiny.vae()[0].decoder, randn(1, 4, 4, 4)
    return model, lambda model: model(input)


def hunyuan_block():
    block, input = tiny.hunyuan_vae()[0].decoder.up_blocks[1].resnets[0], randn(1, 16, 2, 4, 4)
    return block, lambda model: model(input)


def temporal_block():
    block = tiny.video_unet()[0].mid_block.resnets[0].temporal_res_block
    inputs = randn(1, 64, 2, 3, 3), randn(1, 2, 256)
    return block, lambda model: model(*inputs)


@pytest.mark.parametrize(
    "build", [tiny.conditional_unet, vae_decoder, hunyuan_block, temporal_block]
)
@pytest.mark.wide
def test_compile(build):
    stock, run = build()
    assert_fully_fused(compiled_options(fused_copy(stock, channels_last=True), stock, run), stock)


class ImageOps(TorchDispatchMode):
    """Records the ops that write a feature map, those of the norm aside."""

    __module__ = "fused_groupnorm.tests"  # any other mode would get stock code

    def __init__(self):
        super().__init__()
        self.outputs, self.is_in_norm = [], False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        output = op(*args, **(kwargs or {}))
        is_map = isinstance(output, torch.Tensor) and output.dim() == 4 and output.shape[1] >= 8
        if (
            is_map
            and output.shape[2] == output.shape[3] > 1
            and not (op.is_view or self.is_in_norm)
        ):
            self.outputs.append((op.overloadpacket.__name__, output))
        return output


@pytest.mark.parametrize("build", [functools.partial(tiny.vae, batch=1), *MODELS[1:4]])
def test_channels_last_has_no_stray_copies(monkeypatch, build):
    stock, run = build()
    model, ops, group_norm = (
        fused_copy(stock.train(), channels_last=True),
        ImageOps(),
        norm.group_norm,
    )

    def unrecorded(input, *arguments, **options):
        assert input.is_contiguous(memory_format=torch.channels_last)
        ops.is_in_norm = True
        output = group_norm(input, *arguments, **options)
        ops.is_in_norm = False
        return output

    monkeypatch.setattr(norm, "group_norm", unrecorded)
    with torch.no_grad(), ops:
        run(model)
    # The encoder's result has 8 channels, and is made contiguous on purpose.
    copies = [output for name, output in ops.outputs if name in ("clone", "copy_", "_to_copy")]
    assert len(copies) == hasattr(model, "encoder")
    assert [name for name, _ in ops.outputs].count("div") == len(names(stock, "group_norm"))


def test_pipeline(tmp_path):
    stock = diffusers.DDPMPipeline(tiny.unet()[0], diffusers.DDPMScheduler())
    pipeline = copy.deepcopy(stock)

    def sample(pipeline):
        generator = torch.Generator().manual_seed(0)
        result = pipeline(generator=generator, num_inference_steps=2, output_type="np")
        return torch.from_numpy(result.images)

    assert "unet.conv_norm_out" in fuse(pipeline, channels_last=True).fused
    assert count(assert_same_output(pipeline, stock, sample), "activation")

    # Built around a fused model and saved, it must load without this package.
    diffusers.DDPMPipeline(pipeline.unet, pipeline.scheduler).save_pretrained(tmp_path)
    index = json.loads((tmp_path / "model_index.json").read_text())
    assert index["unet"] == ["diffusers", "UNet2DModel"]
    loaded = diffusers.DDPMPipeline.from_pretrained(tmp_path).to(DEVICE)
    assert not assert_same_output(loaded, stock, sample)

    unfuse(pipeline)
    assert not assert_same_output(pipeline, stock, sample)


@pytest.mark.parametrize("channels_last", [False, True])
def test_from_pipe_keeps_the_unet(channels_last):
    pipeline = diffusers.DDPMPipeline(tiny.unet()[0], diffusers.DDPMScheduler())
    fuse(pipeline, channels_last=channels_last)
    assert diffusers.DDIMPipeline.from_pipe(pipeline).unet is pipeline.unet
    assert type(pipeline.unet) is not diffusers.UNet2DModel


@pytest.mark.parametrize("build", [tiny.unet, tiny.conditional_unet])
def test_unwrapped_by_accelerate(build):
    accelerate = pytest.importorskip("accelerate")
    stock, run = build()
    model = fused_copy(stock, channels_last=True)
    try:
        accelerator = accelerate.Accelerator(mixed_precision="bf16")
        model = accelerator.unwrap_model(accelerator.prepare(model), keep_fp32_wrapper=False)
    finally:
        accelerate.state.AcceleratorState._reset_state(True)
    assert_fully_fused(assert_same_output(model, stock, run), stock)
    assert run(model).is_contiguous()


def test_later_patch_may_take_other_arguments(monkeypatch):
    model = fused_copy(tiny.unet()[0])
    monkeypatch.setattr(diffusers.UNet2DModel, "forward", lambda self, *, other: other)
    assert model(other=3) == 3


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("build", [tiny.unet, *MODELS[1:2], *MODELS[3:]])
def test_blocks_and_gradients_have_stocks_strides(build, trains):
    """Attention leaves a model in channels-last. DDP warns if a gradient is in it too."""
    stock, run = build()
    model, seen = fused_copy(stock.train(trains)), {}
    for each in (as_on_cuda(stock), model):
        strides = seen[each] = []
        for name, module in each.named_modules():
            if re.fullmatch(r"(\w+coder\.)?(mid_block|(up|down)_blocks\.\d)", name):
                module.register_forward_hook(
                    lambda _, __, out, log=strides: log.append(tree_leaves(out)[0].stride())
                )
        with torch.set_grad_enabled(trains), norm_calls() as calls:
            output = run(each)
        if trains:
            parameters = list(each.parameters())
            gradients = torch.autograd.grad(output.sum(), parameters, allow_unused=True)
            strides += [gradient.stride() for gradient in gradients if gradient is not None]
    assert_fully_fused(calls, stock)
    assert seen[model] == seen[stock] != []


def test_without_kernels_stock_code_runs():
    stock, run = tiny.conditional_unet()
    model = fused_copy(stock)
    with without_kernels(), norm_calls() as calls:
        assert torch.equal(run(model), run(stock))
    assert not calls


class TimedBlock(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.block = block

    def forward(self, input, embedding):
        return self.block(input, embedding)


@pytest.mark.parametrize("mode", ["default", "scale_shift"])
def test_fx_traces_a_resnet_block(mode):
    block, run = tiny.resnet(time_embedding_norm=mode)
    stock = TimedBlock(block)
    assert_same_output(torch.fx.symbolic_trace(fused_copy(stock)), stock, run)
