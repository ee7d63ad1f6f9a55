"""A short way to a weight that ComfyUI's dynamic VRAM has on the GPU already.

A UNet's step waits for the host, and ComfyUI's general way to such a weight takes longer than the
layer's op. All that it comes to is to pin the memory, and to see that nothing has evicted it. That
is known only of these versions of its functions. Any others are simply called.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from .source import fingerprint

_KNOWN = {
    "cast_bias_weight": "fa483621fd78",
    "cast_modules_with_vbar": "c94b349f35b6",
    "resolve_cast_module_with_vbar": "09265cfa267e",
    "uncast_bias_weight": "1abcbcad78ba",
}


def pinned(
    layer: nn.Module, ops: dict[str, Any], options: dict[str, Any]
) -> tuple[Tensor, Tensor | None, Callable[[], None]] | None:
    """The weight, the bias and the function that unpins them. None if there is more to do."""
    state = vars(layer)
    loaded = state.get("_v_signature")  # which a new LoRA resets
    if loaded is None or "_v" not in state or "_prefetch" in state:
        return None
    if not _are_known(*map(ops.get, _KNOWN)):
        return None
    weight, bias, pages = state["_v_weight"], state["_v_bias"], state["_v"]
    if weight.dtype != options["dtype"] or weight.device.type != options["device"].type:
        return None
    if bias is not None and bias.dtype != options["bias_dtype"]:
        return None
    aimdo = ops["comfy_aimdo"].model_vbar
    found = aimdo.vbar_fault(pages)
    if aimdo.vbar_signature_compare(found, loaded):
        return weight, bias, functools.partial(aimdo.vbar_unpin, pages)
    if found is not None:
        aimdo.vbar_unpin(pages)
    return None


@functools.lru_cache(16)
def _are_known(*functions: object) -> bool:
    return list(map(fingerprint, functions)) == list(_KNOWN.values())
