"""Can have ComfyUI's dynamic VRAM evict each weight as soon as that is unpinned.

On a GPU comfy-aimdo unmaps it. Elsewhere ComfyUI's own code runs over a stand-in for comfy-aimdo's
memory, which leaves NaN in the weight's place.
"""

import ctypes
import functools
import importlib
from types import SimpleNamespace

import pytest
import torch

from fused_groupnorm.quirks import comfy_unets
from fused_groupnorm.quirks.comfy_layers import Fetch

from hardware import HAS_GPU

# It is not equal to the device of any tensor, so ComfyUI takes all weights to be elsewhere.
_DEVICE = torch.device("cpu", 0)


class Memory:
    """Stands for a model's range of addresses."""

    def __init__(self, *_):
        self.pages, self._evictions, self._is_full, self._used = [], 0, False, set()

    def alloc(self, size):
        self.pages.append(torch.full([size], 255, dtype=torch.uint8))
        return self, len(self.pages) - 1, size

    def fault(self, page, size):
        self._used.add(page)
        return None if self._is_full else (ctypes.c_uint32 * 2)(self._evictions)

    def unpin(self, page, size):
        pass

    @torch.inference_mode()
    def free_memory(self, size):
        while self._used:
            self.pages[self._used.pop()].fill_(255)
        self._evictions, self._is_full = self._evictions + 1, True
        return 0

    def prioritize(self):
        self._is_full = False

    def loaded_size(self):
        return 0


def install(comfy, monkeypatch, memory):
    """Returns counts of what happens. ``memory`` is "plenty", "for one layer" or "none"."""
    if HAS_GPU and not comfy.memory_management.aimdo_enabled:
        pytest.skip("needs dynamic VRAM")
    counts = SimpleNamespace(uploads=0, refusals=0, pinned=0, most_pinned=0)
    vbars = importlib.import_module("comfy_aimdo.model_vbar")
    fault, unpin = vbars.vbar_fault, vbars.vbar_unpin
    signatures = {}

    def count_fault(allocation):
        signature = fault(allocation)
        if signature is None:
            counts.refusals += 1
            return None
        counts.uploads += bytes(signature) != signatures.get(allocation)
        signatures[allocation] = bytes(signature)
        counts.pinned += 1
        counts.most_pinned = max(counts.most_pinned, counts.pinned)
        return signature

    def evict(allocation):
        unpin(allocation)
        counts.pinned -= 1
        if memory != "plenty":
            allocation[0].free_memory(2**40)
        if memory == "for one layer":
            allocation[0].prioritize()

    monkeypatch.setattr(vbars, "vbar_fault", count_fault)
    monkeypatch.setattr(vbars, "vbar_unpin", evict)
    if not HAS_GPU:
        _stand_in(comfy, monkeypatch)
    return counts


def _stand_in(comfy, monkeypatch):
    aimdo, management = importlib.import_module("comfy_aimdo"), comfy.model_management
    fetch, dynamic = (
        comfy.ops.CastBiasWeightContext.__init__,
        comfy.model_patcher.ModelPatcherDynamic,
    )

    def fetch_from_elsewhere(context, layer, input, **options):
        is_paged = not torch.compiler.is_compiling() and hasattr(layer, "_v")
        fetch(context, layer, input, device=_DEVICE if is_paged else None, **options)

    @functools.cache
    def moved(question):
        return Fetch(question._function, question.options | {"device": _DEVICE}, question.results)

    def fetch_in_graph(question, layer, ask=Fetch.__call__):
        return ask(moved(question) if "_v" in vars(layer) else question, layer)

    def page(allocation, device):
        return allocation[0].pages[allocation[1]]

    monkeypatch.setattr(aimdo.model_vbar, "ModelVBAR", Memory)
    monkeypatch.setattr(aimdo.torch, "aimdo_to_tensor", page)
    monkeypatch.setattr(aimdo.host_buffer, "HostBuffer", lambda *_: SimpleNamespace(size=0))
    monkeypatch.setattr(comfy.cli_args.args, "disable_pinned_memory", True)
    monkeypatch.setattr(comfy.ops.CastBiasWeightContext, "__init__", fetch_from_elsewhere)
    monkeypatch.setattr(comfy_unets, "_PACKAGES", comfy_unets._PACKAGES | {__name__})
    monkeypatch.setattr(Fetch, "__call__", fetch_in_graph)
    monkeypatch.setattr(comfy.model_patcher, "CoreModelPatcher", dynamic)
    monkeypatch.setattr(management, "is_device_cpu", lambda device: device != _DEVICE)
    for name in ("get_torch_device", "vae_device"):
        monkeypatch.setattr(management, name, lambda: _DEVICE)
