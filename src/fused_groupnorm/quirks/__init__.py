"""All that is known of particular models and libraries. The rest of the package asks here.

- Finding models and norms: ``pipeline_models``, ``other_entrances``, ``splits_by_memory``,
  ``norm_modules`` and ``may_normalise``.
- Before a traced call: ``needs_stand_ins``, ``standing_in``, ``with_dense_chunk`` and ``Loan``.
- What a graph may change, and which sizes it keeps: ``permissions_for`` and ``fixed_dims``.
- LoRA layers: all of adapters.py.
- ComfyUI's layers and transformer blocks: comfy_layers.py and comfy_unets.py.
- Modules that keep frames between the chunks of a clip: streaming.py.
- Offloading's wrappers, and MONAI's tensors.
"""

from .adapters import (
    adapted_layer,
    is_adapter,
    names_adapter_state,
    only_computes,
    with_scaling_outside,
)
from .comfy_layers import (
    assumed_attribute,
    calls_fused_norm,
    evictable_bytes,
    fetch_for,
    fetches_weights,
    is_fetch,
    only_hands_back,
)
from .comfy_unets import (
    OPTIONS,
    at_any_position,
    has_patches,
    is_patch,
    takes_options,
    wrapped_methods,
)
from .containers import looping_methods, other_entrances, pipeline_models, splits_by_memory
from .frame_caches import (
    Loan,
    fixed_dims,
    has_caches,
    permissions_for,
    unpin_caches,
    with_dense_chunk,
)
from .monai import only_carries_metadata, with_metadata_of
from .norms import calls_group_norm, may_normalise, norm_modules
from .offloading import follows_class, holders, is_offloaded_by_layer, saved_forwards
from .stand_ins import needs_stand_ins, standing_in
from .streaming import convolutions_that_keep_frames, is_amid_clip, keeps_frames

__all__ = [
    "OPTIONS",
    "Loan",
    "adapted_layer",
    "assumed_attribute",
    "at_any_position",
    "calls_fused_norm",
    "calls_group_norm",
    "convolutions_that_keep_frames",
    "evictable_bytes",
    "fetch_for",
    "fetches_weights",
    "fixed_dims",
    "follows_class",
    "has_caches",
    "has_patches",
    "holders",
    "is_adapter",
    "is_amid_clip",
    "is_fetch",
    "is_offloaded_by_layer",
    "is_patch",
    "keeps_frames",
    "looping_methods",
    "may_normalise",
    "names_adapter_state",
    "needs_stand_ins",
    "norm_modules",
    "only_carries_metadata",
    "only_computes",
    "only_hands_back",
    "other_entrances",
    "permissions_for",
    "pipeline_models",
    "saved_forwards",
    "splits_by_memory",
    "standing_in",
    "takes_options",
    "unpin_caches",
    "with_dense_chunk",
    "with_metadata_of",
    "with_scaling_outside",
    "wrapped_methods",
]
