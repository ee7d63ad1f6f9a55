"""The node for a VAE."""

import gc
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from strips import cut_into, pinned  # noqa: F401

from fused_groupnorm import functional
from fused_groupnorm.comfyui import FusedGroupNormVAE
from fused_groupnorm.graph.strips import cutter, free_memory, sweeps

import comfy_models
from comfy_checks import EIGHTFOLD, MARKS, assert_same, compared, traces
from comfy_checks import comfy as comfy
from comfy_checks import log as log
from graphs import any_kernel, fresh_dynamo  # noqa: F401

pytestmark = MARKS


def attributes(module):
    return [(type(m), {"forward", "decode"} & vars(m).keys()) for m in module.modules()]


def test_sd_vae_whole_and_in_tiles(comfy, log):
    stock = comfy_models.sd_vae(comfy, **EIGHTFOLD)
    before = attributes(stock.first_stage_model)
    (fused,) = FusedGroupNormVAE().fuse(*FusedGroupNormVAE().fuse(stock))
    latent, image = torch.randn(1, 4, 8, 12), torch.rand(1, 32, 32, 3)
    with traces() as causes:
        assert_same(lambda vae: vae.decode(latent), stock, fused)
        assert_same(lambda vae: vae.decode(torch.ones(2, 4, 6, 6)), stock, fused)
    assert len(causes) == 1
    assert_same(lambda vae: vae.decode_tiled(latent, 8, 8, 2), stock, fused)
    assert_same(lambda vae: vae.encode(image), stock, fused)
    assert log() == [
        "Fused GroupNorm: AutoencoderKL.decode has 22 norms fused, in 1 graph.",
        "Fused GroupNorm: AutoencoderKL.encode has 14 norms fused, in 1 graph.",
    ]
    assert attributes(stock.first_stage_model) == before
    assert fused.get_sd().keys() == stock.get_sd().keys()

    module = weakref.ref(stock.first_stage_model)
    del stock, fused
    comfy.model_management.unload_all_models()
    comfy.model_management.reset_cast_buffers()  # as after each node
    gc.collect()
    assert module() is None


def test_comfyui_is_told_how_little_memory_a_decode_takes(comfy):
    stock = comfy_models.sd_vae(comfy, **EIGHTFOLD)
    (fused,) = FusedGroupNormVAE().fuse(stock)
    larger = (1, 4, 32, 24), torch.float32
    theirs = stock.memory_used_decode(*larger)
    assert fused.memory_used_decode(*larger) == theirs
    assert_same(lambda vae: vae.decode(torch.randn(2, 4, 16, 12)), stock, fused)
    widest = 32 * 256 * 192 * 4
    assert 3 * widest < fused.memory_used_decode(*larger) < 8 * widest < theirs
    assert stock.memory_used_decode(*larger) == theirs
    ours = fused.memory_used_decode
    fused.memory_used_decode = lambda *call: 4 * ours(*call)  # as another node may
    assert fused.memory_used_decode(*larger) == 4 * ours(*larger)


def test_an_image_says_nothing_of_the_memory_for_a_clip(comfy):
    stock = comfy_models.wan_vae(comfy, width=16, blocks=1)
    (fused,) = FusedGroupNormVAE().fuse(stock)
    image, clip = (((1, 16, frames, 8, 8), torch.float32) for frames in (1, 4))
    assert_same(lambda vae: vae.decode(torch.randn(image[0])), stock, fused)
    assert fused.memory_used_decode(*image) < stock.memory_used_decode(*image)
    assert fused.memory_used_decode(*clip) == stock.memory_used_decode(*clip)


def test_strips_come_before_comfyuis_tiles(comfy, monkeypatch):
    stock, latent = comfy_models.sd_vae(comfy, **EIGHTFOLD), torch.randn(1, 4, 16, 4)
    (fused,) = FusedGroupNormVAE().fuse(stock)
    norm = functional.run

    def running_out(operands, *options):
        if type(operands[0]) is torch.Tensor and operands[0].shape[2] == 128:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return norm(operands, *options)

    monkeypatch.setattr(functional, "run", running_out)
    monkeypatch.setattr(free_memory, "free_bytes", lambda _: 2**21)
    monkeypatch.setattr(type(stock), "decode_tiled_", None)
    with mock.patch.object(sweeps.Run, "run", autospec=True, side_effect=sweeps.Run.run) as strips:
        compared(lambda vae: vae.decode(latent), stock, fused)
    assert strips.called


