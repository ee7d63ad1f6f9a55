"""The nodes for ComfyUI.

All clones of a ComfyUI model share one module. So a node's result has it fused only for the length
of each call, and changes none of its classes or weights.
"""

from .nodes import FusedGroupNormModel, FusedGroupNormVAE

__all__ = [
    "NODE_CLASS_MAPPINGS",
    "NODE_DISPLAY_NAME_MAPPINGS",
    "FusedGroupNormModel",
    "FusedGroupNormVAE",
]

NODE_CLASS_MAPPINGS = {cls.__name__: cls for cls in (FusedGroupNormModel, FusedGroupNormVAE)}
NODE_DISPLAY_NAME_MAPPINGS = {
    "FusedGroupNormModel": "Fused GroupNorm (Model)",
    "FusedGroupNormVAE": "Fused GroupNorm (VAE)",
}
