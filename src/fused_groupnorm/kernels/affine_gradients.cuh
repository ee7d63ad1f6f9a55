// The gradients of weight and bias, from the rows of channel sums that the backward pass left.
#pragma once

#include "reduce.cuh"
#include "vector.cuh"

template <class Real>
FG_DEVICE GradientSums<Real>* channel_sum_rows(const Tensors& tensors, const Geometry& g) {
  return reinterpret_cast<GradientSums<Real>*>(tensors.scratch + g.channel_sums_offset);
}

template <class Affine, class Real>
FG_DEVICE void store_affine_gradients(const Tensors& tensors, u32 channel,
                                      const GradientSums<Real>& sums) {
  if (tensors.grad_weight != nullptr)
    store_rounded<Affine>(tensors.grad_weight, channel, sums.times_normalised);
  if (tensors.grad_bias != nullptr) store_rounded<Affine>(tensors.grad_bias, channel, sums.plain);
}

// A block adds up g.sum_columns channels, a power of two, in an order fixed by the launch alone.
template <class Real, class Affine>
FG_DEVICE void sum_affine_gradients(const Parameters& parameters) {
  using Sums = GradientSums<Real>;
  constexpr int kBatch = 8;  // loads in flight; summing them apart also limits drift
  const Geometry& g = parameters.geometry;
  const int shift = ceil_log2(g.sum_columns);
  const u32 column = thread_index() & (g.sum_columns - 1), lane = thread_index() >> shift;
  const u32 lanes = block_threads() >> shift;
  const u32 first = block_index() * g.sum_columns, channel = first + column;
  const Sums* rows = channel_sum_rows<Real>(parameters.tensors, g);
  const i64 row_count = g.samples * g.row_parts.value;

  wait_for_previous_kernel();
  Sums total = {};
#pragma unroll 1
  for (i64 row = lane; channel < g.channels && row < row_count; row += kBatch * lanes) {
    Sums batch[kBatch], batch_total = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const i64 own = row + i * lanes;
      batch[i] = own < row_count ? load_partial(rows + own * g.channels + channel) : Sums{};
    }
#pragma unroll
    for (const Sums& sums : batch) batch_total = merge(batch_total, sums);
    total = merge(total, batch_total);
  }

  if (lanes == 1) {
    if (channel < g.channels) store_affine_gradients<Affine>(parameters.tensors, channel, total);
    return;
  }
  Sums* table = shared_at<Sums>(0);
  table[column * lanes + lane] = total;
  sync_block();  // every lane's total is written
  reduce_segments<Sums>(
      smaller(g.sum_columns, g.channels - first), lanes,
      [&](u32 own, u32 i) { return table[own * lanes + i]; },
      [&](u32 own, const Sums& sums) {
        store_affine_gradients<Affine>(parameters.tensors, first + own, sums);
      });
}
