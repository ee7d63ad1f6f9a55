// A 3 x 3 convolution, with any number of taps in time, that has the norms on both sides inside it.
//
// A block stays on its SM and takes many tiles. Its warps have four roles, joined by queues:
//
//   load_weights ----> weights --+
//                                +--> multiply_tiles --> results --> Storer
//   InputLoader -----> inputs ---+
#pragma once

#include "load.cuh"
#include "multiply.cuh"
#include "store.cuh"

template <class V>
FG_DEVICE void convolution_kernel(const Parameters& parameters) {
  static_assert(sizeof(Shared<V>) == V::kSharedBytes);
  constexpr u32 kFirstStoring = kMultiplyingWarps + V::kLoadingWarps;
  constexpr u32 kLastWarp = kFirstStoring + V::kStoringWarps;
  static_assert(kLastWarp + 1 == kBlockThreads / kWarpSize);
  constexpr u32 kEvenShare = 128;  // registers

  auto& shared = *reinterpret_cast<Shared<V>*>(shared_memory());
  // The shuffle tells the compiler that this is the same in all lanes.
  const u32 warp = shuffle_word_from(thread_index() / kWarpSize, 0);
  if (thread_index() == 0) {
    shared.input_queue.open(V::kLoadingWarps, kMultiplyingWarps);
    shared.weight_queue.open(1, kMultiplyingWarps);
    shared.result_queue.open(kMultiplyingWarps, V::kStoringWarps);
    publish_shared_writes();
  }
  sync_block();
  wait_for_previous_kernel();
  let_dependent_kernel_start();

  if (warp < kMultiplyingWarps) {
    if constexpr (V::kRegisters > kEvenShare) take_registers<V::kRegisters>();
    multiply_tiles<V>(parameters.geometry, shared, warp);
  } else {
    if constexpr (V::kRegisters > kEvenShare) give_up_registers<2 * kEvenShare - V::kRegisters>();
    if (warp < kFirstStoring) {
      InputLoader<V>(parameters, shared, thread_index() - kMultiplyingWarps * kWarpSize).run();
    } else if (warp < kLastWarp) {
      Storer<V>(parameters, shared, warp - kFirstStoring).run();
    } else if (thread_index() % kWarpSize == 0) {
      load_weights<V>(parameters, shared);
    }
  }
}
