// A kernel's parameters. The compile-time choices come from launching/variant.py. The run-time
// structs (Parameters, Geometry, Tensors and their parts) are defined and described in
// launching/parameters.py, which generates their header.
#pragma once

#include "common/divisor.cuh"
#include "generated/parameters.cuh"

// What the output's padding holds. The caller fills a border that is kUnset.
enum class Border { kNone, kUnset, kZeros, kReplicate, kReflect };

// The compile-time choices and what follows from them. Every template parameter V is one of these.
template <class Choices>
struct Variant : Choices {
  // A thread has kChannels channels. They form kBundles bundles: runs of adjacent channels that
  // always belong to one group.
  static constexpr int kChannels = Choices::kChannelsLast ? Choices::kWidth : 1;
  static constexpr int kBundles = kChannels / Choices::kBundleChannels;
  static constexpr bool kHasEdges = Choices::kThreadEdges > 0;

  FG_DEVICE static constexpr int channel_of(int element) {
    return Choices::kChannelsLast ? element : 0;
  }
  FG_DEVICE static constexpr int bundle_of(int element) {
    return channel_of(element) / Choices::kBundleChannels;
  }
};

// Locates a small operand, which has a value for each sample and channel. Its channels are adjacent
// in memory, and a sample_stride of 0 shares them among all samples.
struct Term {
  const void* values;  // null if the call does not have this operand
  i64 sample_stride;
};

template <class T>
FG_DEVICE T* shared_at(u32 offset) {
  return reinterpret_cast<T*>(shared_memory() + offset);
}
