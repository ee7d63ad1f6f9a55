// The helper kernel that follows a backward kernel, and adds up its rows of channel sums. It starts
// early and waits, so all that it does after the wait adds to the call's time.
#pragma once

#include "passes/channel_sums.cuh"

// Adds up `count` rows of one channel, which are `stride` apart.
template <class Real>
FG_DEVICE Sums<Real> sum_own_rows(const Sums<Real>* next, i64 stride, int count) {
  Sums<Real> total = {};
#pragma unroll 1
  for (; count > 0; count -= kRowBatch) {
    // The compiler moves a wait to the start of its basic block. Inside the loop, it lets all the
    // set-up, with its slow first reads of the parameters, overlap the backward kernel.
    wait_for_previous_kernel();
    Sums<Real> batch[kRowBatch], batch_total = {};
#pragma unroll
    for (int i = 0; i < int(kRowBatch); ++i, next += stride)
      batch[i] = i < count ? load_partial(next) : Sums<Real>{};
#pragma unroll
    for (const Sums<Real>& sums : batch) batch_total = merge(batch_total, sums);
    total = merge(total, batch_total);
  }
  return total;
}

// Adds up the values of threads that are a multiple of `columns` apart, a power of two. The first
// `columns` threads get the totals. Every thread of the block must call it.
template <class T>
FG_DEVICE T sum_columns(T value, u32 columns) {
  if (columns == kSmallKernelThreads) return value;
#pragma unroll
  for (u32 distance = kWarpSize / 2; distance > 0; distance /= 2) {
    if (distance >= columns) value = merge(value, shuffle_down(value, distance));
  }
  T* own = shared_at<T>(0) + thread_index();
  *own = value;
  sync_block();  // every warp's totals are written
  if (thread_index() >= columns) return value;
#pragma unroll
  for (u32 distance = kWarpSize; distance < kSmallKernelThreads; distance += kWarpSize) {
    if ((distance & (columns - 1)) == 0) value = merge(value, own[distance]);
  }
  return value;
}

// Adds up one family's rows. Each block takes a power-of-two number of channels. The order of the
// additions depends only on the launch, so results repeat bit for bit.
template <class Real, class T>
FG_DEVICE void sum_rows_of(const GradientPair<T>& pair, const Parameters& parameters) {
  const Geometry& g = parameters.geometry;
  const u32 block = block_index() - pair.rows.first_block, columns = pair.rows.columns;
  // A family with blocks is always wanted. Asking reads its addresses before the wait.
  if (block >= pair.rows.blocks || !pair.is_wanted()) return;
  const u32 channels = g.operand_channels.value;
  const int shift = ceil_log2(columns);
  const u32 column_thread = thread_index() >> shift, column_threads = kSmallKernelThreads >> shift;
  const u32 blocks_per_sample = (channels + columns - 1) >> shift;
  const i64 sample = block / blocks_per_sample;
  const u32 channel = block % blocks_per_sample * columns + (thread_index() & (columns - 1));
  const i64 rows = (pair.rows.per_sample ? 1 : g.samples) * g.row_parts.value * g.packed_rows;
  const auto* first =
      reinterpret_cast<const Sums<Real>*>(parameters.tensors.scratch + pair.rows.offset) +
      (sample * rows + column_thread) * channels + channel;
  int count = (rows - column_thread + column_threads - 1) >> ceil_log2(column_threads);
  if (channel >= channels) count = 0;

  const auto own = sum_own_rows(first, i64(column_threads) * channels, count);
  const auto total = sum_columns(own, columns);
  if (column_thread == 0 && channel < channels) pair.store(sample * channels + channel, total);
}

// Each family has its own range of blocks.
template <class V>
FG_DEVICE void sum_rows(const Parameters& parameters) {
  using Real = typename V::Real;
  sum_rows_of<Real>(affine_gradients<V>(parameters), parameters);
  if constexpr (kPresent<typename V::Modulation>)
    sum_rows_of<Real>(modulation_gradients<V>(parameters), parameters);
  if constexpr (kPresent<typename V::Add>)
    sum_rows_of<Real>(add_gradient<V>(parameters), parameters);
}
