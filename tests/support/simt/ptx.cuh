// Stands in for kernels/common/ptx.cuh, so that g++ can compile the kernels for machine.cpp to run.
#pragma once

#define FG_DEVICE inline

// These are declared here because their headers would take g++ twice as long as a kernel does.
extern "C" {
float expf(float), erff(float);
double exp(double), erf(double), sqrt(double);
}
#define memcpy __builtin_memcpy

#include "common/types.cuh"
#include "machine.h"

#define FG_KERNEL(name, Parameters, max_threads, ...)                                           \
  static void name##_body(const Parameters& parameters);                                        \
  extern "C" const simt::Kernel name = {                                                        \
      [](const void* parameters) { name##_body(*static_cast<const Parameters*>(parameters)); }, \
      max_threads, sizeof(Parameters)};                                                         \
  static void name##_body(const Parameters& parameters)

inline u32 thread_index() { return simt::place.thread; }
inline u32 block_index() { return simt::place.block; }
inline u32 block_threads() { return simt::place.block_threads; }
inline u32 grid_blocks() { return simt::place.grid_blocks; }
inline char* shared_memory() { return simt::place.shared; }
inline void sync_block(int line = __builtin_LINE()) { simt::sync_block(line); }
inline u32 shuffle_word_from(u32 word, u32 lane) { return simt::shuffle(word, lane); }
inline u32 shuffle_word_down(u32 word, u32 distance) {
  return shuffle_word_from(word, thread_index() % kWarpSize + distance);
}
inline u32 shuffle_word_xor(u32 word, u32 mask) {
  return shuffle_word_from(word, thread_index() % kWarpSize ^ mask);
}
inline void sync_warp() { shuffle_word_from(0, 0); }
inline bool all_in_warp(bool condition) {
  for (u32 mask = 1; mask < kWarpSize; mask *= 2) condition &= shuffle_word_xor(condition, mask);
  return condition;
}

inline u32 multiply_high(u32 a, u32 b) { return u64(a) * b >> 32; }
inline int leading_zeros(u32 value) { return value ? __builtin_clz(value) : 32; }
inline float reciprocal(float value) { return 1 / value; }
inline float exp_of_negative(float value) { return expf(-value); }
inline float inverse_sqrt(float value) { return float(1 / sqrt(double(value))); }
inline float error_function(float value) { return erff(value); }
inline double reciprocal(double value) { return 1 / value; }
inline double exp_of_negative(double value) { return exp(-value); }
inline double inverse_sqrt(double value) { return 1 / sqrt(value); }
inline double error_function(double value) { return erf(value); }
template <class Word>
void make_opaque(Word&) {}

inline float half_to_float(u16 bits) { return simt::half_to_float(bits); }
inline u32 round_to_halves(float low, float high) {
  return simt::round_to_half(low) | u32(simt::round_to_half(high)) << 16;
}
inline u32 round_to_bfloats(float low, float high) {
  return simt::round_to_bfloat(low) | u32(simt::round_to_bfloat(high)) << 16;
}

template <int kBytes>
Bits<kBytes> load_constant(const void* source) {
  Bits<kBytes> bits;
  simt::load(&bits, source, kBytes);
  return bits;
}
template <int kBytes>
Bits<kBytes> load_coherent(const void* source) {
  return load_constant<kBytes>(source);
}
template <int kBytes>
void store(void* target, const Bits<kBytes>& bits) {
  simt::store(target, &bits, kBytes);
}
template <int kBytes>
void store_coherent(void* target, const Bits<kBytes>& bits) {
  store(target, bits);
  simt::wake_spinners();
}
template <int kBytes>
void store_streaming(void* target, const Bits<kBytes>& bits) {
  store(target, bits);
}
inline void prefetch_to_l2(const void* source) { load_constant<2>(source); }

template <int kBytes>
constexpr bool kCanCopyAsync = SIMT_ASYNC_COPIES && kBytes >= 4;
template <bool kIsLastRead, int kBytes>
void copy_async(Bits<kBytes>* target, const void* source) {
  simt::copy_async(target, source, kBytes);
}
template <class T>
T* hidden_shared_address(T* pointer) {
  shuffle_word_from(0, 0);  // faults unless the warp is whole
  return pointer;
}
inline void commit_copies() { simt::commit_copies(); }
template <int kPending>
void wait_for_copies() {
  simt::wait_for_copies(kPending);
}

using simt::add_and_release;
using simt::arrive_at_cluster;
using simt::grid_barrier_word;
using simt::open_mailbox;
using simt::send_to_block;
using simt::spin;
using simt::wait_for_cluster;
using simt::wait_for_mailbox;

inline u32 increment(u32* counter) { return add_and_release(counter, 1); }
inline u32 poll_and_acquire(const u32* counter) { return load_coherent<4>(counter).word[0]; }
inline void fence_device() {}
inline void idle_for(u32) {}
inline void let_dependent_kernel_start() {}
inline void wait_for_previous_kernel() {}
