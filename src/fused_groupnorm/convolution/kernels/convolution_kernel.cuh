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

template <u32 kCount>
FG_DEVICE void set_registers() {
  if constexpr (kCount > kEvenRegisters) take_registers<kCount>();
  if constexpr (kCount < kEvenRegisters) give_up_registers<kCount>();
}

// Runs the roles of warps kFirst to kFirst + 3, which are one warpgroup.
template <class V, u32 kFirst>
FG_DEVICE void help(const Parameters& parameters, Shared<V>& shared, u32 warp) {
  constexpr u32 kWeightWarp = kMultiplyingWarps + V::kLoadingWarps, kLast = kFirst + 3;
  if (kFirst < kWeightWarp && warp < kWeightWarp) {
    InputLoader<V>(parameters, shared, thread_index() - kMultiplyingWarps * kWarpSize).run();
  } else if (kLast > kWeightWarp && warp > kWeightWarp) {
    Storer<V>(parameters, shared, warp - kWeightWarp - 1).run();
  } else if (kFirst <= kWeightWarp && kWeightWarp <= kLast && thread_index() % kWarpSize == 0) {
    load_weights<V>(parameters, shared);
  }
}

template <class V>
FG_DEVICE void convolution_kernel(const Parameters& parameters) {
  static_assert(sizeof(Shared<V>) == V::kSharedBytes);
  auto& shared = *reinterpret_cast<Shared<V>*>(aligned_shared_memory());
  // The shuffle tells the compiler that this is the same in all lanes.
  const u32 warp = shuffle_word_from(thread_index() / kWarpSize, 0);
  if (thread_index() == 0) {
    // Where the input is only copied, each thread's copies arrive by themselves.
    const u32 fillers = V::kLoadingWarps * (kPresent<typename V::LoadActivation> ? 1 : kWarpSize);
    shared.input_queue.open(fillers, kMultiplyingWarps);
    shared.weight_queue.open(1, kMultiplyingWarps);
    shared.result_queue.open(kMultiplyingWarps, V::kStoringWarps);
    publish_shared_writes();
  }
  sync_block();
  wait_for_previous_kernel();
  let_dependent_kernel_start();

  if (warp < kMultiplyingWarps) {
    set_registers<V::kMultiplyingRegisters>();
    multiply_tiles<V>(parameters.geometry, shared, warp);
  } else if (warp < kMultiplyingWarps + 4) {
    set_registers<V::kLoadingRegisters>();
    help<V, kMultiplyingWarps>(parameters, shared, warp);
  } else {
    set_registers<V::kStoringRegisters>();
    help<V, kMultiplyingWarps + 4>(parameters, shared, warp);
  }
}
