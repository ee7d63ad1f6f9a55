// The strategies for fragments in registers: how every thread of a team gets its groups' Sums.
//
// A group set has at most V::kMostGroups groups here, with two sums each, which makes kValues
// numbers. Lane i of every warp ends up with the total of number i % kValues. The order of the
// additions is fixed and all copies of a total have the same bits, so the whole team may branch on
// them. All threads call prepare() once, then team_sum() once for each attempt.
#pragma once

#include "base/moments.cuh"
#include "memory/fragment.cuh"
#include "reduce/messages.cuh"

// Sums within one block. It is the strategy for teams of one block, and the base of the others.
template <class V>
class BlockSum {
 public:
  using Real = typename V::Real;
  static constexpr bool kAlone = true;

  FG_DEVICE BlockSum(const Parameters& parameters, const ThreadCoord<V>& coord)
      : g(parameters.geometry), coord(coord) {}

  FG_DEVICE void prepare() {}
  FG_DEVICE Real across_blocks(Real value, u32) const { return value; }

  // lane_group() is the group whose totals this lane receives. speaks_for_group() is true in just
  // one thread of the block for each group.
  FG_DEVICE static u32 lane_group() { return thread_index() % kValues / 2; }
  FG_DEVICE static bool speaks_for_group() { return thread_index() == 2 * lane_group(); }

  // Each lane passes a value for its lane_group(), and gets back the one for the group of `bundle`.
  template <class T>
  FG_DEVICE T for_bundle(int bundle, const T& of_lane_group) const {
    if (V::kMostGroups == 1) return of_lane_group;
    return shuffle_from(of_lane_group, 2 * coord.group(g, bundle) % kValues);
  }

  // Returns the block's total of number lane % kValues.
  FG_DEVICE Real within_block(const Sums<Real> (&sums)[V::kBundles], u32 attempt) const {
    // A thread starts with two numbers for every group of the set or, if each of its bundles is a
    // whole group, only for its own groups.
    constexpr u32 kOwn = V::kBundlesAreGroups ? 2 * V::kBundles : kValues,
                  kColumns = kValues / kOwn;
    Real values[kOwn];
#pragma unroll
    for (int b = 0; b < V::kBundles; ++b) {
      if constexpr (V::kBundlesAreGroups) {
        values[2 * b] = sums[b].plain;
        values[2 * b + 1] = sums[b].product;
      } else {
        const u32 own_group = coord.group(g, b);
#pragma unroll
        for (u32 group = 0; group < V::kMostGroups; ++group) {
          const Sums<Real> own = own_group == group ? sums[b] : Sums<Real>{};
          values[2 * group] = b == 0 ? own.plain : values[2 * group] + own.plain;
          values[2 * group + 1] = b == 0 ? own.product : values[2 * group + 1] + own.product;
        }
      }
    }
    halve_by_butterfly<kOwn / 2, kColumns>(values);
    const u32 number = thread_index() % kColumns * kOwn + thread_index() / kColumns % kOwn;
    return across_threads(values[0], number, V::kIsLagged ? inboxes() : shared_at<Real>(0),
                          attempt);
  }

 protected:
  static constexpr u32 kValues = 2 * V::kMostGroups;
  const Geometry& g;
  const ThreadCoord<V>& coord;

  // Each block of the team contributes kValues entries to an exchange.
  FG_DEVICE u32 team_entries() const { return g.team_blocks.value * kValues; }
  FG_DEVICE u32 own_entry() const { return coord.member * kValues + thread_index() % kValues; }
  FG_DEVICE Real* inboxes() const { return shared_at<Real>(g.inbox_offset + kMailboxBytes); }

  // Sums over the block. Each thread brings a term of the sum that `number` names, and lanes that
  // are kValues apart must name the same sum. Returns the total of number lane % kValues.
  FG_DEVICE static Real across_threads(Real value, u32 number, Real* memory, u32 attempt) {
    const Real of_warp = across_lanes(value);
    const u32 entries = block_threads() / kWarpSize * kValues;
    Real* of_warps = memory + attempt * entries;
    if (thread_index() % kWarpSize < kValues)
      of_warps[thread_index() / kWarpSize * kValues + number] = of_warp;
    sync_block();  // every warp's sums are written
    return sum_rows_of_values<kMostWarps>(of_warps, entries);
  }

  template <int kMostRows>
  FG_DEVICE static Real sum_rows_of_values(const Real* rows, u32 entries) {
    const u32 lane = thread_index() % kWarpSize;
    // Every step compares a constant with this one register. Otherwise the compiler keeps a register
    // for each step's index, and has none left to overlap the loads.
    u32 from_lane = entries - lane;
    make_opaque(from_lane);
    Real total = 0;
#pragma unroll
    for (int first = 0; first < kMostRows * int(kValues); first += kWarpSize)
      total += first < int(from_lane) ? (rows + lane)[first] : 0;
    return across_lanes(total);
  }

