"""GroupNorm + SiLU for PyTorch as one fused CUDA kernel."""

from .explanation import explain
from .functional import group_norm, group_norm_silu
from .integrations import fuse, unfuse
from .modules import GroupNorm, GroupNormSiLU
from .tiles import merge_moments, normalize_tile, tile_moments

__all__ = [
    "GroupNorm",
    "GroupNormSiLU",
    "explain",
    "fuse",
    "group_norm",
    "group_norm_silu",
    "merge_moments",
    "normalize_tile",
    "tile_moments",
    "unfuse",
]
__version__ = "0.2.0"
