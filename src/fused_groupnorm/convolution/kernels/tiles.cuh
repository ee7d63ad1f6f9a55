// How the work is divided into tiles, and what a block keeps of a tile in shared memory.
// convolution/plan.py defines the terms.
#pragma once

#include "common/activations.cuh"
#include "common/vector.cuh"
#include "generated/parameters.cuh"
#include "queue.cuh"

constexpr u32 kSliceChannels = 8;  // one vector
constexpr u32 kChunkSlices = kChunkChannels / kSliceChannels;

template <class V>
struct Shared {
  static constexpr u32 kTileWidth = 8 * V::kSquares;
  static constexpr u32 kHaloWidth = kTileWidth + 2, kHaloPixels = kHaloWidth * (kTileHeight + 2);
  // Both pitches make eight neighbouring lanes meet all 32 banks.
  static constexpr u32 kSlicePitch = (kHaloPixels + 5) / 8 * 8 + 2;
  static constexpr u32 kResultPitch = V::kOutputs / kSliceChannels + 1;
  static constexpr u32 kSide = V::kUpsamples ? 2 : 3;  // of the taps in a frame
  static constexpr u32 kPhases = V::kUpsamples ? 4 : 1;

  // With pixels innermost, each tap reads the same matrix, started some pixels later.
  Bits<16> inputs[V::kInputSlots][kChunkSlices][kSlicePitch];
  Bits<16> weights[V::kWeightSlots][V::kTapsInSlot][kChunkSlices][V::kOutputs];
  Bits<16> results[kTileHeight][kTileWidth][kResultPitch];
  Queue<V::kInputSlots> input_queue;
  Queue<V::kWeightSlots> weight_queue;
  Queue<1> result_queue;
};

// A block's tiles are first, first + stride, and so on. They all have the same output channels.
struct Share {
  u32 part, first, stride;

  FG_DEVICE explicit Share(const Geometry& geometry)
      : part(block_index() % geometry.parts),
        first(block_index() / geometry.parts),
        stride(grid_blocks() / geometry.parts) {}
};

struct Tile {
  u32 sample, frame, top, left, phase;
};

// Tiles that read the same input are neighbours in this order, so they run at once and share L2.
template <class V>
FG_DEVICE Tile tile_at(u32 index, const Geometry& geometry) {
  const auto take = [&](u32 count) {
    const u32 digit = index % count;
    index /= count;
    return digit;
  };
  Tile tile;
  tile.phase = take(Shared<V>::kPhases);
  tile.frame = take(geometry.frames.results);
  tile.left = take(geometry.tiles_across) * Shared<V>::kTileWidth;
  tile.top = take(geometry.tiles_down) * kTileHeight;
  tile.sample = index;
  return tile;
}

template <class Activation>
FG_DEVICE Activation activation_with(float negative_slope) {
  if constexpr (kSameType<Activation, LeakyReLU<float>>) {
    return {negative_slope};
  } else {
    return {};
  }
}