 private:
  static constexpr u32 kMostWarps = V::kMostThreads / kWarpSize;

  // In each round, two lanes swap halves of their numbers and each sums the half that it keeps.
  // Reducing all the numbers this way takes hardly more shuffles than reducing one.
  template <u32 kHalf, u32 kSpacing, u32 kCount>
  FG_DEVICE static void halve_by_butterfly(Real (&values)[kCount]) {
    const bool keeps_upper = thread_index() & kHalf * kSpacing;
#pragma unroll
    for (u32 i = 0; i < kHalf; ++i) {
      const Real lower = values[i], upper = values[i + kHalf];
      values[i] = (keeps_upper ? upper : lower) +
                  shuffle_xor(keeps_upper ? lower : upper, kHalf * kSpacing);
    }
    if constexpr (kHalf > 1) halve_by_butterfly<kHalf / 2, kSpacing>(values);
  }

  FG_DEVICE static Real across_lanes(Real value) {
#pragma unroll
    for (u32 mask = kValues; mask < kWarpSize; mask *= 2) value += shuffle_xor(value, mask);
    return value;
  }
};

// The team is a cluster. Each block sends its sums into the shared memory of every block. No block
// exits before it has received everything, so nothing is ever sent to a block that has exited.
template <class V>
class ClusterSum : public BlockSum<V> {
  using Base = BlockSum<V>;
  using Real = typename V::Real;

 public:
  static constexpr bool kAlone = false;

  FG_DEVICE ClusterSum(const Parameters& parameters, const ThreadCoord<V>& coord)
      : Base(parameters, coord) {}

  FG_DEVICE void prepare() {
    if (thread_index() == 0) {
#pragma unroll
      for (u32 attempt = 0; attempt < kMostAttempts; ++attempt)
        open_mailbox(mailbox(attempt), this->team_entries() * sizeof(Real));
    }
    arrive_at_cluster();
    wait_for_cluster();  // every mailbox is open
  }

  FG_DEVICE Real across_blocks(Real value, u32 attempt) const {
    const u32 entries = this->team_entries();
    Real* inbox = this->inboxes() + attempt * entries;
#pragma unroll 1
    for (u32 i = thread_index(); i < entries; i += block_threads())
      send(i / Base::kValues, inbox + this->own_entry(), value, mailbox(attempt));
    wait_for_mailbox(mailbox(attempt));
    return Base::template sum_rows_of_values<kLargestCluster>(inbox, entries);
  }

 private:
  FG_DEVICE u64* mailbox(u32 attempt) const {
    return shared_at<u64>(this->g.inbox_offset) + attempt;
  }
};

// The launch is cooperative, with a team for every task. Each block posts its sums to slots in
// scratch memory, and polls those of the whole team.
template <class V>
class GridSum : public BlockSum<V> {
  using Base = BlockSum<V>;
  using Real = typename V::Real;

 public:
  static constexpr bool kAlone = false;

  FG_DEVICE GridSum(const Parameters& parameters, const ThreadCoord<V>& coord)
      : Base(parameters, coord), global_partials(parameters), scratch(parameters.tensors.scratch) {}

  FG_DEVICE void prepare() { global_partials.await_cleared(); }

  FG_DEVICE Real across_blocks(Real value, u32 attempt) const {
    const u32 entries = this->team_entries();
    Real* slots =
        reinterpret_cast<Real*>(scratch) + (this->coord.team * kMostAttempts + attempt) * entries;
    if (thread_index() < Base::kValues) GlobalPartials::post(slots + this->own_entry(), value);
    Real total = 0;
#pragma unroll 1
    for (u32 first = thread_index(); first / kWarpSize * kWarpSize < entries;
         first += kBatch * block_threads()) {
      Real batch[kBatch];
      poll_as_warp([&] {
#pragma unroll
        for (u32 i = 0, at = first; i < kBatch; ++i, at += block_threads())
          batch[i] = at < entries ? load_partial(slots + at) : 0;
        return GlobalPartials::is_posted(batch);
      });
#pragma unroll
      for (const Real entry : batch) total += entry;
    }
    return Base::across_threads(total, thread_index() % Base::kValues, this->inboxes(), attempt);
  }

 private:
  // How many polls a thread has in flight, each of them a trip to L2. Contiguous group sets have
  // few groups, and so few entries to poll.
  static constexpr u32 kBatch = V::kChannelsLast ? 4 : 2;
  GlobalPartials global_partials;
  char* scratch;
};

// Returns the team's totals for this lane's group. `attempt` is the number of earlier calls, and
// selects memory that they have not used.
template <class Team, class Real, int kBundles>
FG_DEVICE Sums<Real> team_sum(const Team& team, const Sums<Real> (&sums)[kBundles], u32 attempt) {
  const Real own = team.across_blocks(team.within_block(sums, attempt), attempt);
  const Real other = shuffle_xor(own, 1);
  return thread_index() % 2 ? Sums<Real>{other, own} : Sums<Real>{own, other};
}
