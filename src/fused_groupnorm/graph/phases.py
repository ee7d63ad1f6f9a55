"""The graph pass: its phases in order, and what must hold after each.

A rewrite is a function that edits a ``Program``. Its folder is named for its phase. Each rewrite
asks whether it is safe where it stands, so one in the wrong place only loses a fusion, or fails a
check. The order inside a phase decides how much is fused.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from . import checks
from .absorb import (
    biases,
    casts,
    chunks,
    coarse_terms,
    epilogues,
    missing_activations,
    padding,
    residuals,
    upsampling,
)
from .clean import frames, in_place, no_ops, repeats, seen_tensors, sizes, transposes
from .find import group_norms, rms_norms
from .lay_out import conversion, shuffles
from .lower import (
    attention,
    chains,
    convolutions,
    embeddings,
    joins,
    kept_frames,
    leftover_sums,
    merged_sums,
)
from .program import Program, Rewrite
from .protect import gradients


class Phase(NamedTuple):
    name: str
    rewrites: Sequence[Rewrite]
    checks: Sequence[Callable[[Program], None]]  # they raise CheckError


# First, because no-ops and in-place forms hide one op from the next. The graph means the same.
CLEAN = Phase(
    "clean",
    [
        no_ops.drop_telemetry,
        transposes.spell_out_transposes,
        sizes.simplify_sizes,
        in_place.make_out_of_place,
        no_ops.drop_identities,
        no_ops.hoist_size_queries,
        frames.pad_for_joined_zeros,
        frames.pad_for_repeated_frames,
        repeats.join_repeated_channels,
        seen_tensors.mark_seen_tensors,  # once each tensor has its final readers
        no_ops.drop_unused_slices,
        no_ops.split_into_slices,
        no_ops.drop_single_pieces,
        no_ops.share_repeats,
        no_ops.drop_copies,
        frames.copy_kept_frames,
    ],
    [checks.seen_tensors_are_marked],
)

# Turns each spelling of a norm into one node, so that the later phases know only that node.
FIND = Phase(
    "find",
    [group_norms.use_our_kernel, rms_norms.use_rms_kernel],
    [checks.seen_tensors_are_marked, checks.norms_fit_their_formula],
)

# Moves neighbours into that node, in the formula's order. It comes before layouts, because what is
# absorbed no longer stands between a norm and its convolution.
ABSORB = Phase(
    "absorb",
    [
        no_ops.drop_idle_contiguous,
        no_ops.skip_contiguous_frames,
        casts.read_before_widening,
        epilogues.absorb_epilogues,
        chunks.join_chunked_norms,
        epilogues.absorb_slopes,
        missing_activations.explain_missing_activations,
        coarse_terms.keep_terms_coarse,
        padding.pad_in_convolutions,  # which is free, so the norm gets only what is left
        padding.skip_zero_frames,
        padding.find_single_frames,
        upsampling.fold_upsampling,
        upsampling.fold_upsampling_of_frames,
        upsampling.spread_by_products,
        padding.pad_in_norms,
        casts.write_what_autocast_reads,  # once convolutions read the norm directly
        biases.move_biases_past_views,
        residuals.choose_sums,  # before biases, which then go to the norm that takes the sum
        biases.defer_biases,
    ],
    [checks.seen_tensors_are_marked, checks.norms_fit_their_formula],
)

# Chooses channels-last regions, and restores stock's strides wherever they could show. So it comes
# after every rewrite that may change strides.
LAY_OUT = Phase(
    "lay out",
    [conversion.choose_layouts, shuffles.shuffle_in_one_copy, shuffles.speed_up_transposes],
    [checks.seen_tensors_are_marked, checks.only_tested_ops_see_other_layouts],
)

# Chooses the ops that run. It comes after layouts, since the choice depends on them, and since the
# earlier phases know only ordinary sums and convolutions.
LOWER = Phase(
    "lower",
    [
        convolutions.fork_for_autocast,
        convolutions.multiply_pointwise,
        merged_sums.merge_sums,
        joins.sum_into_joins,
        joins.add_gradients_in_norms,
        leftover_sums.add_in_one_pass,  # those that no norm has taken
        embeddings.project_embeddings_together,  # once each norm has its final term
        kept_frames.keep_frames_in_norms,
        chains.chain_convolutions,  # once all that they can take is one norm or one sum
        convolutions.choose_folding_in_each_call,
        convolutions.convolve_frames_as_images,
        convolutions.lay_out_large_weights,
        attention.multiply_wide_attention,
    ],
    [checks.norms_fit_their_formula, checks.only_tested_ops_see_other_layouts],
)

# Undoes what the other phases changed about backward. So it needs to see their final graph.
PROTECT = Phase(
    "protect",
    [
        gradients.copy_what_may_change,
        seen_tensors.unmark_seen_tensors,
        gradients.activate_in_place_again,
        gradients.mend_weight_gradients,
        gradients.separate_gradients,
        gradients.batch_parameter_ops,
    ],
    [
        checks.norms_fit_their_formula,
        checks.only_tested_ops_see_other_layouts,
        checks.backward_is_as_in_stock,
    ],
)

PHASES = CLEAN, FIND, ABSORB, LAY_OUT, LOWER, PROTECT


# Strips choose their own layouts and kernels, and need each norm's input as a tensor of its own.
FOR_STRIPS = (
    CLEAN,
    FIND,
    Phase(
        "for strips",
        [
            no_ops.drop_idle_contiguous,
            epilogues.absorb_epilogues,
            chunks.join_chunked_norms,
            padding.pad_in_convolutions,
            padding.skip_zero_frames,
            upsampling.fold_upsampling,
            upsampling.fold_upsampling_of_frames,
            attention.multiply_wide_attention,
        ],
        [],
    ),
)


def run(phases: Sequence[Phase], program: Program, is_checked: bool) -> None:
    for phase in phases:
        for rewrite in phase.rewrites:
            rewrite(program)
            program.refresh()
        for check in (checks.graph_is_well_formed, *phase.checks) if is_checked else ():
            try:
                check(program)
            except checks.CheckError as error:
                raise checks.CheckError(f"after the phase {phase.name!r}, {error}") from None
