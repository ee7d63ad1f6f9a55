// Which elements a thread owns. In both layouts it keeps the same channels and steps along the
// spatial dimension, so its coefficients are constants of the inner loops.
#pragma once

#include "common/parameters.cuh"

// A thread's place in its team, which is the same in every task.
template <class V>
struct ThreadCoord {
  u32 team, member, row_part, column, column_thread;
  u32 first_channel;  // of this block, counted from the start of the group_set
  u32 channel;        // of this thread, likewise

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

  // Counted from the start of the group_set.
  FG_DEVICE u32 group(const Geometry& g, int bundle) const {
    if (V::kMostGroups == 1) return 0;
    u32 first = channel;
    make_opaque(first);  // or every bundle's group takes a register for the whole kernel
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

// Vectors that are g.step_stride apart. Zero or fewer steps are none.
struct Run {
  i64 offset;
  int steps;
};

// A thread's share of one task.
template <class V>
struct Fragment : Run {
  u32 channel;
  u32 team_thread;    // among the threads of the whole team that share the column
  bool has_channels;  // false in threads that pad a block or a group_set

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
      if constexpr (V::kHasEdges && !V::kIsLagged) {  // so that warps start on cache lines
        team_thread += -((u32(row_start) + head()) / V::kWidth) & g.rotation_mask;
        if (team_thread >= team_threads(g)) team_thread -= team_threads(g);
      }
      offset = row_start + head() + team_thread * V::kWidth;
    }
    steps = has_channels ? g.base_steps + (team_thread < longer_threads(g)) : 0;
  }

  // How many elements of one group the whole block has. A row with edges must have the block to
  // itself, with a column_thread for each edge.
  FG_DEVICE u32 block_group_elements(const Geometry& g, const ThreadCoord<V>& coord) const {
    const u32 channels = smaller(smaller(g.columns * V::kChannels, g.group_channels.value),
                                 g.set_channels - coord.first_channel);
    const u32 threads_before = smaller(coord.row_part * g.column_threads, longer_threads(g));
    const u32 vectors = g.column_threads * g.base_steps +
                        smaller(longer_threads(g) - threads_before, g.column_threads);
    return channels * vectors * (V::kWidth / V::kChannels) + (coord.row_part == 0 ? edges(g) : 0);
  }

  // A contiguous row need not start or end on a vector. The elements outside are its edges.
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

  FG_DEVICE u32 head() const { return V::kHasEdges ? -u32(row_start) % V::kWidth : 0; }

  // A row with a long head holds one vector fewer.
  FG_DEVICE u32 longer_threads(const Geometry& g) const {
    return g.longer_threads - (head() > u32(g.spatial) % V::kWidth);
  }
};
