"""The rewrites, in the order in which they run. Each takes a ``Program`` and edits it."""

from . import (
    biases,
    caches,
    casts,
    epilogues,
    in_place,
    layout,
    no_ops,
    norms,
    padding,
    residuals,
    rms,
    upsampling,
)

FINDING_NORMS = (
    in_place.make_out_of_place,
    no_ops.drop_identities,
    no_ops.hoist_size_queries,
    no_ops.drop_unused_slices,
    no_ops.split_into_slices,
    no_ops.share_repeats,
    no_ops.drop_copies,
    norms.use_our_kernel,
    rms.use_rms_kernel,
)
REWRITES = (
    *FINDING_NORMS,
    no_ops.drop_idle_contiguous,
    casts.read_before_widening,
    epilogues.absorb_epilogues,
    padding.pad_in_convolutions,
    padding.skip_zero_frames,
    upsampling.fold_upsampling,
    padding.pad_in_norms,
    casts.write_what_autocast_reads,
    biases.move_biases_past_views,
    residuals.choose_sums,
    biases.defer_biases,
    norms.copy_what_backward_would_lose,
    layout.choose_layouts,
    layout.multiply_pointwise,
    layout.convolve_frames_as_images,
    residuals.merge_sums,
    caches.release_old_caches,
)
