// Sums the gradients of the small operands. Each backward block sums its share of each of its
// channels, and writes that into a row of channel sums. There is a row for each sample and row
// part. If a gradient needs several rows, they go to scratch memory and sum_rows_kernel.cuh adds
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
  if (p.tensors.slope != nullptr) of_multiplier = p.tensors.grad_slope;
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
  write_table<false>(Table<V, Sums<Real>>(g), sums, g, coord);
  sync_block();  // the channels' entries are written
}

// Adds up the table's entries for each of the block's channels, and calls finish(channel, its index
// in the rows, total) in one thread. Every thread of the block must call it.
template <class V, class Finish>
FG_DEVICE void reduce_channels(const Geometry& g, const ThreadCoord<V>& coord, Task task,
                               Finish finish) {
  using Real = typename V::Real;
  const Table<V, Sums<Real>> table(g);
  const u32 first = task.group_set * g.set_channels + coord.first_channel;
  const u32 count = smaller(g.columns * V::kChannels,
                            smaller(g.set_channels - coord.first_channel, g.channels - first));
  const i64 start = (task.sample * g.row_parts.value + coord.row_part) * g.channels + first;
  reduce_segments<Sums<Real>>(
      count, g.table_rows, [&](u32 channel, u32 i) { return table[channel * g.table_rows + i]; },
      [&](u32 own, const Sums<Real>& total) { finish(first + own, start + own, total); });
}
