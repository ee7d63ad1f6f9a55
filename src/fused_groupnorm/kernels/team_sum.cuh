// The register kernel's strategies: how every thread of a team gets its groups' Sums.
//
// A slab has at most V::kMostGroups groups here, so its sums are a few numbers, kValues. Lane i of
// every warp ends up with the total of number i % kValues. The order of the additions is fixed, and
// all copies of a total have the same bits, so the whole team may branch on them.
#pragma once

#include "messages.cuh"
#include "moments.cuh"
#include "tile.cuh"

// How often a kernel may sum. Each time has its own memory, so that none needs a second barrier.
constexpr u32 kMostTurns = 3;

template <class V>
class BlockSum {
 public:
  using Real = typename V::Real;
  static constexpr bool kAlone = true;

  FG_DEVICE BlockSum(const Parameters& parameters, const Seat<V>& seat)
      : g(parameters.geometry), seat(seat) {}

  FG_DEVICE void prepare() {}
  FG_DEVICE Real across_blocks(Real value, u32) const { return value; }

  // The group whose totals this lane gets, and whether it is the block's first lane to get them.
  FG_DEVICE static u32 lane_group() { return thread_index() % kValues / 2; }
  FG_DEVICE static bool speaks_for_group() { return thread_index() == 2 * lane_group(); }

  // What the lanes of this bundle's group have made of its totals.
  template <class T>
  FG_DEVICE T for_bundle(int bundle, const T& of_lane_group) const {
    if (V::kMostGroups == 1) return of_lane_group;
    return shuffle_from(of_lane_group, 2 * seat.group(g, bundle) % kValues);
  }

  FG_DEVICE Real within_block(const Sums<Real> (&sums)[V::kBundles], u32 turn) const {
    Real values[kValues];
#pragma unroll
    for (int b = 0; b < V::kBundles; ++b) {
#pragma unroll
      for (u32 group = 0; group < V::kMostGroups; ++group) {
        const Sums<Real> own = seat.group(g, b) == group ? sums[b] : Sums<Real>{};
        values[2 * group] = b == 0 ? own.plain : values[2 * group] + own.plain;
        values[2 * group + 1] = b == 0 ? own.product : values[2 * group + 1] + own.product;
      }
    }
    fold<kValues / 2>(values);
    const Real of_warp = across_lanes(values[0]);

    const u32 entries = block_threads() / kWarpSize * kValues, lane = thread_index() % kWarpSize;
    Real* of_warps = shared_at<Real>(0) + turn * entries;
    if (lane < kValues) of_warps[thread_index() / kWarpSize * kValues + lane] = of_warp;
    sync_block();  // every warp's sums are written
    Real total = 0;
#pragma unroll
    for (u32 i = 0; i < kValues; ++i) {
      if (i * kWarpSize + lane < entries) total += of_warps[i * kWarpSize + lane];
    }
    return across_lanes(total);
  }

 protected:
  static constexpr u32 kValues = 2 * V::kMostGroups;
  const Geometry& g;
  const Seat<V>& seat;

  // An inbox has kValues entries from each block of the team.
  FG_DEVICE u32 inbox_entries() const { return g.team_size.value * kValues; }
  FG_DEVICE u32 own_entry() const { return seat.member * kValues + thread_index() % kValues; }
  FG_DEVICE Real* inbox(u32 turn) const {
    return shared_at<Real>(g.inbox_offset + 32) + turn * inbox_entries();
  }

  FG_DEVICE Real sum_inbox(u32 turn) const {
    Real total = 0;
#pragma unroll 1
    for (u32 i = thread_index() % kWarpSize; i < inbox_entries(); i += kWarpSize)
      total += inbox(turn)[i];
    return across_lanes(total);
  }

 private:
  // Partners each keep half of the numbers, so all of them take hardly more shuffles than one.
  template <u32 kHalf>
  FG_DEVICE static void fold(Real (&values)[kValues]) {
    const bool keeps_upper = thread_index() & kHalf;
#pragma unroll
    for (u32 i = 0; i < kHalf; ++i) {
      const Real lower = values[i], upper = values[i + kHalf];
      values[i] = (keeps_upper ? upper : lower) + shuffle_xor(keeps_upper ? lower : upper, kHalf);
    }
    if constexpr (kHalf > 1) fold<kHalf / 2>(values);
  }

  FG_DEVICE static Real across_lanes(Real value) {
#pragma unroll
    for (u32 mask = kValues; mask < kWarpSize; mask *= 2) value += shuffle_xor(value, mask);
    return value;
  }
};

// No block can exit before it has received everything, so nothing is sent to one that is gone.
template <class V>
class ClusterSum : public BlockSum<V> {
  using Base = BlockSum<V>;
  using Real = typename V::Real;

 public:
  static constexpr bool kAlone = false;

  FG_DEVICE ClusterSum(const Parameters& parameters, const Seat<V>& seat)
      : Base(parameters, seat) {}

  FG_DEVICE void prepare() {
    if (thread_index() == 0) {
#pragma unroll
      for (u32 turn = 0; turn < kMostTurns; ++turn)
        open_mailbox(mailbox(turn), this->inbox_entries() * sizeof(Real));
    }
    arrive_at_cluster();
    wait_for_cluster();  // every mailbox is open
  }

  FG_DEVICE Real across_blocks(Real value, u32 turn) const {
#pragma unroll 1
    for (u32 i = thread_index(); i < this->inbox_entries(); i += block_threads())
      send(i / Base::kValues, this->inbox(turn) + this->own_entry(), value, mailbox(turn));
    wait_for_mailbox(mailbox(turn));
    return this->sum_inbox(turn);
  }

 private:
  FG_DEVICE u64* mailbox(u32 turn) const { return shared_at<u64>(this->g.inbox_offset) + turn; }
};

// A cooperative launch with a team for every domain.
template <class V>
class GridSum : public BlockSum<V> {
  using Base = BlockSum<V>;
  using Real = typename V::Real;

 public:
  static constexpr bool kAlone = false;

  FG_DEVICE GridSum(const Parameters& parameters, const Seat<V>& seat)
      : Base(parameters, seat), boards(parameters), scratch(parameters.tensors.scratch) {}

  FG_DEVICE void prepare() { boards.await_blank(); }

  FG_DEVICE Real across_blocks(Real value, u32 turn) const {
    const u32 entries = this->inbox_entries();
    Real* board =
        reinterpret_cast<Real*>(scratch) + (this->seat.team * kMostTurns + turn) * entries;
    if (thread_index() < Base::kValues) Boards::post(board + this->own_entry(), value);
#pragma unroll 1
    for (u32 i = thread_index(); i < entries; i += block_threads()) {
      Real entry;
      while (!Boards::is_posted(entry = load_partial(board + i))) spin();
      this->inbox(turn)[i] = entry;
    }
    sync_block();  // the inbox is full
    return this->sum_inbox(turn);
  }

 private:
  Boards boards;
  char* scratch;
};

// The team's totals for this lane's group. `turn` counts the calls so far.
template <class Team, class Real, int kBundles>
FG_DEVICE Sums<Real> team_sum(const Team& team, const Sums<Real> (&sums)[kBundles], u32 turn) {
  const Real own = team.across_blocks(team.within_block(sums, turn), turn);
  const Real other = shuffle_xor(own, 1);
  return thread_index() % 2 ? Sums<Real>{other, own} : Sums<Real>{own, other};
}
