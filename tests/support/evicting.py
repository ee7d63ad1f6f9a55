"""Dynamic VRAM without a GPU: ComfyUI's own code, over a stand-in for comfy-aimdo's memory.

The stand-in is always short of memory. It evicts each weight as soon as that is unpinned, and leaves
NaN in its place.
"""

import importlib
import itertools
from types import SimpleNamespace

import torch

# It is not equal to the device of any tensor, so ComfyUI takes all weights to be elsewhere.
_DEVICE = torch.device("cpu", 0)


class Memory:
    """Stands for a model's range of addresses."""

    def __init__(self, counts):
        self._counts, self._signatures = counts, itertools.count()
        self.pages = []

    def alloc(self, size):
        self.pages.append(torch.full([size], 255, dtype=torch.uint8))
        return self, len(self.pages) - 1, size

    def fault(self, page, size):
        self._counts.faults += 1
        self._counts.pinned.add((self, page))
        self._counts.most_pinned = max(self._counts.most_pinned, len(self._counts.pinned))
        return next(self._signatures).to_bytes(8, "little")

    def unpin(self, page, size):
        self._counts.pinned.discard((self, page))
        self.pages[page].fill_(255)

    def prioritize(self):
        pass

    def loaded_size(self):
        return 0

    def free_memory(self, size):
        return 0


def install(comfy, monkeypatch):
    """Returns counts of what happens to the memory."""
    counts = SimpleNamespace(faults=0, pinned=set(), most_pinned=0)
    aimdo, management = importlib.import_module("comfy_aimdo"), comfy.model_management
    fetch, dynamic = comfy.ops.cast_bias_weight, comfy.model_patcher.ModelPatcherDynamic

    def fetch_from_elsewhere(layer, input=None, device=None, **options):
        return fetch(layer, input, device=_DEVICE if hasattr(layer, "_v") else device, **options)

    def page(allocation, device):
        return allocation[0].pages[allocation[1]]

    monkeypatch.setattr(aimdo.model_vbar, "ModelVBAR", lambda *_: Memory(counts))
    monkeypatch.setattr(aimdo.torch, "aimdo_to_tensor", page)
    monkeypatch.setattr(aimdo.host_buffer, "HostBuffer", lambda *_: SimpleNamespace(size=0))
    monkeypatch.setattr(comfy.cli_args.args, "disable_pinned_memory", True)
    monkeypatch.setattr(comfy.ops, "cast_bias_weight", fetch_from_elsewhere)
    monkeypatch.setattr(comfy.model_patcher, "CoreModelPatcher", dynamic)
    monkeypatch.setattr(management, "is_device_cpu", lambda device: device != _DEVICE)
    for name in ("get_torch_device", "vae_device"):
        monkeypatch.setattr(management, name, lambda: _DEVICE)
    return counts
