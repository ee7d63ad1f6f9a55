"""Numbers on which the planner and the kernels must agree.

The kernels get each one as a C++ constant: ``VECTOR_BYTES`` is ``kVectorBytes`` there.
"""

VECTOR_BYTES = 16  # the widest load or store
BANK_LINE_BYTES = 128  # one word in each bank of shared memory

# How many numbers describe one group, in each struct of kernels/base/moments.cuh.
MOMENTS_NUMBERS = 4
STATISTICS_NUMBERS = 3
SUMS_NUMBERS = 2

# How many times a kernel may sum a fragment that it holds in registers. Each attempt has memory of
# its own, so that none needs a second barrier.
MOST_ATTEMPTS = 3
# The ring kernel's grid strategy cycles through this many sets of slots when it reuses them.
REUSED_SLOT_SETS = 3
# The lagged kernel merges each group's partials in this many parts, to keep a whole block busy.
LAGGED_MERGE_PARTS = 8
# The lagged kernel's ticket counter has the first cache line of scratch memory to itself.
TICKET_COUNTER_BYTES = 128
# Shared memory for a cluster's mailboxes, which lie just before the inbox.
MAILBOX_BYTES = 32

# The block size of the helper kernels, which clear scratch memory or add up partial results.
SMALL_KERNEL_THREADS = 256
# How many rows a thread of ``sum_rows`` loads at once. Each batch is summed separately, which also
# limits rounding drift.
ROW_BATCH = 8
