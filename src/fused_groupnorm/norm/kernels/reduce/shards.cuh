// Support for sharded tensors. Each shard runs the two kernels of the split strategy, and between
// them the caller collects the totals of all shards.
#pragma once

#include "reduce/exchange.cuh"

// This helper kernel follows SplitReduce, with one block for each team. It merges the team's
// partials, and writes the shard's totals to tensors.totals for the caller.
template <class Partial>
FG_DEVICE void export_totals(const Parameters& parameters) {
  const Geometry& g = parameters.geometry;
  const u32 sample = block_index() / g.group_sets;
  const u32 first = (block_index() - sample * g.group_sets.value) * g.set_groups;
  const auto* slots = reinterpret_cast<const Partial*>(parameters.tensors.scratch) +
                      i64(block_index()) * (g.set_groups * g.team_blocks.value);
  auto* totals = static_cast<Partial*>(parameters.tensors.totals) + i64(sample) * g.groups + first;
  wait_for_previous_kernel();
  reduce_segments<Partial>(
      smaller(g.set_groups, g.groups - first), g.team_blocks.value,
      [&](u32 group, u32 member) {
        return load_partial(slots + group * g.team_blocks.value + member);
      },
      [&](u32 group, const Partial& total) { store_partial(totals + group, total); });
}

// A shard may be tiny, with a mean far from the rest. Starting from the larger side keeps the
// change of the mean within a standard deviation, which bounds its rounding error.
template <class Real>
FG_DEVICE Moments<Real> merge_shards(const Moments<Real>& a, const Moments<Real>& b) {
  return a.count >= b.count ? merge(a, b) : merge(b, a);
}

template <class Real>
FG_DEVICE Sums<Real> merge_shards(const Sums<Real>& a, const Sums<Real>& b) {
  return merge(a, b);
}

// Takes the place of SplitApply. It merges the totals of all shards, which the caller supplies.
template <class V, class Partial>
struct ImportTotals : Exchange<V, Partial> {
  using Exchange<V, Partial>::Exchange;
  static constexpr bool kReduces = false;

  template <class Conclude>
  FG_DEVICE void gather(Task task, Conclude conclude) {
    const Geometry& g = this->g;
    const Tensors& tensors = this->parameters.tensors;
    const u32 first = task.group_set * g.set_groups;
    const auto* totals = static_cast<const Partial*>(tensors.totals) + first;
    const auto read = [&](u32 group, u32 shard) {
      return load_partial(totals + (shard * g.samples + task.sample) * g.groups + group);
    };
    // One thread merges a group's shards in order, whatever the block size, because every rank must
    // get the same bits.
    const u32 groups = smaller(g.set_groups, g.groups - first);
#pragma unroll 1
    for (u32 group = thread_index(); group < groups; group += block_threads()) {
      Partial total = read(group, 0);
#pragma unroll 1
      for (u32 shard = 1; shard < u32(tensors.shards); ++shard)
        total = merge_shards(total, read(group, shard));
      conclude(group, total);
    }
  }
};
