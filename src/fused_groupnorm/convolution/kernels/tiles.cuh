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
  // It is odd, so that the same slice of eight pixels meets all banks.
  static constexpr u32 kResultPitch = V::kOutputs / kSliceChannels + 1;
  static constexpr u32 kSide = V::kUpsamples ? 2 : 3;  // of the taps in a frame
  static constexpr u32 kPhases = V::kUpsamples ? 4 : 1;

  // Each tap reads the same swizzled matrix, started some pixels later.
  Bits<16> inputs[kInputSlots][(kHaloPixels + 7) / 8 * 8][kChunkSlices];
  Bits<16> weights[V::kWeightSlots][kSide][kChunkSlices][V::kOutputs];  // a row of taps
  Bits<16> results[kTileHeight][kTileWidth][kResultPitch];
  Queue<kInputSlots> input_queue;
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

// An activation for 16-bit results. `value` takes its argument times kGain, which the caller folds
// into its coefficients: warps that run beside the tensor cores get only every fourth cycle.
template <class Element, class Activation>
struct Quick {
  static constexpr float kGain = 1;

  FG_DEVICE static float value(float z, float negative_slope) {
    if constexpr (kSameType<Activation, LeakyReLU<float>>) {
      return Activation{negative_slope}.value(z);
    } else {
      return Activation::value(z);
    }
  }
};

// This form cancels in the negative tail, but by less than bfloat16 rounds z in stock.
template <>
struct Quick<BFloat16, SiLU<float>> {
  static constexpr float kGain = 0.5f;

  FG_DEVICE static float value(float half, float) { return half * quick_tanh(half) + half; }
};
