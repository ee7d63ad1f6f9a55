// The warps that finish a tile while the next one is multiplied. They add the per-channel terms and
// the residual, and then gather the next GroupNorm's moments or apply the next RMS norm.
#pragma once

#include "moments.cuh"
#include "tiles.cuh"

// A thread of the storing warps. A warp takes whole rows of a tile, and a thread one slice of every
// kColumns-th pixel in them.
template <class V>
class Storer {
  using S = Shared<V>;
  using Element = typename V::Element;
  using Slice = Vector<Element, kSliceChannels>;
  using Floats = Vector<float, kSliceChannels>;
  static constexpr bool kNormalises = kPresent<typename V::StoreActivation>;
  static constexpr bool kHasFewOutputs = V::kOutputs == kFewOutputs;
  static constexpr u32 kLanes = V::kLanesPerPixel, kColumns = kWarpSize / kLanes;
  static constexpr u32 kPixels = S::kTileWidth / kColumns;  // of a thread, in one row
  static constexpr u32 kAhead = kPixels < 4 ? kPixels : 4;  // residuals that are on their way
  static constexpr u32 kScale = V::kUpsamples ? 2 : 1;
  static_assert(kPixels * kColumns == S::kTileWidth && kPixels % kAhead == 0);

 public:
  FG_DEVICE Storer(const Parameters& parameters, Shared<V>& shared, u32 warp)
      : parameters_(parameters),
        geometry_(parameters.geometry),
        shared_(shared),
        warp_(warp),
        slice_(thread_index() % kLanes),
        column_(thread_index() % kWarpSize / kLanes),
        channel_(Share(geometry_).part * V::kOutputs + slice_ * kSliceChannels),
        has_slice_(slice_ * kSliceChannels < V::kOutputs && channel_ < geometry_.outputs) {}

  FG_DEVICE void run() {
    const Share share(geometry_);
    if (kNormalises && has_slice_) {
      weight_ = Floats::load(parameters_.affine, channel_);
      bias_ = Floats::load(parameters_.affine, V::kOutputs + channel_);
    }
    Cursor<1> results;
    u32 moments_row = 0;
#pragma unroll 1
    for (u32 index = share.first; index < geometry_.tiles; index += share.stride) {
      const Tile tile = tile_at<V>(index, geometry_);
      const u32 in_sample = index - tile.sample * geometry_.tiles_in_sample;
      if (in_sample < share.stride) {  // this block's first tile of the sample
        const i64 row = i64(tile.sample) * geometry_.parts * V::kOutputs;
        if (has_slice_) terms_ = Floats::load(parameters_.terms, row + channel_);
        moments_.clear();
        moments_row = tile.sample * smaller(share.stride, geometry_.tiles_in_sample) + in_sample;
      }
      finish(tile, results);
      results.advance();
      if constexpr (V::kGathersMoments) {
        moments_.recentre();
        if (in_sample + share.stride >= geometry_.tiles_in_sample && has_slice_) {
          const i64 row = (i64(moments_row) * V::kStoringWarps + warp_) * kColumns + column_;
          moments_.write(static_cast<Moments*>(parameters_.moments) + row * geometry_.outputs +
                         channel_);
        }
      }
    }
  }

