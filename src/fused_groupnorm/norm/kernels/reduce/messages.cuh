// The two ways in which a block passes a value to the other blocks of its team.
#pragma once

#include "base/parameters.cuh"
#include "common/shuffle.cuh"
#include "common/vector.cuh"

// Sends a value within a cluster. `target` and `mailbox` are addresses in this block, and are
// mapped to the same offsets in block `rank`.
template <class T>
FG_DEVICE void send(u32 rank, T* target, const T& value, u64* mailbox) {
  const auto bits = bit_cast<Bits<sizeof(T)>>(value);
#pragma unroll
  for (u32 i = 0; i < sizeof(T) / 4; ++i)
    send_to_block(rank, reinterpret_cast<u32*>(target) + i, bits.word[i], mailbox);
}

// Passes values through slots in scratch memory. A slot is clear while its bits are all ones, and
// readers poll it until it is not. That takes two fewer trips to L2 than a separate counter would.
//
// Scratch memory starts with arbitrary contents. In a cooperative launch, the constructor clears
// the block's share and arrives at the driver's grid barrier, while the input is still loading. The
// lagged kernel uses only the static methods, and has a helper kernel clear its slots.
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

  // Waits until every block has cleared its share. Only the first warp waits, so the block must
  // also pass a barrier before it posts or reads.
  FG_DEVICE void await_cleared() const {
    if (thread_index() >= kWarpSize) return;
    poll_as_warp([&] {
      return ((poll_and_acquire(grid_barrier_word()) ^ on_arrival) & kTopBit) ||
             thread_index() != 0;
    });
  }

  // Writes a value to a slot. A word of all ones would look clear, so it is lowered by one. Such a
  // word is either part of a NaN, which stays a NaN, or the low half of a double, which moves
  // 1 ulp.
  template <class T>
  FG_DEVICE static void post(T* target, const T& value) {
    store_partial(target,
                  word_by_word(value, [](u32 word) { return smaller<u32>(word, kEmpty - 1); }));
  }

  template <class T>
  FG_DEVICE static void clear(T* target) {
    store_partial(target, word_by_word(T{}, [](u32) { return u32(kEmpty); }));
  }

  // Clears a slot that every reader has finished with. The first fence orders the store after the
  // reads that told the caller so, and the second orders it before this block's next post.
  template <class T>
  FG_DEVICE static void clear_for_reuse(T* target) {
    fence_device();
    clear(target);
    fence_device();
  }

  // A wide store may arrive in pieces, so every word is checked.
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
