"""The node for a MODEL."""

import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from fused_groupnorm.comfyui import FusedGroupNormModel

import comfy_models
from comfy_checks import MARKS, SMALL, assert_same, compared, sample, traces, with_lora
from comfy_checks import comfy as comfy
from comfy_checks import log as log
from fusing import error
from graphs import any_kernel, fresh_dynamo  # noqa: F401

pytestmark = MARKS


def attributes(module):
    return [(type(m), {"forward", "_forward"} & vars(m).keys()) for m in module.modules()]


def stock_and_fused(comfy):
    stock = comfy_models.sd15(comfy, torch.float32, **SMALL)
    return stock, *FusedGroupNormModel().fuse(stock)


def test_one_trace_serves_a_session(comfy, log):
    stock, fused = stock_and_fused(comfy)
    before = attributes(stock.model)
    with traces() as causes:
        plain = assert_same(sample, stock, fused)
        for options in ({"size": 12}, {"batch": 3}, {"steps": 3}, {"cfg": 1.0}, {"tokens": 154}):
            assert_same(lambda model: sample(model, **options), stock, fused)  # noqa: B023
        for strength in (1.0, 0.5):
            patched = with_lora(comfy, stock, strength)
            for ours in (with_lora(comfy, fused, strength), *FusedGroupNormModel().fuse(patched)):
                assert error(assert_same(sample, patched, ours), plain) > 0.01
        assert log() == ["Fused GroupNorm: UNetModel has 21 norms fused, in 3 graphs."]
        assert_same(sample, *stock_and_fused(comfy))  # another checkpoint
    assert causes == ["its first call"] * 3  # the model's, and one for each width of block
    assert attributes(stock.model) == before
    assert not stock.wrappers


def test_attention_patches_see_what_they_do_in_stock(comfy):
    stock, fused = stock_and_fused(comfy)
    assert_same(sample, stock, fused)
    keys = "block", "block_index", "transformer_index", "original_shape", "activations_shape"

    def run(model):
        seen.append([])

        def patch(tokens, options):
            seen[-1].append([options[key] for key in keys])
            return tokens * (1.5 if tokens.sum().item() else 0)  # which no graph could hold

        model = model.clone()
        model.set_model_attn1_output_patch(patch)
        return sample(model)

    seen = []
    assert_same(run, stock, fused)
    assert seen[0] == seen[1] != []


@pytest.mark.parametrize(
    ("file", "is_middle"),
    [
        ("another_node", "place in {('middle', 0)}"),
        ("comfy.later", "place[0] == 'middle'"),
        ("comfy.later", "place[0] in ('middle', 'other')"),
        ("comfy.later", "{('middle', 0): True}.get(place)"),
    ],
)
def test_block_that_reads_its_position_runs_its_own_code(comfy, monkeypatch, log, file, is_middle):
    block = comfy.ldm.modules.attention.BasicTransformerBlock
    scope = {"__name__": file, "forward": block.forward}
    source = f"""def scaled(self, tokens, context, transformer_options):
        place = transformer_options["block"]
        return forward(self, tokens, context, transformer_options) * (2 if {is_middle} else 1)"""
    exec(source, scope)
    monkeypatch.setitem(sys.modules, file, SimpleNamespace(**scope))  # Dynamo imports it
    monkeypatch.setattr(block, "forward", scope["scaled"])
    assert_same(sample, *stock_and_fused(comfy))
    assert log() == ["Fused GroupNorm: UNetModel has 21 norms fused, in 1 graph."]


def test_wrappers_of_other_nodes_stay_outside_the_graph(comfy, log):
    def wrapper(executor, *args, **kwargs):
        result = executor(*args, **kwargs)
        return result / result.abs().max().item()

    stock = stock_and_fused(comfy)[0]
    stock.add_wrapper("diffusion_model", wrapper)
    assert_same(sample, stock, *FusedGroupNormModel().fuse(stock))
    assert "has 21 norms fused" in log()[0]


def test_node_steps_aside_for_a_patch_that_breaks_the_graph(comfy, log):
    def run(model):
        model = model.clone()
        model.set_model_input_block_patch(lambda h, _: h / 2 if h.abs().max().item() > 1 else h)
        return sample(model)

    stock, fused = stock_and_fused(comfy)
    with traces() as causes:
        for _ in range(2):
            assert not compared(run, stock, fused)[1]
    (line,) = log()
    assert "UNetModel runs unchanged: its graph breaks" in line
    assert len(causes) <= 2  # for any size, and for this one
    assert_same(sample, stock, fused)  # without the patch


def test_control_nets_are_fused_too(comfy, log):
    stock, fused = stock_and_fused(comfy)
    nets = [comfy_models.control_net(comfy, torch.float32, **SMALL) for _ in range(2)]
    hint = torch.rand(1, 3, 64, 64)

    def run(model, strength=1.0, size=8):
        late = nets[0].copy().set_cond_hint(hint, strength, (0.3, 1.0))
        both = nets[1].copy().set_cond_hint(hint, strength).set_previous_controlnet(late)
        return sample(model, size, control=both)

    with traces() as causes:
        assert_same(run, stock, fused)
    assert not any("__defaults__" in cause for cause in causes)
    result, norms = compared(run, stock, fused)
    assert len(norms) == 2 * 21 + 3 * 10
    assert sorted(line.split()[2] for line in log()) == ["ControlNet", "ControlNet", "UNetModel"]
    with traces() as causes:
        assert error(assert_same(lambda model: run(model, 0.3), stock, fused), result) > 0.01
        assert_same(lambda model: run(model, size=12), stock, fused)
    assert not causes


def test_training_runs_stock_code(comfy, log):
    stock, fused = stock_and_fused(comfy)
    wrapper = fused.get_all_wrappers("apply_model")[0]
    executor = mock.Mock(class_obj=stock.model)
    executor.side_effect = lambda: "_forward" in vars(stock.model.diffusion_model)
    assert wrapper(executor) is False
    assert log() == ["Fused GroupNorm: UNetModel runs unchanged while it is trained."]


def test_change_to_one_block_shows_in_the_next_step(comfy):
    stock, fused = stock_and_fused(comfy)
    assert_same(sample, stock, fused)
    block = stock.get_model_object("diffusion_model.output_blocks.3.1").transformer_blocks[0]

    def run(model):
        residuals = iter([True, True, False, True])

        def step(apply_model, given):
            block.is_res = next(residuals)
            return apply_model(given["input"], given["timestep"], **given["c"])

        model = model.clone()
        model.set_model_unet_function_wrapper(step)
        return sample(model, steps=4)

    changed = assert_same(run, stock, fused)
    assert error(changed, assert_same(lambda model: sample(model, steps=4), stock, fused)) > 3e-3
