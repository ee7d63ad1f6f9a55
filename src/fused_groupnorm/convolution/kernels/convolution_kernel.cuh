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

  // The warp after the loading ones streams the weights. It may be in either warpgroup.
  constexpr u32 kWeightWarp = kMultiplyingWarps + V::kLoadingWarps;
  constexpr u32 kLastGroup = kMultiplyingWarps + 4;
  const bool is_leader = thread_index() % kWarpSize == 0;
  if (warp < kMultiplyingWarps) {
    set_registers<V::kMultiplyingRegisters>();
    multiply_tiles<V>(parameters.geometry, shared, warp);
  } else if (warp < kLastGroup) {
    set_registers<V::kLoadingRegisters>();
    if (kWeightWarp >= kLastGroup || warp < kWeightWarp) {
      InputLoader<V>(parameters, shared, thread_index() - kMultiplyingWarps * kWarpSize).run();
    } else if (is_leader) {
      load_weights<V>(parameters, shared);
    }
  } else {
    set_registers<V::kStoringRegisters>();
    if (kWeightWarp < kLastGroup || warp > kWeightWarp) {
      Storer<V>(parameters, shared, warp - kWeightWarp - 1).run();
    } else if (is_leader) {
      load_weights<V>(parameters, shared);
    }
  }
}
