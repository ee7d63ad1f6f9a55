// The instructions that only sm_90a has. The tests' simulator replaces this file, so add any new
// function to tests/support/simt/hopper.cuh too.
#pragma once

#include "common/ptx.cuh"

// The start of shared memory, aligned for the swizzle.
FG_DEVICE char* aligned_shared_memory() {
  extern __shared__ __align__(512) char swizzled_shared_memory[];
  return swizzled_shared_memory;
}

// ---- Arithmetic

FG_DEVICE float quick_tanh(float value) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(value));
  return value;
}

// Adds two pairs of 16-bit numbers, and rounds the sums.
template <class T>
FG_DEVICE u32 add_pairs(u32 a, u32 b) {
  if constexpr (kSameType<T, Half>) asm("add.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  if constexpr (kSameType<T, BFloat16>) asm("add.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// ---- Barriers in shared memory. One completes a phase each time that all its arrivals are in.

FG_DEVICE void open_barrier(u64* barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)),
               "r"(arrivals)
               : "memory");
}

FG_DEVICE void arrive(u64* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier))
               : "memory");
}

// Returns once the phase of this parity is complete. On a new barrier, parity 1 counts as complete.
FG_DEVICE void wait_for_phase(u64* barrier, u32 parity) {
  asm volatile(
      "{ .reg .pred complete;"
      "again: mbarrier.try_wait.parity.shared::cta.b64 complete, [%0], %1;"
      "@!complete bra again; }" ::"r"(shared_address(barrier)),
      "r"(parity)
      : "memory");
}

// ---- Copies

// Starts a copy by the copy engine. Its landing counts as one arrival at the barrier.
FG_DEVICE void copy_bulk(void* target, const void* source, u32 bytes, u64* barrier) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%3], %2;"
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(target)),
      "l"(source), "r"(bytes), "r"(shared_address(barrier))
      : "memory");
}

// Like copy_async, but it writes zeros and reads nothing unless `is_inside`.
FG_DEVICE void copy_or_clear_async(Bits<16>* target, const void* source, bool is_inside) {
  asm volatile(
      "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(target)),
      "l"(source), "r"(is_inside ? 16 : 0)
      : "memory");
}

// Arrives at the barrier once all this thread's copies have landed. The thread goes on at once.
FG_DEVICE void arrive_after_copies(u64* barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(barrier))
               : "memory");
}

// Shows the tensor cores and the copy engine all writes to shared memory that this thread has seen.
FG_DEVICE void publish_shared_writes() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Stores four 8 x 8 matrices of 16-bit numbers, which the warp holds as it holds a product's sums.
// Lane 8 * i + j gives the address of row j of matrix i.
FG_DEVICE void store_matrices(Bits<16>* row, const Bits<16>& pairs) {
  auto& w = pairs.word;
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
      "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3])
      : "memory");
}

// ---- Registers. All four warps of a warpgroup must ask for the same number.

template <int kCount>
FG_DEVICE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
FG_DEVICE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// ---- Products by a warpgroup

// Describes rows of 16 numbers in shared memory, stored as blocks of 8 rows of 8 numbers. The
// pitches lead to the rows' second halves and to the next 8 rows. They are in vectors of 16 bytes,
// and adding n to the description moves it by n vectors.
FG_DEVICE u64 describe_matrix(const Bits<16>* start, u32 half_pitch, u32 block_pitch) {
  return (shared_address(start) >> 4 & 0x3fff) | half_pitch << 16 | u64(block_pitch) << 32;
}

// The same for rows of four vectors that lie side by side. The vector that would have index i in
// shared memory has index i ^ (i / 8 % 4), so that eight rows meet all banks.
FG_DEVICE u64 describe_swizzled_matrix(const Bits<16>* start, u32 block_pitch) {
  return describe_matrix(start, 1, block_pitch) | u64(2) << 62;
}

#define FG_NAMES_8 "%3,%4,%5,%6,%7,%8,%9,%10"
#define FG_NAMES_16 FG_NAMES_8 ",%11,%12,%13,%14,%15,%16,%17,%18"
#define FG_NAMES_32 FG_NAMES_16 ",%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,%32,%33,%34"
#define FG_NAMES_48 FG_NAMES_32 ",%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50"
#define FG_NAMES_64 FG_NAMES_48 ",%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63,%64,%65,%66"
#define FG_FOUR(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define FG_SIXTEEN(i) FG_FOUR(i), FG_FOUR(i + 4), FG_FOUR(i + 8), FG_FOUR(i + 12)
#define FG_SUMS_8 FG_FOUR(0), FG_FOUR(4)
#define FG_SUMS_16 FG_SIXTEEN(0)
#define FG_SUMS_32 FG_SUMS_16, FG_SIXTEEN(16)
#define FG_SUMS_48 FG_SUMS_32, FG_SIXTEEN(32)
#define FG_SUMS_64 FG_SUMS_48, FG_SIXTEEN(48)
// The inputs are listed as outputs, so that they come first and the sums' numbers are fixed.
#define FG_PRODUCT(columns, count, types)                                                 \
  asm volatile(                                                                           \
      "{ .reg .pred adds; setp.ne.b32 adds, %2, 0;"                                       \
      "wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." types " {" FG_NAMES_##count \
      "}, %0, %1, adds, 1, 1, 0, 0; }"                                                    \
      : "+l"(left), "+l"(right), "+r"(adds), FG_SUMS_##count)
#define FG_PRODUCT_IF(columns, count)                                                         \
  if constexpr (kCount == count && kSameType<T, Half>) FG_PRODUCT(columns, count, "f16.f16"); \
  if constexpr (kCount == count && kSameType<T, BFloat16>) FG_PRODUCT(columns, count, "bf16.bf16")

// Starts the product of 64 rows of `left` with 2 * kCount rows of `right`, and adds it to `sums` or
// overwrites them. sums[4 * i + 2 * j + k] is in row 16 * warp + 8 * j + lane / 4, and in column
// 8 * i + 2 * (lane % 4) + k.
template <class T, int kCount>
FG_DEVICE void multiply_async(float (&sums)[kCount], u64 left, u64 right, u32 adds) {
  static_assert(kCount == 8 || (kCount % 16 == 0 && kCount <= 64));
  FG_PRODUCT_IF(16, 8);
  FG_PRODUCT_IF(32, 16);
  FG_PRODUCT_IF(64, 32);
  FG_PRODUCT_IF(96, 48);
  FG_PRODUCT_IF(128, 64);
}

FG_DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
FG_DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Returns once all but the newest kPending commits are done.
template <int kPending>
FG_DEVICE void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from reading a sum before the wait that precedes this call.
FG_DEVICE void settle(float& sum) { asm volatile("" : "+f"(sum)::"memory"); }
