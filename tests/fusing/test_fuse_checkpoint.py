"""`fuse(graph=True)` on trained weights. Skipped unless they are cached or can be downloaded."""

import pytest
import torch

from fusing import DEVICE, assert_same_training, fused_copy, randn
from graphs import fused_calls
from tiny_diffusers import diffusers

NAME = "google/ddpm-cifar10-32"
FILES = "config.json", "diffusion_pytorch_model.safetensors"


@pytest.fixture
def trained_unet():
    hub = pytest.importorskip("huggingface_hub")
    try:
        if not all(isinstance(hub.try_to_load_from_cache(NAME, file), str) for file in FILES):
            # One short try first: a download would keep retrying where there is no network.
            hub.get_hf_file_metadata(hub.hf_hub_url(NAME, FILES[0]), timeout=3)
            for file in FILES:
                hub.hf_hub_download(NAME, file)
    except Exception as error:  # the types depend on the hub's version and HTTP library
        pytest.skip(f"cannot download {NAME}: {type(error).__name__}")
    return diffusers.UNet2DModel.from_pretrained(NAME, local_files_only=True).to(DEVICE)


def test_output_and_gradients(trained_unet, device, launches):
    input, steps = randn(2, 3, 16, 16), torch.tensor([10, 900], device=device)
    model = fused_copy(trained_unet, graph=True)
    with fused_calls() as calls:
        assert_same_training(model, trained_unet, lambda m: m(input, steps).sample)
    assert (len(calls), sum(call.activation == "silu" for call in calls)) == (51, 45)
    assert sum("add" in call.terms for call in calls) > 22  # the embeddings, and biases
    assert len(launches) == 2 * len(calls)  # kernels, forward and backward
