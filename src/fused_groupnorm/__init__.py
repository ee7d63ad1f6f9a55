"""GroupNorm + SiLU for PyTorch as one fused CUDA kernel."""

from .explanation import explain
from .functional import add_group_norm, group_norm, group_norm_silu
from .fusing import fuse, unfuse
from .modules import GroupNorm, GroupNormSiLU
from .profiling import profile
from .rms_norm import channel_rms_norm
from .tiles import merge_moments, normalize_tile, tile_moments
from .tuning import autotune
from .version import VERSION

__all__ = [
    "GroupNorm",
    "GroupNormSiLU",
    "add_group_norm",
    "autotune",
    "channel_rms_norm",
    "explain",
    "fuse",
    "group_norm",
    "group_norm_silu",
    "merge_moments",
    "normalize_tile",
    "profile",
    "tile_moments",
    "unfuse",
]
__version__ = VERSION
