"""All that is known of particular models and libraries. The rest of the package asks here.

- Finding models and norms: ``pipeline_models``, ``other_entrances`` and ``norm_modules``.
- Before a traced call: ``needs_stand_ins``, ``standing_in`` and ``Loan``.
- What a graph may change: ``permissions_for``.
- Offloading's wrappers, and MONAI's tensors.
"""

from .containers import other_entrances, pipeline_models
from .frame_caches import Loan, permissions_for
from .monai import only_carries_metadata, with_metadata_of
from .norms import calls_group_norm, norm_modules
from .offloading import follows_class, holders, is_offloaded_by_layer, saved_forwards
from .stand_ins import needs_stand_ins, standing_in

__all__ = [
    "Loan",
    "calls_group_norm",
    "follows_class",
    "holders",
    "is_offloaded_by_layer",
    "needs_stand_ins",
    "norm_modules",
    "only_carries_metadata",
    "other_entrances",
    "permissions_for",
    "pipeline_models",
    "saved_forwards",
    "standing_in",
    "with_metadata_of",
]
