// Which elements a thread owns. In both layouts it keeps the same channels and steps along the
// spatial dimension, so its coefficients are constants of the inner loops.
#pragma once

#include "common/parameters.cuh"

// A thread's place in its team, which is the same in every domain.
template <class V>
struct Seat {
  u32 team, member, row_part, column, lane;
  u32 first_channel;  // of this block, counted from the start of the slab
  u32 channel;        // of this thread, likewise

  FG_DEVICE Seat(const Geometry& g, u32 block, bool is_alone = false) {
    team = is_alone ? block : g.team_size.divide(block);
    member = is_alone ? 0 : g.team_size.rest(block);
    const u32 column_part = g.row_parts.divide(member);
    row_part = g.row_parts.rest(member);
    const u32 major = g.adjacent_threads.divide(thread_index());
    const u32 minor = g.adjacent_threads.rest(thread_index());
    column = V::kChannelsLast ? minor : major;
    lane = V::kChannelsLast ? major : minor;
    first_channel = column_part * g.columns * V::kChannels;
    channel = first_channel + column * V::kChannels;
  }

  FG_DEVICE Domain first_domain(const Geometry& g) const {
    return {g.slabs.divide(team), g.slabs.rest(team)};
  }

  // Counted from the start of the slab.
  FG_DEVICE u32 group(const Geometry& g, int bundle) const {
    if (V::kMostGroups == 1) return 0;
    u32 first = channel;
    make_opaque(first);  // or every bundle's group takes a register for the whole kernel
    first += bundle * V::kBundleChannels;
    return g.group_channels.divide(V::kGroupsRecur ? g.operand_channels.rest(first) : first);
  }
};

FG_DEVICE Domain advance(Domain domain, Domain distance, const Geometry& g) {
  const u32 slab = domain.slab + distance.slab;
  const bool wraps = slab >= g.slabs.value;
  return {domain.sample + distance.sample + wraps, wraps ? slab - g.slabs.value : slab};
}

// Vectors that are g.step_stride apart. Zero or fewer steps are none.
struct Run {
  i64 offset;
  int steps;
};

// A thread's share of one domain.
template <class V>
struct Tile : Run {
  u32 channel;
  u32 team_lane;      // among the threads of the whole team that share the column
  bool has_channels;  // false in threads that pad a block or a slab

  FG_DEVICE Tile(const Geometry& g, const Seat<V>& seat, Domain domain) {
    channel = domain.slab * g.slab_channels + seat.channel;
    has_channels = (V::kChannelsLast ? seat.lane < g.lanes : seat.column < g.columns) &
                   (seat.channel < g.slab_channels) & (channel < g.channels);
    if constexpr (V::kStreams) has_channels &= domain.sample < g.samples;
    team_lane = seat.row_part * g.lanes + seat.lane;
    if constexpr (V::kChannelsLast) {
      offset = (domain.sample * g.spatial + team_lane) * g.channels + channel;
    } else {
      row_start = (domain.sample * g.channels + channel) * g.spatial;
      if constexpr (V::kHasEdges && !V::kStreams) {  // so that warps start on cache lines
        team_lane += -((u32(row_start) + head()) / V::kWidth) & g.rotation_mask;
        if (team_lane >= team_lanes(g)) team_lane -= team_lanes(g);
      }
      offset = row_start + head() + team_lane * V::kWidth;
    }
    steps = has_channels ? g.base_steps + (team_lane < longer_lanes(g)) : 0;
  }

  // How many elements of one group the whole block has. A row with edges must have the block to
  // itself, with a lane for each edge.
  FG_DEVICE u32 block_group_elements(const Geometry& g, const Seat<V>& seat) const {
    const u32 channels = smaller(smaller(g.columns * V::kChannels, g.group_channels.value),
                                 g.slab_channels - seat.first_channel);
    const u32 lanes_before = smaller(seat.row_part * g.lanes, longer_lanes(g));
    const u32 vectors = g.lanes * g.base_steps + smaller(longer_lanes(g) - lanes_before, g.lanes);
    return channels * vectors * (V::kWidth / V::kChannels) + (seat.row_part == 0 ? edges(g) : 0);
  }

  // A contiguous row need not start or end on a vector. The elements outside are its edges.
  FG_DEVICE u32 edges(const Geometry& g) const {
    if (!V::kHasEdges || !has_channels) return 0;
    return head() + (u32(g.spatial) - head()) % V::kWidth;
  }

  FG_DEVICE i64 edge_offset(const Geometry& g, u32 edge) const {
    return row_start + (edge < head() ? edge : g.spatial - (edges(g) - edge));
  }

  FG_DEVICE static u32 team_lanes(const Geometry& g) { return g.row_parts.value * g.lanes; }

  template <class Visit>
  FG_DEVICE void for_each_edge(const Geometry& g, Visit visit) const {
    if constexpr (V::kHasEdges) {
#pragma unroll 1
      for (u32 edge = team_lane; edge < edges(g); edge += team_lanes(g)) {
        visit(edge_offset(g, edge));
      }
    }
  }

 private:
  i64 row_start;

  FG_DEVICE u32 head() const { return V::kHasEdges ? -u32(row_start) % V::kWidth : 0; }

  // A row with a long head holds one vector fewer.
  FG_DEVICE u32 longer_lanes(const Geometry& g) const {
    return g.longer_lanes - (head() > u32(g.spatial) % V::kWidth);
  }
};
