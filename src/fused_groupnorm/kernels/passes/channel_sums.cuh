// Sums the gradients of the small operands. Each backward block sums its share of each of its
// channels, and writes that into a row of channel sums. There is a row for each sample and row
// part. If a gradient needs several rows, they go to scratch memory and the sum_rows kernel adds
// them up. The sums of packed rows lie in memory just as that many ordinary rows would.
#pragma once

#include "common/vector.cuh"
#include "reduce/block.cuh"

// The outputs for one family's gradients, which are the two fields of a Sums.
template <class T>
struct GradientPair {
  void *of_plain, *of_product;  // either may be null
  const RowLayout& rows;

  FG_DEVICE bool is_wanted() const { return of_plain != nullptr || of_product != nullptr; }

  template <class Real>
  FG_DEVICE void store(i64 at, const Sums<Real>& sums) const {
    if (of_plain != nullptr) store_rounded<T>(of_plain, at, sums.plain);
    if (of_product != nullptr) store_rounded<T>(of_product, at, sums.product);
  }

  // Writes into the rows in scratch memory or, if one row is enough, straight into the gradients.
  // `at` counts from the start of the first row.
  template <class Real>
  FG_DEVICE void store_in_row(char* scratch, i64 at, const Sums<Real>& sums) const {
    if (rows.offset < 0) {
      store(at, sums);
    } else {
      store_partial(reinterpret_cast<Sums<Real>*>(scratch + rows.offset) + at, sums);
    }
  }
};

template <class V>
FG_DEVICE GradientPair<typename V::Affine> affine_gradients(const Parameters& p) {
  return {p.tensors.grad_bias, p.tensors.grad_weight, p.geometry.affine_rows};
}

template <class V>
FG_DEVICE GradientPair<typename V::Modulation> modulation_gradients(const Parameters& p) {
  void* of_multiplier = p.tensors.factor != nullptr ? p.tensors.grad_factor : p.tensors.grad_scale;
  return {p.tensors.grad_shift, of_multiplier, p.geometry.modulation_rows};
}

template <class V>
FG_DEVICE GradientPair<typename V::Add> add_gradient(const Parameters& p) {
  return {p.tensors.grad_add, nullptr, p.geometry.add_rows};
}

// Puts the threads' sums of each channel into the table. Every thread of the block must call it.
template <class V, class Real>
FG_DEVICE void tabulate_channels(Sums<Real> (&sums)[V::kChannels], const Geometry& g,
                                 const ThreadCoord<V>& coord) {
  sync_block();  // the table's last entries have been read
  write_table<false>(shared_at<Sums<Real>>(g.table_offset), sums, g, coord);
  sync_block();  // the channels' entries are written
}

// Adds up the table's entries for each of the block's channels, and calls finish(channel, its index
// in the rows, total) in one thread. Every thread of the block must call it.
template <class V, class Finish>
FG_DEVICE void reduce_channels(const Geometry& g, const ThreadCoord<V>& coord, Task task,
                               Finish finish) {
  using Real = typename V::Real;
  const auto* table = shared_at<Sums<Real>>(g.table_offset);
  const u32 first = task.group_set * g.set_channels + coord.first_channel;
  const u32 count = smaller(g.columns * V::kChannels,
                            smaller(g.set_channels - coord.first_channel, g.channels - first));
  const i64 start = (task.sample * g.row_parts.value + coord.row_part) * g.channels + first;
  reduce_segments<Sums<Real>>(
      count, g.table_rows, [&](u32 channel, u32 i) { return table[channel * g.table_rows + i]; },
      [&](u32 own, const Sums<Real>& total) { finish(first + own, start + own, total); });
}

// Adds up one family's rows. Each block takes a power-of-two number of channels. The order of the
// additions depends only on the launch, so results repeat bit for bit.
template <class Real, class T>
FG_DEVICE void sum_rows_of(const GradientPair<T>& pair, const Parameters& parameters) {
  const Geometry& g = parameters.geometry;
  const u32 block = block_index() - pair.rows.first_block, columns = pair.rows.columns;
  if (block >= pair.rows.blocks) return;
  const u32 channels = g.operand_channels.value;
  const int shift = ceil_log2(columns);
  const u32 column = thread_index() & (columns - 1), column_thread = thread_index() >> shift;
  const u32 column_threads = block_threads() >> shift;
  const u32 blocks_per_sample = (channels + columns - 1) >> shift;
  const i64 sample = block / blocks_per_sample;
  const u32 first = block % blocks_per_sample * columns, channel = first + column;
  const i64 row_count = (pair.rows.per_sample ? 1 : g.samples) * g.row_parts.value * g.packed_rows;
  const auto* rows =
      reinterpret_cast<const Sums<Real>*>(parameters.tensors.scratch + pair.rows.offset) +
      sample * row_count * channels + channel;
  const i64 start = sample * channels + first;

  wait_for_previous_kernel();
  Sums<Real> total = {};
#pragma unroll 1
  for (i64 row = column_thread; channel < channels && row < row_count;
       row += kRowBatch * column_threads) {
    Sums<Real> batch[kRowBatch], batch_total = {};
#pragma unroll
    for (u32 i = 0; i < kRowBatch; ++i) {
      const i64 own = row + i * column_threads;
      batch[i] = own < row_count ? load_partial(rows + own * channels) : Sums<Real>{};
    }
#pragma unroll
    for (const Sums<Real>& sums : batch) batch_total = merge(batch_total, sums);
    total = merge(total, batch_total);
  }

  if (column_threads == 1) {
    if (channel < channels) pair.store(start + column, total);
    return;
  }
  auto* table = shared_at<Sums<Real>>(0);
  table[column * column_threads + column_thread] = total;
  sync_block();  // every thread's total is written
  reduce_segments<Sums<Real>>(
      smaller(columns, channels - first), column_threads,
      [&](u32 own, u32 i) { return table[own * column_threads + i]; },
      [&](u32 own, const Sums<Real>& sums) { pair.store(start + own, sums); });
}

// The helper kernel that follows a backward kernel. Each family has its own range of blocks.
template <class V>
FG_DEVICE void sum_rows(const Parameters& parameters) {
  using Real = typename V::Real;
  sum_rows_of<Real>(affine_gradients<V>(parameters), parameters);
  if constexpr (kPresent<typename V::Modulation>)
    sum_rows_of<Real>(modulation_gradients<V>(parameters), parameters);
  if constexpr (kPresent<typename V::Add>)
    sum_rows_of<Real>(add_gradient<V>(parameters), parameters);
}
