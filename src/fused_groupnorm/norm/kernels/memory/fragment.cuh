// Maps a thread to the elements that it owns. In both layouts a thread keeps the same channels and
// steps along the spatial dimension, so its coefficients are constant in the inner loops.
#pragma once

#include "base/parameters.cuh"

// A thread's position in its team, which is the same for every task. `member` is its block's index
// in the team, and `column_thread` is its index among the block's threads of the same column.
template <class V>
struct ThreadCoord {
  u32 team, member, row_part, column, column_thread;
  u32 first_channel;  // the block's first, counted from the start of the group set
  u32 channel;        // the thread's first, counted likewise

  FG_DEVICE ThreadCoord(const Geometry& g, u32 block, bool is_alone = false) {
    team = is_alone ? block : block / g.team_blocks;
    member = is_alone ? 0 : block % g.team_blocks;
    const u32 column_part = member / g.row_parts;
    row_part = member % g.row_parts;
    const u32 major = thread_index() / g.adjacent_threads;
    const u32 minor = thread_index() % g.adjacent_threads;
    column = V::kChannelsLast ? minor : major;
    column_thread = V::kChannelsLast ? major : minor;
    first_channel = column_part * g.columns * V::kChannels;
    channel = first_channel + column * V::kChannels;
  }

  FG_DEVICE Task first_task(const Geometry& g) const {
    return {team / g.group_sets, team % g.group_sets};
  }

  // Returns the group of one of the thread's bundles, counted from the start of the group set.
  FG_DEVICE u32 group(const Geometry& g, int bundle) const {
    if (V::kMostGroups == 1) return 0;
    u32 first = channel;
    // Recompute the group each time. Otherwise each bundle's takes a register for the whole kernel.
    make_opaque(first);
    first += bundle * V::kBundleChannels;
    return (V::kGroupsInterleave ? first % g.operand_channels : first) / g.group_channels;
  }
};

FG_DEVICE Task advance(Task task, Task distance, const Geometry& g) {
  const u32 group_set = task.group_set + distance.group_set;
  const bool wraps = group_set >= g.group_sets.value;
  return {task.sample + distance.sample + wraps,
          wraps ? group_set - g.group_sets.value : group_set};
}

// A sequence of `steps` vectors that are g.step_stride elements apart. It is empty if steps <= 0.
struct Run {
  i64 offset;
  int steps;
};

// One thread's share of one task: a run of vectors, and any edges.
template <class V>
struct Fragment : Run {
  u32 channel;
  u32 team_thread;    // its index among all the team's threads of this column
  bool has_channels;  // false in threads that only pad a block or a group set

  FG_DEVICE Fragment(const Geometry& g, const ThreadCoord<V>& coord, Task task) {
    channel = task.group_set * g.set_channels + coord.channel;
    has_channels =
        (V::kChannelsLast ? coord.column_thread < g.column_threads : coord.column < g.columns) &
        (coord.channel < g.set_channels) & (channel < g.channels);
    if constexpr (V::kIsLagged) has_channels &= task.sample < g.samples;
    team_thread = coord.row_part * g.column_threads + coord.column_thread;
    if constexpr (V::kChannelsLast) {
      offset = (task.sample * g.spatial + team_thread) * g.channels + channel;
    } else {
      row_start = (task.sample * g.channels + channel) * g.spatial;
      if constexpr (V::kHasEdges && !V::kIsLagged) {  // rotate, to start warps on cache lines
        team_thread += -((u32(row_start) + head()) / V::kWidth) & g.rotation_mask;
        if (team_thread >= team_threads(g)) team_thread -= team_threads(g);
      }
      offset = row_start + head() + team_thread * V::kWidth;
    }
    steps = has_channels ? g.base_steps + (team_thread < longer_threads(g)) : 0;
  }

  // Returns how many elements of one group the whole block has. If rows have edges, the block must
  // have a single column, with at least one thread for each edge.
  FG_DEVICE u32 block_group_elements(const Geometry& g, const ThreadCoord<V>& coord) const {
    const u32 channels = smaller(smaller(g.columns * V::kChannels, g.group_channels.value),
                                 g.set_channels - coord.first_channel);
    const u32 threads_before = smaller(coord.row_part * g.column_threads, longer_threads(g));
    const u32 vectors = g.column_threads * g.base_steps +
                        smaller(longer_threads(g) - threads_before, g.column_threads);
    return channels * vectors * (V::kWidth / V::kChannels) + (coord.row_part == 0 ? edges(g) : 0);
  }

  // Returns how many edges the row has. A contiguous row need not start or end on a vector
  // boundary, and its edges are the elements outside its aligned vectors.
  FG_DEVICE u32 edges(const Geometry& g) const {
    if (!V::kHasEdges || !has_channels) return 0;
    return head() + (u32(g.spatial) - head()) % V::kWidth;
  }

  FG_DEVICE i64 edge_offset(const Geometry& g, u32 edge) const {
    return row_start + (edge < head() ? edge : g.spatial - (edges(g) - edge));
  }

  FG_DEVICE static u32 team_threads(const Geometry& g) {
    return g.row_parts.value * g.column_threads;
  }

  template <class Visit>
  FG_DEVICE void for_each_edge(const Geometry& g, Visit visit) const {
    if constexpr (V::kHasEdges) {
#pragma unroll 1
      for (u32 edge = team_thread; edge < edges(g); edge += team_threads(g)) {
        visit(edge_offset(g, edge));
      }
    }
  }

 private:
  i64 row_start;

  // Returns how many elements precede the row's first aligned vector.
  FG_DEVICE u32 head() const { return V::kHasEdges ? -u32(row_start) % V::kWidth : 0; }

  // Returns how many of the column's threads take one step more than g.base_steps. A row whose head
  // is longer than spatial % width has one vector fewer than the others.
  FG_DEVICE u32 longer_threads(const Geometry& g) const {
    return g.longer_threads - (head() > u32(g.spatial) % V::kWidth);
  }
};
