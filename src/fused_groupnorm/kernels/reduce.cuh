// Reductions within a block, in a fixed order. Every thread of the block must call each of them.
#pragma once

#include "moments.cuh"
#include "tile.cuh"

FG_DEVICE int ceil_log2(u32 value) { return 32 - leading_zeros(value - 1); }

template <class T>
FG_DEVICE T shuffle_down(const T& value, u32 distance) {
  auto bits = bit_cast<Bits<sizeof(T)>>(value);
#pragma unroll
  for (u32& word : bits.word) word = shuffle_word_down(word, distance);
  return bit_cast<T>(bits);
}

// Merges each thread's values with those of its column in the same warp, and writes them to
// table[(column * kCount + i) * g.table_rows + row]. So a channel's entries, and a group's, are
// adjacent. The caller synchronises.
template <class V, class T, int kCount>
FG_DEVICE void write_table(T* table, T (&values)[kCount], const Geometry& g, const Seat<V>& seat) {
  const u32 warp_lane = thread_index() % kWarpSize;
  const u32 nearest = V::kChannelsLast ? g.columns : 1;
  const u32 reach = V::kChannelsLast ? kWarpSize : smaller(g.lanes, kWarpSize);
#pragma unroll 1
  for (u32 distance = nearest; distance < reach; distance *= 2) {
#pragma unroll
    for (T& value : values) {
      const T other = shuffle_down(value, distance);
      if (!V::kChannelsLast || warp_lane + distance < kWarpSize) value = merge(value, other);
    }
  }

  if constexpr (V::kChannelsLast) {
    const u32 row = g.columns > kWarpSize ? seat.lane : thread_index() / kWarpSize;
    if (warp_lane >= g.columns || row >= g.table_rows) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      table[(seat.column * kCount + i) * g.table_rows + row] = values[i];
  } else if ((warp_lane & (reach - 1)) == 0 && thread_index() < g.columns * g.lanes) {
    table[thread_index() >> ceil_log2(reach)] = values[0];
  }
}

// For each of `count` segments, merges read(segment, 0 .. length - 1) and calls
// finish(segment, total) in one thread. A segment gets as much of a warp as the block can spare.
template <class T, class Read, class Finish>
FG_DEVICE void reduce_segments(u32 count, u32 length, Read read, Finish finish) {
  constexpr int kBatch = 64 / sizeof(T);  // reads in flight: they may come from L2
  const int spare = 31 - leading_zeros(block_threads()) - ceil_log2(count);
  const int shift = smaller(smaller(5, ceil_log2(length)), spare > 0 ? spare : 0);
  const u32 width = 1u << shift;
  const u32 position = thread_index() & (width - 1);
  const u32 warp_start = thread_index() / kWarpSize * kWarpSize;

#pragma unroll 1
  for (u32 done = 0; done + (warp_start >> shift) < count; done += block_threads() >> shift) {
    const u32 segment = done + (thread_index() >> shift);
    T total = {};
    if (segment < count && position < length) {
      total = read(segment, position);
#pragma unroll 1
      for (u32 first = position + width; first < length; first += kBatch * width) {
        T batch[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          batch[i] = first + i * width < length ? read(segment, first + i * width) : T{};
        }
#pragma unroll
        for (const T& entry : batch) total = merge(total, entry);
      }
    }
#pragma unroll 1
    for (u32 distance = 1; distance < width; distance *= 2) {
      total = merge(total, shuffle_down(total, distance));
    }
    if (segment < count && position == 0) finish(segment, total);
  }
}
