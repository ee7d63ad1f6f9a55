// What a kernel is told. cuda/arguments.py packs the run-time part, field for field, and
// cuda/geometry.py defines the terms.
#pragma once

#include "ptx.cuh"

template <class RealType, class InputType, class ResultType, class AffineType, class ActivationType,
          bool kIsChannelsLast, int kVectorWidth, int kBundleWidth, int kStepsPerChunk>
struct Variant {
  using Real = RealType;
  using Input = InputType;    // x and its gradient
  using Result = ResultType;  // y and its gradient
  using Affine = AffineType;  // weight, bias and their gradients
  using Activation = ActivationType;
  static constexpr bool kChannelsLast = kIsChannelsLast;
  static constexpr int kWidth = kVectorWidth;
  static constexpr int kChunkSteps = kStepsPerChunk;

  // The channels of one thread. A bundle is neighbours among them that always share a group.
  static constexpr int kChannels = kChannelsLast ? kWidth : 1;
  static constexpr int kBundleChannels = kBundleWidth;
  static constexpr int kBundles = kChannels / kBundleChannels;

  FG_DEVICE static constexpr int channel_of(int element) { return kChannelsLast ? element : 0; }
  FG_DEVICE static constexpr int bundle_of(int element) {
    return channel_of(element) / kBundleChannels;
  }
};

// Divides numbers under 2^31 with one multiplication.
struct Divisor {
  u32 value, multiplier, shift;

  FG_DEVICE u32 divide(u32 number) const {
    return (multiply_high(number, multiplier) + number) >> shift;
  }
};

// A sample and a slab of it, or the distance between two of those.
struct Domain {
  i64 sample;
  u32 slab;
};

struct Tensors {
  const void* input;
  void* output;  // forward: y; backward: the input's gradient, or null
  const void* weight;
  const void* bias;
  void* statistics;  // null in a forward that saves nothing
  const void* grad_output;
  void* grad_weight;
  void* grad_bias;
  char* scratch;
  double eps;
};

struct Geometry {
  i64 samples, spatial;
  i64 step_stride;  // elements between a thread's consecutive vectors
  Domain round_distance, prefetch_distance;
  i64 partials_offset, channel_sums_offset;  // into scratch; the latter is -1 where there are none
  double inverse_group_size;
  Divisor team_size, row_parts, slabs, group_channels;
  Divisor adjacent_threads;  // the lanes of a column, or in channels-last the columns of a lane
  u32 channels, groups, slab_groups, slab_channels, columns, lanes;
  u32 base_steps, longer_lanes;  // the first lanes of a team take one step more
  u32 chunks, ring_chunks, ring_steps, prefetch_steps;
  u32 table_rows, group_entries;
  u32 table_offset, totals_offset, inbox_offset;  // into shared memory; the ring is first
  u32 stream_output;
  u32 sum_columns;  // the channels per block of sum_affine_gradients
};

struct Parameters {
  Tensors tensors;
  Geometry geometry;
};

template <class T>
FG_DEVICE T* shared_at(u32 offset) {
  return reinterpret_cast<T*>(shared_memory() + offset);
}
