// Maps a thread of the position kernel to its elements. A block takes a tile: some positions of one
// sample, with all their channels. A thread holds a patch of it, which is kSteps vectors. Each
// vector is a run of channels in channels-last, and otherwise a run of positions.
#pragma once

#include "memory/inputs.cuh"

template <class Choices>
struct PatchVariant : Choices {
  static constexpr int kChannels = Choices::kChannelsLast ? Choices::kWidth : Choices::kSteps;
  static constexpr int kPositions = Choices::kChannelsLast ? Choices::kSteps : Choices::kWidth;
  static constexpr bool kHasPackedRows = false;

  // Which of the patch's channels and positions element i of a step is.
  FG_DEVICE static constexpr int channel_of(int step, int i) {
    return Choices::kChannelsLast ? i : step;
  }
  FG_DEVICE static constexpr int position_of(int step, int i) {
    return Choices::kChannelsLast ? step : i;
  }
};

// Where a thread's patches lie, for one column part of one sample.
template <class V>
class PatchPlace {
 public:
  const u32 channel;
  const bool is_used;  // false in threads that only pad a block
  const bool has_channels;

  FG_DEVICE PatchPlace(const Geometry& g, const ThreadCoord<V>& coord, u32 first_channel)
      : channel(first_channel + coord.column * V::kChannels),
        is_used(coord.column < g.columns && coord.column_thread < g.column_threads),
        has_channels(is_used && channel < g.channels),
        g(g),
        coord(coord) {}

  FG_DEVICE u32 tile_positions() const { return g.column_threads * V::kPositions; }

  // Returns which of the tile's positions the patch's position p is.
  FG_DEVICE u32 slot(int p) const {
    return V::kChannelsLast ? p * g.column_threads + coord.column_thread
                            : coord.column_thread * V::kPositions + p;
  }

  // Calls visit(step, offset) for each vector that the thread has in the tile that starts at
  // `tile`.
  template <class Visit>
  FG_DEVICE void for_each_step(i64 tile, Visit visit) const {
    const i64 sample = coord.team, position = tile + slot(0);
    const i64 stride = V::kChannelsLast ? i64(g.column_threads) * g.channels : g.spatial;
    const u32 inside = has_channels ? smaller<i64>(g.spatial - tile, tile_positions()) : 0;
    i64 offset = V::kChannelsLast ? (sample * g.spatial + position) * g.channels + channel
                                  : (sample * g.channels + channel) * g.spatial + position;
#pragma unroll
    for (int step = 0; step < V::kSteps; ++step, offset += stride) {
      if (slot(V::position_of(step, 0)) < inside) visit(step, offset);
    }
  }

 private:
  const Geometry& g;
  const ThreadCoord<V>& coord;
};
