// The position kernel runs either pass of the RMS norm over each position's channels. A block holds
// a tile in registers, so it needs nothing from any other block. In forward each row part of a
// sample is one tile. In backward they take its tiles in turn.
//
// If the channels are too many for one block, each column part still sums all of them, by reading
// the other parts too, and writes only its own.
#pragma once

#include "passes/positions.cuh"

// What reduce_segments adds up here.
template <class Real>
struct PlainSum {
  Real value;
};

template <class Real>
FG_DEVICE PlainSum<Real> merge(const PlainSum<Real>& a, const PlainSum<Real>& b) {
  return {a.value + b.value};
}

template <class V, template <class> class PassTemplate>
FG_DEVICE void position_kernel(const Parameters& parameters) {
  using Real = typename V::Real;
  const Geometry& g = parameters.geometry;
  const ThreadCoord<V> coord(g, block_index());
  PassTemplate<V> pass(parameters, coord, coord.first_channel);
  const PatchPlace<V>& place = pass.place;
  auto* const table = shared_at<PlainSum<Real>>(0);
  auto* const totals = shared_at<Real>(g.totals_offset);
  const u32 pitch = g.columns | 1;  // odd, so that the rows start in different banks
  const i64 positions = place.tile_positions();

#pragma unroll 1
  for (i64 tile = coord.row_part * positions; tile < g.spatial;
       tile += g.row_parts.value * positions) {
    Real own[V::kPositions] = {};
    if constexpr (V::kHasColumnParts) {
#pragma unroll 1
      for (u32 first = 0; first < g.channels; first += g.columns * V::kChannels) {
        if (first == coord.first_channel) continue;
        PassTemplate<V> other(parameters, coord, first);
        other.load(tile);
        other.add_up(tile, own);
      }
    }
    pass.load(tile);
    if (g.prefetch_steps > 0) pass.prefetch(tile + g.prefetch_distance.sample * positions);
    pass.add_up(tile, own);

#pragma unroll
    for (int p = 0; p < V::kPositions; ++p) {
      if (place.is_used) table[place.slot(p) * pitch + coord.column] = {own[p]};
    }
    sync_block();  // the table is written, and the last tile's totals have been read
    reduce_segments<PlainSum<Real>>(
        smaller(positions, g.spatial - tile), g.columns,
        [&](u32 slot, u32 column) { return table[slot * pitch + column]; },
        [&](u32 slot, PlainSum<Real> sum) {
          totals[slot] = pass.conclude(tile + slot, sum.value);
        });
    sync_block();  // the totals are written, and the table has been read
#pragma unroll
    for (int p = 0; p < V::kPositions; ++p) {
      if (place.is_used && tile + place.slot(p) < g.spatial) own[p] = totals[place.slot(p)];
    }
    pass.apply(tile, own);
    if constexpr (!V::kIsBackward) break;  // a loop's invariants would cost it registers
  }
  pass.write_small_gradients();
}
