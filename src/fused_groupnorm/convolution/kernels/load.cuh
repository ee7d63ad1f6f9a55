// The warps that bring a tile's input and weights into shared memory.
#pragma once

#include "tiles.cuh"

constexpr u32 kZeros = ~0u;  // in place of an index, where the padding is zeros

// The input's index at this place of the padded axis. A tile's overhang gets some valid index.
FG_DEVICE u32 index_along(const Axis& axis, u32 place) {
  const int last = axis.size - 1;
  int index = int(place + axis.start);
  if (axis.pad_mode == kPadConstant) return u32(index) < axis.size ? index : kZeros;
  if (axis.pad_mode == kPadReflect) index = index < 0 ? -index : smaller(index, 2 * last - index);
  return index < 0 ? 0 : smaller(index, last);
}

// One thread streams the packed weights, which lie in the order in which they are needed.
template <class V>
FG_DEVICE void load_weights(const Parameters& parameters, Shared<V>& shared) {
  using S = Shared<V>;
  constexpr u32 kBytes = sizeof(shared.weights[0]);
  const Geometry& geometry = parameters.geometry;
  const Share share(geometry);
  const u32 slots_in_tile = geometry.steps * S::kSide;
  Cursor<V::kWeightSlots> at;
  for (u32 index = share.first; index < geometry.tiles; index += share.stride) {
    const u64 first = u64(share.part * S::kPhases + index % S::kPhases) * slots_in_tile;
    const char* source = static_cast<const char*>(parameters.weights) + first * kBytes;
#pragma unroll 1
    for (u32 i = 0; i < slots_in_tile; ++i, source += kBytes, at.advance()) {
      shared.weight_queue.wait_until_empty(at);
      copy_bulk(shared.weights[at.slot], source, kBytes, &shared.weight_queue.filled[at.slot]);
    }
  }
}

// A thread of the loading warps. It has the same slice of the same halo pixels in every step.
template <class V>
class InputLoader {
  using S = Shared<V>;
  using Slice = Vector<typename V::Element, kSliceChannels>;
  using Floats = Vector<float, kSliceChannels>;
  static constexpr bool kNormalises = kPresent<typename V::LoadActivation>;
  static constexpr u32 kPixelStride = V::kLoadingWarps * kWarpSize / kChunkSlices;
  static constexpr u32 kPixels = (S::kHaloPixels + kPixelStride - 1) / kPixelStride;
  static constexpr u32 kAhead = 2;   // steps between starting a copy and handing it over
  static constexpr u32 kAtOnce = 3;  // vectors that are normalised together, to hide latency
  static_assert(kPixels <= 32);

  // What is left to do about a step that is on its way.
  struct Pending {
    u32 raw_pixels;    // a bit for each pixel that is neither padding nor a cached frame's
    u32 coefficients;  // where those of its channels start
  };

 public:
  FG_DEVICE InputLoader(const Parameters& parameters, Shared<V>& shared, u32 thread)
      : parameters_(parameters),
        geometry_(parameters.geometry),
        shared_(shared),
        slice_(thread % kChunkSlices),
        first_pixel_(thread / kChunkSlices) {}

  FG_DEVICE void run() {
    const Share share(geometry_);
    const u32 tiles = (geometry_.tiles - share.first + share.stride - 1) / share.stride;
    const u32 steps = tiles * geometry_.steps;
    index_ = share.first;
    if constexpr (kNormalises) {
      Cursor<kInputSlots> landed;
      Pending older = {}, newer = {};
#pragma unroll 1
      for (u32 step = 0; step < steps + kAhead; ++step) {
        if (step >= kAhead) {
          wait_for_copies<kAhead - 1>();
          normalise(landed.slot, older.raw_pixels);
          shared_.input_queue.mark_full(landed.slot);
          landed.advance();
        }
        older = newer;
        load_coefficients(older.coefficients);
        if (step < steps) newer = start_step(share);
        commit_copies();
      }
    } else {
#pragma unroll 1
      for (u32 step = 0; step < steps; ++step) {
        u64* const filled = &shared_.input_queue.filled[next_.slot];
        start_step(share);
        arrive_after_copies(filled);
      }
      commit_copies();
      wait_for_copies<0>();
    }
  }

 private:
  FG_DEVICE Pending start_step(const Share& share) {
    if (time_tap_ == 0 && channel_ == 0) enter(tile_at<V>(index_, geometry_));
    shared_.input_queue.wait_until_empty(next_);
    const Pending pending = start_copies(next_.slot, time_tap_, channel_ + slice_ * kSliceChannels);
    next_.advance();
    if ((channel_ += kChunkChannels) == geometry_.channels) {
      channel_ = 0;
      if (++time_tap_ == geometry_.time_taps) time_tap_ = 0, index_ += share.stride;
    }
    return pending;
  }

