"""A short way to a weight that ComfyUI's dynamic VRAM has on the GPU already.

A UNet's step waits for the host, and ComfyUI's general way to such a weight takes longer than the
layer's op. All that it comes to is to pin the memory, and to see that nothing has evicted it. That
is known only of these versions of its functions. Any others are simply called.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .source import fingerprint

_KNOWN = {
    "cast_bias_weight": "fa483621fd78",
    "cast_modules_with_vbar": "c94b349f35b6",
    "resolve_cast_module_with_vbar": "09265cfa267e",
    "uncast_bias_weight": "1abcbcad78ba",
}

# The weight, the bias, what hands them back unless they are the layer's own, and a dictionary in
# which the caller may keep things for as long as both stay as they are, if that can be told.
Fetched = tuple[Tensor, Tensor | None, Callable[[], None] | None, dict[object, Any] | None]


class _Upload(NamedTuple):
    signature: bytes  # aimdo's own comparison takes several times as long as that of bytes
    kind: tuple[str, torch.dtype, torch.dtype | None]
    notes: dict[object, Any]


# By the id of the signature that ComfyUI has kept. It gets a new one for each upload.
_uploads: dict[int, _Upload] = {}


class Residents:
    """Serves one question, of any layer."""

    def __init__(self, ops: dict[str, Any], options: dict[str, Any]) -> None:
        self._ops = ops
        device, dtype = options["device"].type, options["dtype"]
        self._kinds = (device, dtype, options["bias_dtype"]), (device, dtype, None)

    def pinned(self, state: dict[str, Any]) -> Fetched | None:
        """Takes a layer's attributes. None if there is more to do."""
        loaded = state.get("_v_signature")  # which a new LoRA resets
        if loaded is None or "_v" not in state or "_prefetch" in state:
            return None
        if not _are_known(*map(self._ops.get, _KNOWN)):
            return None
        weight, bias, pages = state["_v_weight"], state["_v_bias"], state["_v"]
        signature, kind, notes = _uploads.get(id(loaded)) or _new_upload(loaded, weight, bias)
        if kind not in self._kinds:
            return None
        aimdo = self._ops["comfy_aimdo"].model_vbar
        if (found := aimdo.vbar_fault(pages)) is None:
            return None
        if bytes(found) == signature:
            return weight, bias, functools.partial(aimdo.vbar_unpin, pages), notes
        aimdo.vbar_unpin(pages)
        return None


def _new_upload(signature: Any, weight: Tensor, bias: Tensor | None) -> _Upload:
    kind = weight.device.type, weight.dtype, None if bias is None else bias.dtype
    weakref.finalize(signature, _uploads.pop, id(signature), None)
    return _uploads.setdefault(id(signature), _Upload(bytes(signature), kind, {}))


@functools.lru_cache(16)
def _are_known(*functions: object) -> bool:
    return list(map(fingerprint, functions)) == list(_KNOWN.values())
