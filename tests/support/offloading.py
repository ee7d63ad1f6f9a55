"""The ways to offload a model. Each function takes the model, and a folder that it may use."""

import pytest
import torch

from fusing import DEVICE


def offload_sequentially(model, _):
    pytest.importorskip("accelerate").cpu_offload(model, torch.device(DEVICE))


def offload_whole(model, _):
    pytest.importorskip("accelerate").cpu_offload_with_hook(model, torch.device(DEVICE))


def offload_groups(model, folder, level):
    pytest.importorskip("diffusers.hooks").apply_group_offloading(
        model,
        torch.device(DEVICE),
        offload_type=level,
        num_blocks_per_group=1,
        offload_to_disk_path=str(folder),
    )
