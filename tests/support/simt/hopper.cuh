// Stands in for convolution/kernels/hopper.cuh, as this folder's ptx.cuh does for its namesake.
#pragma once

#include "common/vector.cuh"

using simt::arrive;
using simt::commit_products;
using simt::copy_bulk;
using simt::open_barrier;
using simt::wait_for_phase;

extern "C" float tanhf(float);

inline char* aligned_shared_memory() { return shared_memory(); }
inline float quick_tanh(float value) { return tanhf(value); }

template <class T>
u32 add_pairs(u32 a, u32 b) {
  const Vector<T, 2> left = {{{a}}}, right = {{{b}}};
  const float sums[] = {left[0] + right[0], left[1] + right[1]};
  return Vector<T, 2>::rounded(sums).bits.word[0];
}

inline void copy_or_clear_async(Bits<16>* target, const void* source, bool is_inside) {
  simt::copy_async(target, is_inside ? source : nullptr, 16);
}
inline void arrive_after_copies(u64* barrier) {
  commit_copies();
  wait_for_copies<0>();
  arrive(barrier);
}
inline void publish_shared_writes() {}

inline void store_matrices(Bits<16>* row, const Bits<16>& pairs) {
  const u32 lane = thread_index() % kWarpSize, own = reinterpret_cast<char*>(row) - shared_memory();
  for (u32 matrix = 0; matrix < 4; ++matrix) {
    char* target = shared_memory() + shuffle_word_from(own, 8 * matrix + lane / 4);
    reinterpret_cast<u32*>(target)[lane % 4] = pairs.word[matrix];
  }
}

template <int kCount>
void give_up_registers() {}
template <int kCount>
void take_registers() {}

inline u64 describe_matrix(const Bits<16>* start, u32 half_pitch, u32 block_pitch) {
  const u32 vectors = start - reinterpret_cast<Bits<16>*>(shared_memory());
  return vectors | half_pitch << 16 | u64(block_pitch) << 32;
}

inline u64 describe_swizzled_matrix(const Bits<16>* start, u32 block_pitch) {
  return describe_matrix(start, 1, block_pitch) | u64(2) << 62;
}

template <class T, int kCount>
void multiply_async(float (&sums)[kCount], u64 left, u64 right, u32 adds) {
  simt::multiply_async({sums, kCount, left, right, adds != 0, kSameType<T, Half>});
}
inline void begin_products() {}
template <int kPending>
void wait_for_products() {
  simt::wait_for_products(kPending);
  sync_warp();
}
inline void settle(float&) {}
