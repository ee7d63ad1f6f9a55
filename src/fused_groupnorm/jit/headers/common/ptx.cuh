// Every intrinsic and every access to global memory is in this file, so that the tests' simulator
// can replace it. Add any new function to tests/support/simt/ptx.cuh too.
#pragma once

#include "common/types.cuh"

// Declares a kernel. The last arguments are its launch bounds: the most threads per block and,
// optionally, the fewest blocks per SM.
#define FG_KERNEL(name, Parameters, ...) \
  extern "C" __global__ void __launch_bounds__(__VA_ARGS__) name(const Parameters parameters)

// ---- Threads

FG_DEVICE u32 thread_index() { return threadIdx.x; }
FG_DEVICE u32 block_index() { return blockIdx.x; }
FG_DEVICE u32 block_threads() { return blockDim.x; }
FG_DEVICE u32 grid_blocks() { return gridDim.x; }
FG_DEVICE void sync_block() { __syncthreads(); }
FG_DEVICE void sync_warp() { __syncwarp(); }
FG_DEVICE u32 shuffle_word_down(u32 word, u32 distance) {
  return __shfl_down_sync(0xffffffffu, word, distance);
}
FG_DEVICE u32 shuffle_word_xor(u32 word, u32 mask) {
  return __shfl_xor_sync(0xffffffffu, word, mask);
}
FG_DEVICE u32 shuffle_word_from(u32 word, u32 lane) { return __shfl_sync(0xffffffffu, word, lane); }
FG_DEVICE bool all_in_warp(bool condition) { return __all_sync(0xffffffffu, condition); }

FG_DEVICE void idle_for(u32 cycles) {
  const i64 start = clock64();
  while (clock64() - start < cycles) {
  }
}

FG_DEVICE char* shared_memory() {
  extern __shared__ __align__(16) char dynamic_shared_memory[];
  return dynamic_shared_memory;
}

FG_DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// ---- Arithmetic

FG_DEVICE u32 multiply_high(u32 a, u32 b) { return __umulhi(a, b); }
FG_DEVICE int leading_zeros(u32 value) { return __clz(value); }

// The approximate float forms are within 2 ulp, and keep 16-bit kernels from being bound by
// instruction issue.
FG_DEVICE float reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}
FG_DEVICE float exp_of_negative(float value) {
  value *= -1.4426950408889634f;
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}
FG_DEVICE float inverse_sqrt(float value) { return rsqrtf(value); }
FG_DEVICE float error_function(float value) { return erff(value); }
FG_DEVICE double reciprocal(double value) { return 1.0 / value; }
FG_DEVICE double exp_of_negative(double value) { return exp(-value); }
FG_DEVICE double inverse_sqrt(double value) { return rsqrt(value); }
FG_DEVICE double error_function(double value) { return erf(value); }

// Makes the compiler forget where a value came from and what it has derived from it. This emits no
// instruction, and is used to control what stays in registers.
FG_DEVICE void make_opaque(u32& word) { asm volatile("" : "+r"(word)); }
FG_DEVICE void make_opaque(u16& word) { asm volatile("" : "+h"(word)); }
template <class T>
FG_DEVICE void make_opaque(T*& pointer) {
  asm volatile("" : "+l"(pointer));
}

