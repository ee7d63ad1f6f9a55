"""The nodes as a package, in the checkout of ComfyUI that the variable COMFYUI names."""

import asyncio
from pathlib import Path
from unittest import mock

import pytest
import torch

from fused_groupnorm import __version__, fuse
from fused_groupnorm.comfyui import NODE_CLASS_MAPPINGS

import comfy_models
from comfy_checks import EIGHTFOLD, MARKS, SMALL, assert_same
from comfy_checks import comfy as comfy
from comfy_checks import log as log
from graphs import any_kernel, fresh_dynamo  # noqa: F401

pytestmark = MARKS


def test_registry_reads_our_name_and_version(comfy):
    parser = pytest.importorskip("comfy_config.config_parser")
    found = parser.extract_node_configuration(str(Path(__file__).parents[2]))
    assert (found.project.name, found.project.version) == ("fused-groupnorm", __version__)
    assert found.tool_comfy.display_name == "Fused GroupNorm"
    assert found.project.supported_accelerators == ["GPU :: NVIDIA CUDA"]


def test_category_is_that_of_other_patches(comfy):
    theirs = pytest.importorskip("comfy_extras.nodes_model_advanced").ModelSamplingDiscrete
    assert {node.CATEGORY for node in NODE_CLASS_MAPPINGS.values()} == {theirs.CATEGORY}


def test_fuse_points_to_the_nodes(comfy):
    for model in (comfy_models.sd_vae(comfy, **SMALL), comfy_models.sd15(comfy, None, **SMALL)):
        with pytest.raises(TypeError, match=r"use the nodes Fused GroupNorm \(Model\)"):
            fuse(model)


def test_workflow_with_the_repository_as_a_custom_node(comfy, monkeypatch):
    nodes, execution = map(pytest.importorskip, ("nodes", "execution"))
    assert asyncio.run(nodes.load_custom_node(str(Path(__file__).parents[2])))
    model = comfy_models.sd15(comfy, torch.float32, **SMALL)
    vae, images = comfy_models.sd_vae(comfy, **EIGHTFOLD), []

    class Source:
        FUNCTION, RETURN_TYPES = "run", ("MODEL", "VAE", "CONDITIONING")
        INPUT_TYPES = staticmethod(dict)

        def run(self):
            return model, vae, [[torch.linspace(-1, 1, 77 * 768).view(1, 77, 768), {}]]

    class Sink:
        FUNCTION, RETURN_TYPES, OUTPUT_NODE = "run", (), True
        INPUT_TYPES = staticmethod(lambda: {"required": {"image": ("IMAGE",)}})

        def run(self, image):
            images.append(image)
            return ()

    monkeypatch.setitem(nodes.NODE_CLASS_MAPPINGS, "Source", Source)
    monkeypatch.setitem(nodes.NODE_CLASS_MAPPINGS, "Sink", Sink)

    def run(is_fused):
        model, vae = (["model", 0], ["vae", 0]) if is_fused else (["source", 0], ["source", 1])
        sampler = {"seed": 0, "steps": 2, "cfg": 2, "sampler_name": "euler", "scheduler": "normal"}
        sampler |= {"positive": ["source", 2], "negative": ["source", 2], "denoise": 1}
        steps = {
            "source": ("Source", {}),
            "model": ("FusedGroupNormModel", {"model": ["source", 0]}),
            "vae": ("FusedGroupNormVAE", {"vae": ["source", 1]}),
            "empty": ("EmptyLatentImage", {"width": 64, "height": 64, "batch_size": 1}),
            "sampler": ("KSampler", {**sampler, "model": model, "latent_image": ["empty", 0]}),
            "decode": ("VAEDecode", {"samples": ["sampler", 0], "vae": vae}),
            "sink": ("Sink", {"image": ["decode", 0]}),
        }
        prompt = {key: {"class_type": cls, "inputs": given} for key, (cls, given) in steps.items()}
        is_valid, problem, outputs, _ = asyncio.run(execution.validate_prompt("id", prompt, None))
        assert is_valid, problem
        executor = execution.PromptExecutor(
            mock.Mock(client_id=None), cache_args={"ram": 0, "ram_inactive": 0}
        )
        executor.execute(prompt, "id", {}, outputs)
        assert executor.success, executor.status_messages
        return images.pop()

    assert_same(run, False, True)