 private:
  FG_DEVICE void finish(const Tile& tile, Cursor<1> results) {
    const u32 rows = smaller(kTileHeight, geometry_.rows.results - tile.top);
    const u32 columns = smaller(S::kTileWidth, geometry_.columns.results - tile.left);
    // The thread's pixel i is inside the result if kColumns * i is less than this.
    const int room = has_slice_ ? int(columns) - int(column_) : 0;
    const u32 width = kScale * geometry_.columns.results;
    const i64 frame_elements = i64(kScale * geometry_.rows.results) * width * geometry_.outputs;
    const i64 row_step = i64(V::kStoringWarps * kScale) * width * geometry_.outputs;
    const u32 pixel_step = kColumns * kScale * geometry_.outputs;
    const u32 y = kScale * (tile.top + warp_) + tile.phase / 2;
    const u32 x = kScale * (tile.left + column_) + tile.phase % 2;
    const i64 frame = i64(tile.sample) * geometry_.frames.results + tile.frame;
    i64 start = frame * frame_elements + (i64(y) * width + x) * geometry_.outputs + channel_;

    // The kept frames of a sample are its last ones.
    const u32 dropped = geometry_.frames.results - geometry_.kept_frames;
    Element* kept = nullptr;
    if (kNormalises && tile.frame >= dropped) {
      kept = static_cast<Element*>(parameters_.kept) -
             i64(tile.sample + 1) * dropped * frame_elements;
    }

    const Element* residual = static_cast<const Element*>(parameters_.residual);
    const int residual_room = residual && !kHasFewOutputs ? room : 0;
    Slice ahead[kAhead];
    const auto fetch = [&](u32 row, i64 row_start, u32 i) {
      const bool is_inside = row < rows && int(kColumns * i) < residual_room;
      ahead[i % kAhead] = is_inside ? Slice::load(residual, row_start + i * pixel_step) : Slice{};
    };
#pragma unroll
    for (u32 i = 0; i < kAhead; ++i) fetch(warp_, start, i);
    if (slice_ % 4 == 0) prefetch(residual, start, rows, residual_room, row_step, pixel_step);

    shared_.result_queue.wait_until_full(results);
#pragma unroll 1
    for (u32 row = warp_; row < rows; row += V::kStoringWarps, start += row_step) {
#pragma unroll
      for (u32 i = 0; i < kPixels; ++i) {
        const bool is_inside = int(kColumns * i) < room;
        const Slice product = {shared_.results[row][column_ + kColumns * i][has_slice_ * slice_]};
        float values[kSliceChannels];
#pragma unroll
        for (u32 c = 0; c < kSliceChannels; ++c)
          values[c] = product[c] + terms_[c] + ahead[i % kAhead][c];
        if (i + kAhead < kPixels) {
          fetch(row, start, i + kAhead);
        } else {
          fetch(row + V::kStoringWarps, start + row_step, i + kAhead - kPixels);
        }
        // The next norm sees the rounded sum, as it does in stock.
        const Slice sum = Slice::rounded(values);
        const i64 offset = start + i * pixel_step;
        if (is_inside && (!kNormalises || parameters_.sum)) write(parameters_.sum, offset, sum);
        if constexpr (V::kGathersMoments) {
          if (i == 0) moments_.start_at(is_inside ? sum : Slice{});
          if (is_inside) moments_.add(sum);
        }
        if constexpr (kNormalises) {
          const Slice activated = normalised(sum);
          if (is_inside) write(parameters_.normalised, offset, activated);
          if (is_inside && kept) write(kept, offset, activated);
        }
      }
    }
    shared_.result_queue.mark_empty(0);
  }

  // Few loads fit in the registers, so each must be quick.
  FG_DEVICE void prefetch(const Element* residual, i64 start, u32 rows, int room, i64 row_step,
                          u32 pixel_step) const {
#pragma unroll 1
    for (u32 row = warp_; row < rows && room > 0; row += V::kStoringWarps, start += row_step) {
#pragma unroll
      for (u32 i = 0; i < kPixels; ++i) {
        if (int(kColumns * i) < room) prefetch_to_l2(residual + start + i * pixel_step);
      }
    }
  }

  FG_DEVICE void write(void* base, i64 offset, const Slice& slice) const {
    Element* target = static_cast<Element*>(base) + offset;
    if constexpr (kHasFewOutputs) {
#pragma unroll
      for (u32 c = 0; c < kSliceChannels; ++c) {
        const Bits<2> element = {{u16(slice.bits.word[c / 2] >> c % 2 * 16)}};
        if (channel_ + c < geometry_.outputs) store(target + c, element);
      }
    } else {
      store(target, slice.bits);
    }
  }

  // The block has all channels of the pixel. The whole warp must call this.
  FG_DEVICE Slice normalised(const Slice& sum) const {
    float squares = 0;
#pragma unroll
    for (u32 c = 0; c < kSliceChannels; ++c) squares += sum[c] * sum[c];
    squares = has_slice_ ? squares : 0;
#pragma unroll
    for (u32 mask = 1; mask < kLanes; mask *= 2)
      squares += bit_cast<float>(shuffle_word_xor(bit_cast<u32>(squares), mask));
    const float mean = squares * (1.0f / V::kOutputs) + parameters_.eps;
    const float inverse = inverse_sqrt(mean < parameters_.least ? parameters_.least : mean);
    const auto activation = activation_with<typename V::StoreActivation>(parameters_.store_slope);
    float values[kSliceChannels];
#pragma unroll
    for (u32 c = 0; c < kSliceChannels; ++c)
      values[c] = activation.value(sum[c] * inverse * weight_[c] + bias_[c]);
    Slice result = Slice::rounded(values);
    result.keep_unconverted();  // keeps the arithmetic out of the stores' branches
    return result;
  }

  const Parameters& parameters_;
  const Geometry& geometry_;
  Shared<V>& shared_;
  const u32 warp_, slice_, column_, channel_;
  const bool has_slice_;
  Floats terms_ = {}, weight_ = {}, bias_ = {};
  RunningMoments<kSliceChannels> moments_;
};