FG_DEVICE float half_to_float(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

FG_DEVICE u32 round_to_halves(float low, float high) {
  u32 pair;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
#else
  asm("{ .reg .b16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h}; }"
      : "=r"(pair)
      : "f"(low), "f"(high));
#endif
  return pair;
}

FG_DEVICE u32 round_to_bfloats(float low, float high) {
#if __CUDA_ARCH__ >= 800
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
#else
  const auto to_nearest_even = [](float value) {
    const u32 bits = __float_as_uint(value);
    return value != value ? 0x7fffu : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
  };
  return to_nearest_even(low) | to_nearest_even(high) << 16;
#endif
}

// ---- Global memory

// The loads are volatile, so that the compiler does not move an early load down to its first use,
// which would expose its latency.
#define FG_LOAD(instruction)                                                                    \
  Bits<kBytes> bits;                                                                            \
  auto& w = bits.word;                                                                          \
  if constexpr (kBytes == 2) {                                                                  \
    asm volatile(instruction ".b16 %0, [%1];" : "=h"(w[0]) : "l"(source));                      \
  } else if constexpr (kBytes == 4) {                                                           \
    asm volatile(instruction ".b32 %0, [%1];" : "=r"(w[0]) : "l"(source));                      \
  } else if constexpr (kBytes == 8) {                                                           \
    asm volatile(instruction ".v2.b32 {%0, %1}, [%2];" : "=r"(w[0]), "=r"(w[1]) : "l"(source)); \
  } else {                                                                                      \
    _Pragma("unroll") for (int i = 0; i < kBytes / 4; i += 4) {                                 \
      asm volatile(instruction ".v4.b32 {%0, %1, %2, %3}, [%4];"                                \
                   : "=r"(w[i]), "=r"(w[i + 1]), "=r"(w[i + 2]), "=r"(w[i + 3])                 \
                   : "l"(static_cast<const u32*>(source) + i));                                 \
    }                                                                                           \
  }                                                                                             \
  return bits

// Loads data that nothing writes while the kernel runs.
template <int kBytes>
FG_DEVICE Bits<kBytes> load_constant(const void* source) {
  FG_LOAD("ld.global.nc");
}

// Loads data that another block wrote. It bypasses L1, which is not coherent.
template <int kBytes>
FG_DEVICE Bits<kBytes> load_coherent(const void* source) {
  FG_LOAD("ld.relaxed.gpu.global");
}
#undef FG_LOAD

#define FG_STORE(instruction)                                                                \
  auto& w = bits.word;                                                                       \
  if constexpr (kBytes == 2) {                                                               \
    asm volatile(instruction ".b16 [%0], %1;" ::"l"(target), "h"(w[0]));                     \
  } else if constexpr (kBytes == 4) {                                                        \
    asm volatile(instruction ".b32 [%0], %1;" ::"l"(target), "r"(w[0]));                     \
  } else if constexpr (kBytes == 8) {                                                        \
    asm volatile(instruction ".v2.b32 [%0], {%1, %2};" ::"l"(target), "r"(w[0]), "r"(w[1])); \
  } else {                                                                                   \
    _Pragma("unroll") for (int i = 0; i < kBytes / 4; i += 4) {                              \
      asm volatile(instruction                                                               \
                   ".v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(static_cast<u32*>(target) + i),   \
                   "r"(w[i]), "r"(w[i + 1]), "r"(w[i + 2]), "r"(w[i + 3]));                  \
    }                                                                                        \
  }

template <int kBytes>
FG_DEVICE void store(void* target, const Bits<kBytes>& bits) {
  FG_STORE("st.global");
}

// Stores data that another block may be polling.
template <int kBytes>
FG_DEVICE void store_coherent(void* target, const Bits<kBytes>& bits) {
  FG_STORE("st.relaxed.gpu.global");
}

// Marks the line as the first to leave L2.
template <int kBytes>
FG_DEVICE void store_streaming(void* target, const Bits<kBytes>& bits) {
  FG_STORE("st.global.cs");
}
#undef FG_STORE

FG_DEVICE void prefetch_to_l2(const void* source) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(source));
}

// ---- Copies from global to shared memory that bypass registers. Each thread waits for its own.

template <int kBytes>
constexpr bool kCanCopyAsync = __CUDA_ARCH__ >= 800 && kBytes >= 4;

// Returns the same address, passed through a shuffle so that the assembler cannot see how it was
// computed. copy_async says why. The whole warp must call it.
template <class T>
FG_DEVICE T* hidden_shared_address(T* pointer) {
  const u32 address = shuffle_word_from(shared_address(pointer), thread_index() % kWarpSize);
  return static_cast<T*>(__cvta_shared_to_generic(address));
}

// Starts a copy. kIsLastRead marks the line as the first to leave L2. The target must then be a
// hidden_shared_address plus a constant: if the address can be split into a per-thread and a
// per-warp part, assemblers before CUDA 13.4 emit an illegal instruction.
template <bool kIsLastRead, int kBytes>
FG_DEVICE void copy_async(Bits<kBytes>* target, const void* source) {
  if constexpr (kBytes == 16 && kIsLastRead) {
    u64 policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(
                     shared_address(target)),
                 "l"(source), "l"(policy)
                 : "memory");
  } else if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(target)),
                 "l"(source)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(shared_address(target)),
                 "l"(source), "n"(kBytes)
                 : "memory");
  }
}