def test_cogvideox_can_be_cut(comfy, monkeypatch):
    stock = comfy_models.cogvideox_vae(comfy, (32, 32, 32, 64), 1)
    (fused,), latent = FusedGroupNormVAE().fuse(stock), torch.randn(1, 16, 3, 3, 2)
    for question in "_looks_ahead", "_would_run_out":
        monkeypatch.setattr(cutter.Cutter, question, lambda *_: True)
    monkeypatch.setattr(free_memory, "free_bytes", lambda _: 2**34)
    with cut_into(5) as schedules:
        compared(lambda vae: vae.decode(latent), stock, fused)
    assert schedules


def test_select_vae_device_keeps_the_fusion(comfy):
    node = pytest.importorskip("comfy_extras.nodes_multigpu").SelectVAEDeviceNode
    stock, latent = comfy_models.sd_vae(comfy, **EIGHTFOLD), torch.randn(1, 4, 8, 12)
    (moved,) = node.execute(*FusedGroupNormVAE().fuse(stock), "default").args
    assert_same(lambda vae: vae.decode(latent), stock, moved)


def test_wan_keeps_its_frames_channels_last(comfy):
    stock = comfy_models.wan_vae(comfy, width=8, blocks=1)
    (fused,) = FusedGroupNormVAE().fuse(stock)
    latent, layouts = torch.randn(1, 16, 5, 4, 4), []

    def note(decoder, args, kwargs, result):
        frames = [each for each in kwargs["feat_cache"] if isinstance(each, torch.Tensor)]
        layouts.append([each.stride(1) == 1 for each in frames[1:]])

    with stock.first_stage_model.decoder.register_forward_hook(note, with_kwargs=True):
        norms = compared(lambda vae: vae.decode(latent), stock, fused)[1]
    ours, theirs = layouts[:3], layouts[3:]
    assert all(map(all, ours))
    assert not any(map(all, theirs))
    later = norms[22:]  # those of the first frame have nothing to join
    assert all(bool(norm.form.pad) == (norm.activation == "silu") for norm in later)
    with traces() as causes:
        assert_same(lambda vae: vae.decode(torch.ones(1, 16, 7, 6, 4)), stock, fused)
    assert not causes
    assert_same(lambda vae: vae.encode(torch.rand(9, 16, 16, 3)), stock, fused)


def test_wan_convolves_one_frame_as_an_image(comfy):
    stock = comfy_models.wan_vae(comfy, width=8, blocks=1)
    (fused,) = FusedGroupNormVAE().fuse(stock)
    latent = torch.randn(1, 16, 1, 4, 4)
    with torch.inference_mode():
        assert_same(lambda vae: vae.decode(latent), stock, fused)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            fused.decode(latent)
    counts = {event.key: event.count for event in profile.key_averages()}
    assert counts["aten::conv2d"] > 20
    assert counts["aten::conv3d"] == 1  # outside the decoder


def test_cogvideox(comfy, log):
    stock = comfy_models.cogvideox_vae(comfy, (32, 32, 32, 64), 1)
    (fused,) = FusedGroupNormVAE().fuse(stock)
    latent = torch.randn(1, 16, 3, 4, 4)
    norms = compared(lambda vae: vae.decode(latent), stock, fused)[1]
    assert len(norms) == 12 + 3 * 9  # the last two blocks run in three chunks
    assert all({"factor", "shift"} <= norm.terms for norm in norms)
    assert "has 21 norms fused" in log()[0]


