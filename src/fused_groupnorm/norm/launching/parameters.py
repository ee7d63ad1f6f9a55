"""The run-time parameters of the norm's kernels, and the library that gives them to the JIT.

planner/plan.py defines the words used here.
"""

from pathlib import Path

from ...jit.divisor import Divisor
from ...jit.library import Library
from ...jit.structs import BYTES, DOUBLE, I64, READ, U32, WRITTEN, Struct
from ..planner import constants
from ..spec.operands import FAMILIES, SMALL_NAMES, TERMS

STREAMS = "residual", "full_scale", "full_shift"
PER_SAMPLE_TERMS = tuple(term for term in TERMS if term != "slope")

# One group set of one sample, or the distance from one such task to another.
Task = Struct("Task", sample=I64, group_set=U32)

# Where one family's rows of channel sums lie, and which blocks of ``sum_rows`` add them up.
RowLayout = Struct(
    "RowLayout",
    offset=I64,  # into scratch memory; -1 if a gradient has one row, which is written directly
    per_sample=U32,  # whether each sample has gradients of its own
    columns=U32,  # channels per block
    first_block=U32,
    blocks=U32,
)

Margins = Struct("Margins", before=U32, after=U32)

# How the output is padded.
Padding = Struct(
    "Padding",
    width=Divisor,  # these three are the input's
    height=Divisor,
    depth=U32,
    width_margins=Margins,
    height_margins=Margins,
    depth_margins=Margins,
    spatial=U32,  # with the margins
    channel_shift=U32,  # the channels are an odd number, shifted left by this
    channel_inverse=U32,  # of that odd number, modulo 2^32
    # If only the depth is padded, the positions that the border does not copy, and their offset.
    first_inner=U32,
    inner_positions=U32,
    inner_shift=U32,
)

# What follows from the shapes and the plan, and so is packed only once.
# The order matters. A kernel waits for each 64-byte line of its parameters when it first reads it,
# which costs a small kernel 2 to 5%. So what the register kernel reads comes first.
Geometry = Struct(
    "Geometry",
    spatial=I64,
    step_stride=I64,  # elements from one of a thread's vectors to its next
    group_sets=Divisor,
    # The threads of one column or, in channels-last, the columns of one position.
    adjacent_threads=Divisor,
    channels=U32,
    set_channels=U32,
    columns=U32,
    column_threads=U32,
    base_steps=U32,  # that every thread takes
    longer_threads=U32,  # how many of a column's first threads take one step more
    team_blocks=Divisor,
    row_parts=Divisor,
    group_size=DOUBLE,
    prefetch_steps=U32,
    inbox_offset=U32,  # this and the other two offsets are into shared memory
    groups=U32,
    set_groups=U32,
    group_channels=Divisor,  # counts only those that lie side by side
    rotation_mask=U32,  # the most vectors by which a row's threads are rotated onto cache lines
    inverse_group_size=DOUBLE,
    table_offset=U32,
    table_rows=U32,
    row_blocks=U32,  # of ``sum_rows``, for all families
    slot_words=U32,  # of scratch memory, for each block to clear
    **{f"{family}_rows": RowLayout for family in FAMILIES},
    **{
        f"{term}_stride": I64 for term in PER_SAMPLE_TERMS
    },  # in elements, from one sample to the next
    samples=I64,
    prefetch_distance=Task,
    round_distance=Task,
    prefetch_first=U32,  # the first step of a later task that is prefetched
    chunks=U32,
    ring_chunks=U32,
    ring_steps=U32,
    chunks_ahead=U32,
    group_entries=U32,  # in the table
    totals_offset=U32,
    evicts_output_first=U32,
    reuses_slots=U32,
    stagger_cycles=U32,  # between the starts of two teams
    lag=U32,  # in tickets
    packed_rows=U32,
    operand_channels=Divisor,  # fewer than `channels` if rows are packed
    padding=Padding,
)

# What may change from one call to the next. The address of an absent tensor is null.
# The fields that a plain forward reads lie in one 64-byte line.
Tensors = Struct(
    "Tensors",
    negative_slope=DOUBLE,
    eps=DOUBLE,
    output=WRITTEN,
    statistics=WRITTEN,  # forward writes them if the address is given, and backward reads them
    scratch=BYTES,
    **dict.fromkeys(("input", *SMALL_NAMES), READ),
    grad_output=READ,
    **{f"grad_{name}": WRITTEN for name in ("input", *SMALL_NAMES)},
    totals=WRITTEN,  # [shards, samples, groups] partial results that leave or enter the call
    shards=I64,
    **dict.fromkeys(STREAMS, READ),
    sum=WRITTEN,  # of the input, the residual and add
    grad_sum=READ,
    **{f"grad_{name}": WRITTEN for name in STREAMS},
    kept=WRITTEN,  # a second copy of the last positions of a padded, channels-last output
    kept_positions=U32,
)

Parameters = Struct("Parameters", geometry=Geometry, tensors=Tensors)

LIBRARY = Library(
    Path(__file__).parents[1] / "kernels",
    Parameters,
    {name: value for name, value in vars(constants).items() if name.isupper()},
)