FG_DEVICE void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Returns once all but the newest kPending commits have landed.
template <int kPending>
FG_DEVICE void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
}

// ---- Between the blocks of a grid

// Returns the counter's previous value, as add_and_release does.
FG_DEVICE u32 increment(u32* counter) { return atomicAdd(counter, 1u); }

FG_DEVICE u32 add_and_release(u32* counter, u32 amount) {
  u32 before;
  asm volatile("atom.release.gpu.global.add.u32 %0, [%1], %2;"
               : "=r"(before)
               : "l"(counter), "r"(amount)
               : "memory");
  return before;
}

FG_DEVICE u32 poll_and_acquire(const u32* counter) {
  u32 value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}

FG_DEVICE void fence_device() { __threadfence(); }

// Does nothing on a GPU. The simulator uses it to see each iteration of poll_as_warp.
FG_DEVICE void spin() {}

// The driver gives each cooperative launch a barrier word whose low 31 bits are zero, and the
// kernel must leave them zero. Its location is part of the driver's ABI, since every binary that
// calls grid.sync() has it compiled in. Using it saves a memset before the kernel.
FG_DEVICE u32* grid_barrier_word() {
  u32 high, low;
  asm("mov.u32 %0, %%envreg1; mov.u32 %1, %%envreg2;" : "=r"(high), "=r"(low));
  if ((high | low) == 0) __trap();
  return reinterpret_cast<u32*>(u64(high) << 32 | low) + 1;
}

// ---- Between the blocks of a cluster (sm_90 and up)

// A mailbox is an mbarrier that completes once `bytes` have been sent to this block.
FG_DEVICE void open_mailbox(u64* mailbox, u32 bytes) {
  asm volatile(
      "mbarrier.init.shared::cta.b64 [%0], 1;"
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
      "fence.mbarrier_init.release.cluster;" ::"r"(shared_address(mailbox)),
      "r"(bytes)
      : "memory");
}

FG_DEVICE void arrive_at_cluster() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
FG_DEVICE void wait_for_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// Writes a word into the shared memory of block `rank`, and counts it in that block's mailbox.
// `target` and `mailbox` are addresses in this block, and are mapped to the same offsets there.
FG_DEVICE void send_to_block(u32 rank, u32* target, u32 word, u64* mailbox) {
  asm volatile(
      "{ .reg .b32 t, m;"
      "mapa.shared::cluster.u32 t, %0, %2;"
      "mapa.shared::cluster.u32 m, %1, %2;"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [t], %3, [m]; }" ::"r"(
          shared_address(target)),
      "r"(shared_address(mailbox)), "r"(rank), "r"(word)
      : "memory");
}

// Returns once all the expected bytes have arrived. The whole warp must call it.
FG_DEVICE void wait_for_mailbox(u64* mailbox) {
  u32 complete;
  do {
    asm volatile(
        "{ .reg .pred p;"
        "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%1], 0;"
        "selp.u32 %0, 1, 0, p; }"
        : "=r"(complete)
        : "r"(shared_address(mailbox))
        : "memory");
  } while (!all_in_warp(complete));  // the lanes leave together: see poll_as_warp
}

// ---- Between kernels. A dependent launch may start early, and must wait here for its data.

FG_DEVICE void let_dependent_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

FG_DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
