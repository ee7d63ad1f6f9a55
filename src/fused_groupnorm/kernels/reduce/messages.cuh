// How a block passes a value to the others of its team.
#pragma once

#include "common/parameters.cuh"
#include "common/shuffle.cuh"
#include "common/vector.cuh"

// In a cluster. `target` and `mailbox` stand for the same addresses in block `rank`.
template <class T>
FG_DEVICE void send(u32 rank, T* target, const T& value, u64* mailbox) {
  const auto bits = bit_cast<Bits<sizeof(T)>>(value);
#pragma unroll
  for (u32 i = 0; i < sizeof(T) / 4; ++i)
    send_to_block(rank, reinterpret_cast<u32*>(target) + i, bits.word[i], mailbox);
}

// Through scratch memory. A value is its own signal: readers poll until it is no longer clear,
// which saves two trips to L2 against a counter. Scratch arrives dirty, so the blocks of a
// cooperative launch first clear it and meet at the driver's barrier, while their input is on its
// way.
class GlobalPartials {
 public:
  FG_DEVICE explicit GlobalPartials(const Parameters& parameters) {
    if (thread_index() >= kWarpSize) return;
    const u32 words = parameters.geometry.slot_words;
    u32* share = reinterpret_cast<u32*>(parameters.tensors.scratch) + i64(block_index()) * words;
#pragma unroll 1
    for (u32 i = thread_index(); i < words; i += kWarpSize) store_partial<u32>(share + i, kEmpty);
    sync_warp();  // the release below then covers the whole share
    if (thread_index() != 0) return;
    // The arrivals add up to 2^31: the last flips the top bit and clears the others.
    const u32 amount = block_index() == 0 ? kTopBit - (grid_blocks() - 1) : 1;
    on_arrival = add_and_release(grid_barrier_word(), amount);
  }

  // The block may post and read after this and a barrier.
  FG_DEVICE void await_cleared() const {
    if (thread_index() >= kWarpSize) return;
    poll_as_warp([&] {
      return ((poll_and_acquire(grid_barrier_word()) ^ on_arrival) & kTopBit) ||
             thread_index() != 0;
    });
  }

  // A word that looks clear is a NaN, and stays one, or the low half of a double, which moves 1
  // ulp.
  template <class T>
  FG_DEVICE static void post(T* target, const T& value) {
    store_partial(target,
                  word_by_word(value, [](u32 word) { return smaller<u32>(word, kEmpty - 1); }));
  }

  template <class T>
  FG_DEVICE static void clear(T* target) {
    store_partial(target, word_by_word(T{}, [](u32) { return u32(kEmpty); }));
  }

  // For a place that all have read. The fences order this after what told the caller so, and before
  // its block's next post.
  template <class T>
  FG_DEVICE static void clear_for_reuse(T* target) {
    fence_device();
    clear(target);
    fence_device();
  }

  // A wide store may arrive in pieces, so every word counts.
  template <class T>
  FG_DEVICE static bool is_posted(const T& value) {
    const auto bits = bit_cast<Bits<sizeof(T)>>(value);
    bool posted = true;
#pragma unroll
    for (const u32 word : bits.word) posted &= word != kEmpty;
    return posted;
  }

 private:
  enum : u32 { kEmpty = 0xffffffffu, kTopBit = 1u << 31 };
  u32 on_arrival = 0;
};
