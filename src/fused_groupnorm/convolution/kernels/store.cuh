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
  using Activation = Quick<Element, typename V::StoreActivation>;
  static constexpr bool kNormalises = kPresent<typename V::StoreActivation>;
  static constexpr bool kHasFewOutputs = V::kOutputs == kFewOutputs;
  static constexpr u32 kLanes = V::kLanesPerPixel, kColumns = kWarpSize / kLanes;
  static constexpr u32 kPixels = S::kTileWidth / kColumns;  // of a thread, in one row
  static constexpr u32 kBatch = kPixels < 4 ? kPixels : 4;  // taken together, to hide latency
  static constexpr u32 kScale = V::kUpsamples ? 2 : 1;
  static_assert(kPixels * kColumns == S::kTileWidth && kPixels % kBatch == 0 &&
                S::kTileWidth <= kWarpSize);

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
    if constexpr (kNormalises) load_affine();
    Cursor<1> results;
    u32 moments_row = 0;
#pragma unroll 1
    for (u32 index = share.first; index < geometry_.tiles; index += share.stride) {
      const Tile tile = tile_at<V>(index, geometry_);
      const u32 in_sample = index - tile.sample * geometry_.tiles_in_sample;
      if (in_sample < share.stride) {  // this block's first tile of the sample
        const i64 row = i64(tile.sample) * geometry_.parts * V::kOutputs;
        if (has_slice_) terms_ = Slice::load(parameters_.terms, row + channel_);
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
  FG_DEVICE void load_affine() {
    if (!has_slice_) return;
    const Floats weight = Floats::load(parameters_.affine, channel_);
    const Floats bias = Floats::load(parameters_.affine, V::kOutputs + channel_);
#pragma unroll
    for (u32 c = 0; c < kSliceChannels; ++c)
      weight_[c] = Activation::kGain * weight[c], bias_[c] = Activation::kGain * bias[c];
  }

  // Where the thread's first pixel of a tile lies in a result, and how to reach its others.
  struct Place {
    u32 rows, columns;  // of the tile that are inside the result
    int room;           // the thread's pixel i is inside if kColumns * i is less than this
    u32 pixel_bytes;    // from one of its pixels to the next
    i64 start, row_bytes;
    i64 kept_start;  // negative unless the frame is kept
  };

  FG_DEVICE Place place_of(const Tile& tile) const {
    const u32 width = kScale * geometry_.columns.results, bytes = 2 * geometry_.outputs;
    const i64 frame_bytes = i64(kScale * geometry_.rows.results) * width * bytes;
    const u32 y = kScale * (tile.top + warp_) + tile.phase / 2;
    const u32 x = kScale * (tile.left + column_) + tile.phase % 2;
    const i64 in_frame = (i64(y) * width + x) * bytes + 2 * channel_;
    const u32 frames = geometry_.frames.results, dropped = frames - geometry_.kept_frames;
    const u32 kept_frame = tile.sample * geometry_.kept_frames + tile.frame - dropped;
    const u32 columns = smaller(S::kTileWidth, geometry_.columns.results - tile.left);
    return {smaller(kTileHeight, geometry_.rows.results - tile.top),
            columns,
            has_slice_ ? int(columns) - int(column_) : 0,
            kColumns * kScale * bytes,
            (tile.sample * frames + tile.frame) * frame_bytes + in_frame,
            i64(V::kStoringWarps * kScale) * width * bytes,
            tile.frame < dropped ? -1 : kept_frame * frame_bytes + in_frame};
  }

  // Calls visit(i, address) for each pixel of a batch that is inside. `row` is in some tensor.
  template <class Visit>
  FG_DEVICE static void for_each_inside(const Place& place, char* row, u32 first, Visit visit) {
    make_opaque(row);  // so that each address is one multiply-add
#pragma unroll
    for (u32 i = 0; i < kBatch; ++i) {
      if (int(kColumns * (first + i)) < place.room)
        visit(i, row + u64(place.pixel_bytes) * (first + i));
    }
  }

  FG_DEVICE void finish(const Tile& tile, Cursor<1> results) {
    const Place place = place_of(tile);
    char* const residual = kHasFewOutputs ? nullptr : (char*)parameters_.residual;
    Slice ahead[kBatch] = {};  // the next batch's residuals
    const auto fetch = [&](i64 row_start, u32 first) {
      for_each_inside(place, residual + row_start, first,
                      [&](u32 i, char* source) { ahead[i] = Slice::load(source, 0); });
    };
    if (residual && warp_ < place.rows) {
      fetch(place.start, 0);
      prefetch(place, residual);
    }

    shared_.result_queue.wait_until_full(results);
    i64 start = place.start;
#pragma unroll 1
    for (u32 row = warp_; row < place.rows; row += V::kStoringWarps, start += place.row_bytes) {
#pragma unroll
      for (u32 first = 0; first < kPixels; first += kBatch) {
        Slice sums[kBatch];
        add_up(sums, ahead, &shared_.results[row][column_ + kColumns * first][has_slice_ * slice_]);
        if (residual && first + kBatch < kPixels) fetch(start, first + kBatch);
        if (residual && first + kBatch == kPixels && row + V::kStoringWarps < place.rows)
          fetch(start + place.row_bytes, 0);
        const auto write_to = [&](void* tensor, i64 row_start) {
          for_each_inside(place, static_cast<char*>(tensor) + row_start, first,
                          [&](u32 i, char* target) { write(target, sums[i]); });
        };
        if (!kNormalises || parameters_.sum) write_to(parameters_.sum, start);
        if constexpr (V::kGathersMoments) gather(sums, place, first);
        if constexpr (kNormalises) {
          normalise(sums);
          write_to(parameters_.normalised, start);
          if (place.kept_start >= 0)
            write_to(parameters_.kept, start - place.start + place.kept_start);
        }
      }
    }
    shared_.result_queue.mark_empty(0);
  }

  // Few loads fit in the registers, so each must be quick. Here a lane takes a whole pixel.
  FG_DEVICE void prefetch(const Place& place, const char* residual) const {
    const u32 lane = thread_index() % kWarpSize;
    if (lane >= place.columns) return;
    const char* pixel = residual + place.start - 16 * slice_ +
                        i64(int(lane - column_)) * (place.pixel_bytes / kColumns);
#pragma unroll 1
    for (u32 row = warp_; row < place.rows; row += V::kStoringWarps, pixel += place.row_bytes) {
#pragma unroll
      for (u32 byte = 0; byte < 2 * V::kOutputs; byte += 64) prefetch_to_l2(pixel + byte);
    }
  }

  // It rounds after each sum, as stock does.
  FG_DEVICE void add_up(Slice (&sums)[kBatch], const Slice (&residuals)[kBatch],
                        const Bits<16>* products) const {
#pragma unroll
    for (u32 i = 0; i < kBatch; ++i) sums[i].bits = products[i * kColumns * S::kResultPitch];
#pragma unroll
    for (u32 i = 0; i < kBatch; ++i) {
#pragma unroll
      for (u32 w = 0; w < 4; ++w) {
        u32& pair = sums[i].bits.word[w];
        pair = add_pairs<Element>(add_pairs<Element>(pair, terms_.bits.word[w]),
                                  residuals[i].bits.word[w]);
      }
    }
  }

  FG_DEVICE void write(char* target, const Slice& slice) const {
    if constexpr (kHasFewOutputs) {
#pragma unroll
      for (u32 c = 0; c < kSliceChannels; ++c) {
        const Bits<2> element = {{u16(slice.bits.word[c / 2] >> c % 2 * 16)}};
        if (channel_ + c < geometry_.outputs) store(target + 2 * c, element);
      }
    } else {
      store(target, slice.bits);
    }
  }

  FG_DEVICE void gather(const Slice (&sums)[kBatch], const Place& place, u32 first) {
    if (first == 0 && place.room > 0) moments_.start_at(sums[0]);
    if (place.columns == S::kTileWidth) {  // a branch for each pixel costs half as much again
#pragma unroll
      for (const Slice& sum : sums) moments_.add(sum);
    } else {
#pragma unroll
      for (u32 i = 0; i < kBatch; ++i) {
        if (int(kColumns * (first + i)) < place.room) moments_.add(sums[i]);
      }
    }
  }

  // The block has all channels of these pixels. The whole warp must call this.
  FG_DEVICE void normalise(Slice (&slices)[kBatch]) const {
    float squares[kBatch] = {};
#pragma unroll
    for (u32 i = 0; i < kBatch; ++i) {
#pragma unroll
      for (u32 c = 0; c < kSliceChannels; ++c) squares[i] += slices[i][c] * slices[i][c];
      squares[i] = has_slice_ ? squares[i] : 0;
      if constexpr (V::kStoringRegisters < kEvenRegisters) slices[i].keep_unconverted();
    }
#pragma unroll
    for (u32 mask = 1; mask < kLanes; mask *= 2) {
#pragma unroll
      for (float& sum : squares) sum += bit_cast<float>(shuffle_word_xor(bit_cast<u32>(sum), mask));
    }
#pragma unroll
    for (u32 i = 0; i < kBatch; ++i) {
      const float mean = squares[i] * (1.0f / V::kOutputs) + parameters_.eps;
      const float inverse = inverse_sqrt(mean < parameters_.least ? parameters_.least : mean);
      float values[kSliceChannels];
#pragma unroll
      for (u32 c = 0; c < kSliceChannels; ++c) {
        const float z = slices[i][c] * inverse * weight_[c] + bias_[c];
        values[c] = Activation::value(z, parameters_.store_slope);
      }
      slices[i] = Slice::rounded(values);
      slices[i].keep_unconverted();  // keeps the arithmetic out of the stores' branches
    }
  }

  const Parameters& parameters_;
  const Geometry& geometry_;
  Shared<V>& shared_;
  const u32 warp_, slice_, column_, channel_;
  const bool has_slice_;
  Slice terms_ = {};
  float weight_[kSliceChannels] = {}, bias_[kSliceChannels] = {};
  RunningMoments<kSliceChannels> moments_;
};
