// Each thread computes one vector of channels as a weighted sum of its neighbours in the source.
// Forward, the target is the large tensor. In backward it is the small one, and gathers the four
// elements along each axis that it had a share in.
#pragma once

#include "common/divisor.cuh"
#include "common/vector.cuh"

template <bool kIsBackward>
struct Taps {
  static constexpr int kCount = kIsBackward ? 4 : 2;
  int first;
  float weights[kCount];  // zero outside the source

  FG_DEVICE Taps(u32 place, const Axis& axis) {
    const auto position_of = [&](int large) {
      const float position = axis.ratio * float(large) + axis.start;
      return position < 0 ? 0 : smaller(position, float(axis.small - 1));
    };
    first = kIsBackward ? 2 * int(place) - 1 : int(position_of(place));
#pragma unroll
    for (int tap = 0; tap < kCount; ++tap) {
      const int at = first + tap, large = kIsBackward ? at : place,
                small = kIsBackward ? place : at;
      const float distance = position_of(large) - float(small);
      const float weight = 1 - (distance < 0 ? -distance : distance);
      weights[tap] = u32(at) < axis.source && weight > 0 ? weight : 0;
    }
  }
};

template <class Source, class Target, bool kIsBackward>
FG_DEVICE void doubling_kernel(const Parameters& parameters) {
  const u32 thread = block_index() * kBlockThreads + thread_index();
  if (thread >= parameters.vectors) return;
  u32 index = thread;
  const auto take = [&](const Divisor& size) {
    const u32 digit = index % size;
    index = index / size;
    return digit;
  };
  const u32 column = take(parameters.columns);
  const Taps<kIsBackward> across(take(parameters.width.target), parameters.width);
  const Taps<kIsBackward> down(take(parameters.height.target), parameters.height);
  const Taps<kIsBackward> deep(take(parameters.depth.target), parameters.depth);

  float sums[kWidth] = {};
#pragma unroll
  for (int z = 0; z < deep.kCount; ++z) {
    const i64 frame = i64(index) * parameters.depth.source + (deep.first + z);
#pragma unroll
    for (int y = 0; y < down.kCount; ++y) {
      const i64 row =
          (frame * parameters.height.source + (down.first + y)) * parameters.width.source;
#pragma unroll
      for (int x = 0; x < across.kCount; ++x) {
        const float weight = deep.weights[z] * down.weights[y] * across.weights[x];
        if (weight == 0) continue;
        const i64 vector = (row + (across.first + x)) * parameters.columns.value + column;
        const auto values = Vector<Source, kWidth>::load(parameters.source, vector * kWidth);
#pragma unroll
        for (int i = 0; i < int(kWidth); ++i) sums[i] += weight * values[i];
      }
    }
  }
  store(static_cast<Target*>(parameters.target) + i64(thread) * kWidth,
        Vector<Target, kWidth>::rounded(sums).bits);
}