@pytest.mark.parametrize("is_chunked", [False, True])
def test_ltx(comfy, log, monkeypatch, is_chunked):
    stock = comfy_models.ltx_vae(comfy, width=8, blocks=1)
    (fused,) = FusedGroupNormVAE().fuse(stock)
    if is_chunked:
        file = comfy.ldm.lightricks.vae.causal_video_autoencoder
        monkeypatch.setattr(file, "get_max_chunk_size", lambda device: 200_000)
    latent = torch.randn(1, 128, 5, 4, 4)
    norms = compared(lambda vae: vae.decode(latent), stock, fused)[1]
    (line,) = log()
    assert "has 9 norms fused" in line
    if is_chunked:
        assert len(norms) > 9
    else:
        assert line.endswith("in 5 graphs.")
        assert sum(bool(norm.form.pad) for norm in norms) == 8


def test_long_loop_over_chunks_stays_outside_graphs(comfy, log):
    stock = comfy_models.hunyuan_vae(comfy, width=32, blocks=1)
    (fused,) = FusedGroupNormVAE().fuse(stock)
    assert_same(lambda vae: vae.decode(torch.randn(1, 16, 11, 4, 4)), stock, fused)
    assert "has 22 norms fused" in log()[0]
    with traces() as causes:
        assert_same(lambda vae: vae.decode(torch.randn(1, 16, 15, 4, 4)), stock, fused)
    assert not causes


def test_node_steps_aside_for_a_fused_norm_of_comfyuis_own(comfy, log):
    stock, latent = comfy_models.sd_vae(comfy, **EIGHTFOLD), torch.randn(1, 4, 8, 12)
    block = stock.first_stage_model.decoder.mid.block_1
    kitchen = SimpleNamespace(group_norm_silu_pad3d=lambda x: x.mul_(0.5))
    scope = {"__name__": "comfy.ldm.later", "kitchen": kitchen}
    block.forward = eval("lambda x, _: kitchen.group_norm_silu_pad3d(x)", scope)
    with traces() as causes:
        assert not compared(
            lambda vae: vae.decode(latent), stock, *FusedGroupNormVAE().fuse(stock)
        )[1]
    assert len(causes) == 1
    assert log()[0].endswith("runs unchanged: ComfyUI has fused its norms already.")


def test_broken_attention_costs_little(comfy, log, monkeypatch):
    monkeypatch.setattr(comfy.model_management, "pytorch_attention_enabled_vae", lambda: False)
    stock, latent = comfy_models.sd_vae(comfy, **EIGHTFOLD), torch.randn(1, 4, 8, 12)
    assert_same(lambda vae: vae.decode(latent), stock, *FusedGroupNormVAE().fuse(stock))
    assert "has 22 norms fused" in log()[0]


def test_node_steps_aside_where_every_layer_breaks_the_graph(comfy, log):
    stock, latent = comfy_models.sd_vae(comfy, **EIGHTFOLD), torch.randn(1, 4, 8, 12)
    for layer in stock.first_stage_model.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.register_forward_hook(lambda *_: torch._dynamo.graph_break())
    (fused,) = FusedGroupNormVAE().fuse(stock)
    assert len(compared(lambda vae: vae.decode(latent), stock, fused)[1]) < 22
    with traces() as causes:
        assert not compared(lambda vae: vae.decode(latent), stock, fused)[1]
    (line,) = log()
    assert "AutoencoderKL.decode runs unchanged: its graph breaks into pieces" in line
    assert not causes


def test_node_steps_aside_where_the_norms_are_never_called(comfy, log):
    """As in a VAE that gives their weights to kernels of its own."""
    stock, latent = comfy_models.sd_vae(comfy, **EIGHTFOLD), torch.randn(1, 4, 8, 12)
    module = stock.first_stage_model
    module.decode = lambda latent: module.decoder.conv_in(latent)[:, :3]
    (fused,) = FusedGroupNormVAE().fuse(stock)
    for _ in range(2):
        assert not compared(lambda vae: vae.decode(latent), stock, fused)[1]
    assert log() == [
        "Fused GroupNorm: AutoencoderKL.decode runs unchanged: none of its norms has run."
    ]
