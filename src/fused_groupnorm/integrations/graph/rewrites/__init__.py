"""The rewrites, in the order in which they run. Each takes a ``Program`` and edits it."""

from . import biases, casts, epilogues, in_place, layout, no_ops, norms

REWRITES = (
    in_place.make_out_of_place,
    no_ops.drop_identities,
    no_ops.hoist_size_queries,
    no_ops.drop_copies,
    norms.use_our_kernel,
    casts.read_before_widening,
    epilogues.absorb_epilogues,
    casts.write_what_autocast_reads,
    biases.defer_biases,
    norms.copy_what_backward_would_lose,
    layout.choose_layouts,
)
