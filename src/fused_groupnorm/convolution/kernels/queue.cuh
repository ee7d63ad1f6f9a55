// A queue of slots in shared memory, which some warps fill and others empty, in order.
#pragma once

#include "hopper.cuh"

// A warp's place in a queue.
template <u32 kSlots>
struct Cursor {
  u32 slot = 0, lap = 0;

  FG_DEVICE void advance() {
    if (++slot == kSlots) slot = 0, lap ^= 1;
  }
};

template <u32 kSlots>
struct Queue {
  u64 filled[kSlots], emptied[kSlots];

  FG_DEVICE void open(u32 fillers, u32 emptying_warps) {
    for (u32 slot = 0; slot < kSlots; ++slot) {
      open_barrier(&filled[slot], fillers);
      open_barrier(&emptied[slot], emptying_warps);
    }
  }

  FG_DEVICE void wait_until_empty(Cursor<kSlots> at) {
    wait_for_phase(&emptied[at.slot], at.lap ^ 1);
  }
  FG_DEVICE void wait_until_full(Cursor<kSlots> at) { wait_for_phase(&filled[at.slot], at.lap); }

  // The whole warp calls these, once all its lanes are done with the slot.
  FG_DEVICE void mark_full(u32 slot) { arrive_as_warp(&filled[slot]); }
  FG_DEVICE void mark_empty(u32 slot) { arrive_as_warp(&emptied[slot]); }

 private:
  FG_DEVICE static void arrive_as_warp(u64* barrier) {
    sync_warp();
    if (thread_index() % kWarpSize == 0) arrive(barrier);
  }
};
