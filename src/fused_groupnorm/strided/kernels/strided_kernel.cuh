// Each thread writes one vector of the target. A source whose elements do not lie in that order is
// gathered one element at a time. strided/walk.py orders the threads so that a block's gathers
// still use whole cache lines, which then come from L1.
#pragma once

#include "common/activations.cuh"
#include "common/divisor.cuh"
#include "common/vector.cuh"

// How a source lies along the target's innermost dimension.
enum class Access { kVector, kBroadcast, kGather };

// The offsets of a thread's first element, in the target and then in each source.
template <int kCount>
struct Offsets {
  u64 of[kCount] = {};

  FG_DEVICE Offsets(u32 index, const Parameters& parameters) {
#pragma unroll
    for (u32 d = 0; d < kMostDimensions; ++d) {
      if (d >= parameters.rank) break;
      const Dimension& dimension = parameters.dimensions[d];
      const u32 rest = index / dimension.size, digit = index - rest * dimension.size.value;
#pragma unroll
      for (int t = 0; t < kCount; ++t) of[t] += u64(digit) * dimension.strides[t];
      index = rest;
    }
  }
};

template <class T, Access kAccess>
struct Source {
  template <int kWidth>
  FG_DEVICE static Vector<T, kWidth> load(const void* base, u64 offset, u32 step) {
    const T* first = static_cast<const T*>(base) + offset;
    if constexpr (kAccess == Access::kVector) {
      return Vector<T, kWidth>::load(first, 0);
    } else if constexpr (kAccess == Access::kGather) {
      return Vector<T, kWidth>::gather(first, [&](int i) { return u64(i) * step; });
    } else {
      const Bits<sizeof(T)> element = load_constant<sizeof(T)>(first);
      Bits<sizeof(T)> elements[kWidth];
#pragma unroll
      for (int i = 0; i < kWidth; ++i) elements[i] = element;
      return {bit_cast<Bits<kWidth * sizeof(T)>>(elements)};
    }
  }
};

struct Copy {};  // of the bits, where both have one type

struct Sum {
  template <class... Terms>
  FG_DEVICE static float value(Terms... terms) {
    return (... + terms);
  }
};

struct ModulatedNorm {
  FG_DEVICE static float value(float x, float mean, float gain, float offset, float factor,
                               float shift) {
    return ((x - mean) * gain + offset) * factor + shift;
  }
};

template <class Target, int kWidth, class Formula, class Activation, class... Vectors>
FG_DEVICE void store_result(Target* target, const Vectors&... vectors) {
  if constexpr (kSameType<Formula, Copy>) {
    store(target, vectors.bits...);
  } else {
    float results[kWidth];
#pragma unroll
    for (int i = 0; i < kWidth; ++i) results[i] = Activation::value(Formula::value(vectors[i]...));
    store(target, Vector<Target, kWidth>::rounded(results).bits);
  }
}

template <int... kPlaces>
struct Places {};

template <class Target, int kWidth, class Formula, class Activation, class... Sources, int... kAt>
FG_DEVICE void strided_kernel(const Parameters& parameters, Places<kAt...>) {
  const u32 index = block_index() * kBlockThreads + thread_index();
  if (index >= parameters.vectors) return;
  const Offsets<1 + sizeof...(Sources)> offsets(index, parameters);
  store_result<Target, kWidth, Formula, Activation>(
      static_cast<Target*>(parameters.target) + offsets.of[0],
      Sources::template load<kWidth>(parameters.sources[kAt], offsets.of[1 + kAt],
                                     parameters.steps[kAt])...);
}
