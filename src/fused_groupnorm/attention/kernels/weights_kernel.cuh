// The softmax between attention's two products. A block turns one row of float scores into 16-bit
// weights. They are not yet divided by their sum, since a long row's would underflow in float16.
#pragma once

#include "common/vector.cuh"
#include "generated/parameters.cuh"

// Gives all threads the result. `table` must not be in use.
template <class Merge>
FG_DEVICE float merge_in_block(float value, float* table, Merge merge) {
#pragma unroll
  for (u32 mask = 1; mask < kWarpSize; mask *= 2)
    value = merge(value, bit_cast<float>(shuffle_word_xor(bit_cast<u32>(value), mask)));
  if (thread_index() % kWarpSize == 0) table[thread_index() / kWarpSize] = value;
  sync_block();
  value = table[0];
#pragma unroll
  for (u32 warp = 1; warp < kBlockThreads / kWarpSize; ++warp) value = merge(value, table[warp]);
  return value;
}

template <class Element>
FG_DEVICE void weights_kernel(const Parameters& parameters) {
  constexpr u32 kWidth = 4, kStride = kWidth * kBlockThreads;
  constexpr u32 kKept = 8;  // vectors in registers. The rest of a longer row is read twice
  using Scores = Vector<float, kWidth>;
  const float minus_infinity = bit_cast<float>(0xff800000u);
  const i64 row = i64(block_index()) * parameters.pitch;
  const u32 first = kWidth * thread_index();
  const auto score = [&](const Scores& scores, u32 column, u32 i) {
    return column + i < parameters.columns ? scores[i] : minus_infinity;
  };

  Scores kept[kKept] = {};
#pragma unroll
  for (u32 i = 0; i < kKept; ++i) {
    const u32 column = first + i * kStride;
    if (column < parameters.pitch) kept[i] = Scores::load(parameters.scores, row + column);
  }
  const auto for_each_vector = [&](auto visit) {
#pragma unroll
    for (u32 i = 0; i < kKept; ++i) {
      if (first + i * kStride < parameters.pitch) visit(kept[i], first + i * kStride);
    }
#pragma unroll 4
    for (u32 column = first + kKept * kStride; column < parameters.pitch; column += kStride)
      visit(Scores::load(parameters.scores, row + column), column);
  };

  const auto larger = [](float a, float b) { return b > a ? b : a; };
  float* const table = reinterpret_cast<float*>(shared_memory());
  float largest = minus_infinity, sum = 0;
  for_each_vector([&](const Scores& scores, u32 column) {
#pragma unroll
    for (u32 i = 0; i < kWidth; ++i) largest = larger(largest, score(scores, column, i));
  });
  largest = merge_in_block(largest, table, larger);
  if (largest == minus_infinity)
    largest = 0;  // a row that is all masked gives zeros, as in PyTorch

  for_each_vector([&](const Scores& scores, u32 column) {
    float weights[kWidth];
#pragma unroll
    for (u32 i = 0; i < kWidth; ++i)
      sum += weights[i] = exp_of_negative((largest - score(scores, column, i)) * parameters.scale);
    store(static_cast<Element*>(parameters.weights) + row + column,
          Vector<Element, kWidth>::rounded(weights).bits);
  });
  sum = merge_in_block(sum, table + kBlockThreads / kWarpSize,
                       [](float a, float b) { return a + b; });
  if (thread_index() == 0)
    store_rounded<float>(parameters.shares, block_index(), sum ? 1 / sum : 0);
}