  FG_DEVICE bool has_pixel(u32 i) const {
    return i + 1 < kPixels || first_pixel_ + i * kPixelStride < S::kHaloPixels;
  }

  FG_DEVICE Bits<16>* place_of(u32 slot, u32 i) const {
    return &shared_.inputs[slot][first_pixel_ + i * kPixelStride][slice_ ^ first_pixel_ / 2 % 4];
  }

  FG_DEVICE void enter(const Tile& tile) {
    sample_ = tile.sample, frame_ = tile.frame, inside_ = 0;
    u32 first = first_pixel_;
    make_opaque(first);  // or each pixel's row and column would stay in registers
#pragma unroll
    for (u32 i = 0; i < kPixels; ++i) {
      const u32 pixel = first + i * kPixelStride;
      const u32 row = index_along(geometry_.rows, tile.top + pixel / S::kHaloWidth);
      const u32 column = index_along(geometry_.columns, tile.left + pixel % S::kHaloWidth);
      const bool is_inside = row != kZeros && column != kZeros && has_pixel(i);
      sources_[i] = is_inside ? row * geometry_.columns.size + column : 0;
      inside_ |= u32(is_inside) << i;
    }
  }

  FG_DEVICE Pending start_copies(u32 slot, u32 time_tap, u32 channel) const {
    const u32 frame = index_along(geometry_.frames, frame_ + time_tap);
    const bool is_cached = frame < geometry_.front_frames;
    const Frames frames = is_cached ? parameters_.front : parameters_.input;
    const u32 own = frame == kZeros ? 0 : is_cached ? frame : frame - geometry_.front_frames;
    const char* start = static_cast<const char*>(frames.data) +
                        2 * (sample_ * frames.sample_stride + own * frames.frame_stride + channel);
    const u32 inside = frame == kZeros ? 0 : inside_;
    const u32 pixel_bytes = 2 * geometry_.channels;
#pragma unroll
    for (u32 i = 0; i < kPixels; ++i) {
      const char* source = start + u64(sources_[i]) * pixel_bytes;
      if (has_pixel(i)) copy_or_clear_async(place_of(slot, i), source, inside >> i & 1);
    }
    return {is_cached ? 0 : inside, 3 * (sample_ * geometry_.channels + channel)};
  }

  FG_DEVICE void load_coefficients(u32 start) {
    centres_ = Floats::load(parameters_.coefficients, start);
    factors_ = Floats::load(parameters_.coefficients, start + kSliceChannels);
    offsets_ = Floats::load(parameters_.coefficients, start + 2 * kSliceChannels);
  }

  // Zeros stay zeros, since it is the activation that is padded.
  FG_DEVICE void normalise(u32 slot, u32 raw_pixels) const {
    using Activation = Quick<typename V::Element, typename V::LoadActivation>;
#pragma unroll
    for (u32 first = 0; first < kPixels; first += kAtOnce) {
      Slice slices[kAtOnce] = {};
      const u32 count = smaller(kAtOnce, kPixels - first);
#pragma unroll
      for (u32 i = 0; i < count; ++i) {
        if (has_pixel(first + i)) slices[i].bits = *place_of(slot, first + i);
      }
#pragma unroll
      for (u32 i = 0; i < count; ++i) {
        float values[kSliceChannels];
#pragma unroll
        for (u32 c = 0; c < kSliceChannels; ++c) {
          const float factor = Activation::kGain * factors_[c];
          const float z = (slices[i][c] - centres_[c]) * factor + Activation::kGain * offsets_[c];
          values[c] = Activation::value(z, parameters_.load_slope);
        }
        slices[i] = Slice::rounded(values);
        slices[i].keep_unconverted();  // keeps the arithmetic out of the branch below
        if (raw_pixels >> (first + i) & 1) *place_of(slot, first + i) = slices[i].bits;
      }
    }
  }

  const Parameters& parameters_;
  const Geometry& geometry_;
  Shared<V>& shared_;
  const u32 slice_, first_pixel_;
  Cursor<kInputSlots> next_;
  u32 index_, time_tap_ = 0, channel_ = 0;  // of the next step
  u32 sample_, frame_, sources_[kPixels];   // each pixel's index in a frame
  u32 inside_;                              // a bit for each pixel that is not zeros
  Floats centres_, factors_, offsets_;
};
