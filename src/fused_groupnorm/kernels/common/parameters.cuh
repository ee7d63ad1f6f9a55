// What a kernel is told. cuda/variant.py writes the compile-time part, cuda/arguments.py packs the
// run-time part field for field, and cuda/geometry.py defines the terms.
#pragma once

#include "common/ptx.cuh"

template <class Choices>
struct Variant : Choices {
  // The channels of one thread. A bundle is neighbours among them that always share a group.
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

// Divides numbers under 2^31 with one multiplication.
struct Divisor {
  u32 value, multiplier, shift;

  FG_DEVICE u32 divide(u32 number) const {
    return (multiply_high(number, multiplier) + number) >> shift;
  }
  FG_DEVICE u32 rest(u32 number) const { return number - divide(number) * value; }
};

// A sample and a group_set of it, or the distance between two of those.
struct Task {
  i64 sample;
  u32 group_set;
};

// How a pair of small gradients is added up from rows of channel sums: see channel_sums.cuh.
struct RowLayout {
  i64 offset;       // into scratch; -1 if each gradient is a single row, and written directly
  u32 per_sample;   // whether each sample has gradients of its own
  u32 columns;      // channels per block of sum_rows
  u32 first_block;  // of sum_rows
  u32 blocks;
};

struct Geometry {
  i64 spatial;
  i64 step_stride;    // elements between a thread's consecutive vectors
  Divisor team_size;  // in a stream, with the block that merges
  Divisor row_parts, group_sets;
  Divisor group_channels;    // those that lie side by side
  Divisor adjacent_threads;  // the column_threads of a column, or in channels-last the columns of a
                             // column_thread
  Divisor operand_channels;  // fewer than `channels` if rows are folded
  u32 channels, groups, set_groups, set_channels, columns, column_threads;
  u32 base_steps, longer_threads;  // the first column_threads of a team take one step more
  u32 chunks, ring_chunks, ring_steps, chunks_ahead, prefetch_first, prefetch_steps;
  u32 table_rows, group_entries;
  u32 table_offset, totals_offset, inbox_offset;  // into shared memory; the ring is first
  u32 evicts_output_first;
  u32 slot_words;  // of scratch memory, for each block to clear
  u32 reuses_slots;
  u32 stagger_cycles;  // between the starts of two teams
  u32 lag;             // in tickets
  u32 rotation_mask;   // the most vectors by which a row's column_threads are rotated
  u32 packed_rows;
  i64 samples;
  double group_size, inverse_group_size;
  Task round_distance, prefetch_distance;
  RowLayout affine_rows, modulation_rows, add_rows;
};

// A value for each sample and channel. Its channels are adjacent.
struct Term {
  const void* values;
  i64 sample_stride;
};

// The rarer a field, the later, so that the host can stop early. What it leaves out is null.
struct Tensors {
  double eps;
  const void* input;
  void* output;  // forward: y; backward: the input's gradient, or null
  const void* weight;
  const void* bias;
  void* statistics;  // null in a forward that saves nothing
  char* scratch;
  const void* grad_output;
  void *grad_weight, *grad_bias;
  Term add, scale, shift;
  void *grad_add, *grad_scale, *grad_shift;
  void* totals;  // [shards, samples, groups] partials that leave or enter the call
  i64 shards;
};

struct Parameters {
  Geometry geometry;
  Tensors tensors;
};

template <class T>
FG_DEVICE T* shared_at(u32 offset) {
  return reinterpret_cast<T*>(shared_memory() + offset);
}
