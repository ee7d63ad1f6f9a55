"""What the tests in a real ComfyUI share."""

import contextlib
import logging
from unittest import mock

import pytest
import torch

from fused_groupnorm.comfyui import stopwatch
from fused_groupnorm.fusing.traced.ledger import Reporter

import comfy_models
import comfy_start
from fusing import error, without_tf32
from graphs import fused_calls

MARKS = [
    pytest.mark.skipif(not comfy_start.CHECKOUT, reason="COMFYUI names no checkout"),
    pytest.mark.usefixtures("any_kernel"),
]
SMALL = {"width": 64, "levels": (1, 2), "blocks": 1}
EIGHTFOLD = {"width": 32, "levels": (1, 1, 1, 2), "blocks": 1}


@pytest.fixture
def comfy(monkeypatch):
    comfy = comfy_start.start()
    monkeypatch.setattr(comfy.model_management, "vae_dtype", lambda *_: torch.float32)
    monkeypatch.setattr(stopwatch, "can_time", lambda _: False)  # or a test could lose on time
    with without_tf32():
        yield comfy
    comfy.model_management.unload_all_models()


@pytest.fixture
def log(caplog):
    """Gives a function that returns our lines since it was last called."""
    caplog.set_level(logging.INFO, "fused_groupnorm")

    def new_lines():
        lines = [each.getMessage() for each in caplog.records if each.name == "fused_groupnorm"]
        caplog.clear()
        return lines

    return new_lines


@contextlib.contextmanager
def traces():
    """Gives a list with the cause of each."""
    causes = []
    with mock.patch.object(Reporter, "note_trace", lambda _, seconds, cause: causes.append(cause)):
        yield causes


def compared(run, stock, fused):
    """Returns the fused result and its norms. Stock goes second, to show that it is unchanged."""
    with torch.inference_mode():
        with fused_calls() as norms:
            torch.manual_seed(0)
            actual = run(fused)
        with fused_calls() as stock_norms:
            torch.manual_seed(0)
            expected = run(stock)
    assert error(actual, expected) < 1e-3
    assert not stock_norms
    return actual, norms


def assert_same(run, stock, fused):
    actual, norms = compared(run, stock, fused)
    assert sum(norm.activation == "silu" for norm in norms) > len(norms) / 2
    return actual


def sample(model, size=8, batch=1, steps=2, **options):
    noise = torch.randn(batch, 4, size, 8, generator=torch.Generator().manual_seed(0))
    return comfy_models.sample(model, noise, steps, **options)


def with_lora(comfy, model, strength=1.0):
    lora, keys, generator = {}, {}, torch.Generator().manual_seed(1)
    for layer in ("input_blocks.1.0.in_layers.2", "output_blocks.0.0.out_layers.3"):
        keys[layer] = f"diffusion_model.{layer}.weight"
        outputs, *inputs = model.get_model_object(keys[layer]).shape
        lora[f"{layer}.lora_up.weight"] = torch.randn(outputs, 2, 1, 1, generator=generator) / 4
        lora[f"{layer}.lora_down.weight"] = torch.randn(2, *inputs, generator=generator) / 4
        lora[f"{layer}.diff_b"] = torch.randn(outputs, generator=generator)
    clone = model.clone()
    assert len(clone.add_patches(comfy.lora.load_lora(lora, keys), strength)) == 4
    return clone
