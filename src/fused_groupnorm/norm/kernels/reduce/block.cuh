// Reductions within a block. Their order is fixed, so results repeat bit for bit. Every thread of
// the block must call write_table and reduce_segments.
#pragma once

#include "base/moments.cuh"
#include "common/shuffle.cuh"
#include "memory/fragment.cuh"
#include "reduce/table.cuh"

FG_DEVICE int ceil_log2(u32 value) { return 32 - leading_zeros(value - 1); }

// Returns a bundle's index once the group set's bundles are sorted by group. This changes the index
// only if packed rows make the groups interleave.
template <class V>
FG_DEVICE u32 in_order_of_groups(u32 bundle, const Geometry& g) {
  if (!V::kGroupsInterleave) return bundle;
  const u32 channel = bundle * V::kBundleChannels;
  return channel % g.operand_channels / V::kBundleChannels * g.packed_rows +
         channel / g.operand_channels;
}

// Merges each thread's values with those of the same column in its warp, and writes them to
// table[(column * kCount + i) * g.table_rows + row]. This makes the entries of a channel, and of a
// group, adjacent. The values are those of bundles, or else of channels, which keep their order.
// The caller must pass a barrier before it reads the table.
template <bool kOfBundles = true, class V, class T, int kCount>
FG_DEVICE void write_table(Table<V, T> table, T (&values)[kCount], const Geometry& g,
                           const ThreadCoord<V>& coord) {
  const u32 lane = thread_index() % kWarpSize;
  // Kernels that hold fragments in registers have shared memory to spare, and there a table row for
  // each of a column's threads is faster than the shuffles.
  const bool row_per_thread = V::kChannelsLast && (V::kRegisterSteps > 0 || g.columns > kWarpSize);
  const u32 nearest = row_per_thread ? kWarpSize : V::kChannelsLast ? g.columns : 1;
  const u32 reach = V::kChannelsLast ? kWarpSize : smaller(g.column_threads, kWarpSize);
#pragma unroll 1
  for (u32 distance = nearest; distance < reach; distance *= 2) {
#pragma unroll
    for (T& value : values) {
      const T other = shuffle_down(value, distance);
      if (!V::kChannelsLast || lane + distance < kWarpSize) value = merge(value, other);
    }
  }

  if constexpr (V::kChannelsLast) {
    const u32 row = row_per_thread ? coord.column_thread : thread_index() / kWarpSize;
    if (lane >= nearest || row >= g.table_rows) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const u32 own = coord.column * kCount + i;
      table[(kOfBundles ? in_order_of_groups<V>(own, g) : own) * g.table_rows + row] = values[i];
    }
  } else if ((lane & (reach - 1)) == 0 && thread_index() < g.columns * g.column_threads) {
    table[thread_index() >> ceil_log2(reach)] = values[0];
  }
}

// The default for reduce_segments, for entries that are already written.
struct AlwaysReady {};

// For each of `count` segments, merges read(segment, 0 .. length - 1) and calls finish(segment,
// total) in one thread. Each segment gets enough lanes of one warp to read it in one batch, if the
// block can spare them. More would only keep more warps busy. If is_ready is given, each batch of
// entries is read again until is_ready(batch) is true.
template <class T, class Read, class Finish, class IsReady = AlwaysReady>
FG_DEVICE void reduce_segments(u32 count, u32 length, Read read, Finish finish,
                               IsReady is_ready = {}) {
  constexpr int kBatch = 64 / sizeof(T);  // reads in flight at once, to hide L2's latency
  const int spare = 31 - leading_zeros(block_threads()) - ceil_log2(count);
  const int needed = ceil_log2((length + kBatch - 1) / kBatch);
  const int shift = smaller(smaller(5, needed), spare > 0 ? spare : 0);
  const u32 width = 1u << shift;
  const u32 position = thread_index() & (width - 1);
  const u32 warp_start = thread_index() / kWarpSize * kWarpSize;

#pragma unroll 1
  for (u32 done = 0; done + (warp_start >> shift) < count; done += block_threads() >> shift) {
    const u32 segment = done + (thread_index() >> shift);
    T total = {};
#pragma unroll 1
    for (u32 first = 0; first < length; first += kBatch * width) {
      T batch[kBatch];
      const auto read_batch = [&] {
#pragma unroll
        for (u32 i = 0, at = first + position; i < kBatch; ++i, at += width)
          batch[i] = segment < count && at < length ? read(segment, at) : T{};
      };
      if constexpr (kSameType<IsReady, AlwaysReady>) {
        read_batch();
      } else {
        poll_as_warp([&] {
          read_batch();
          return is_ready(batch);
        });
      }
      total = first == 0 ? batch[0] : merge(total, batch[0]);
      if (first + width >= length) break;
#pragma unroll
      for (int i = 1; i < kBatch; ++i) total = merge(total, batch[i]);
    }
#pragma unroll 1
    for (u32 distance = 1; distance < width; distance *= 2) {
      total = merge(total, shuffle_down(total, distance));
    }
    if (segment < count && position == 0) finish(segment, total);
  }
}
