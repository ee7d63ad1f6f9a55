// The forward pass. The first sweep computes each group's moments, and the second writes y =
// activation(normalised x). passes/pass.cuh describes the methods that the kernels call.
#pragma once

#include "passes/pass.cuh"
#include "reduce/team_sum.cuh"

template <class V>
class Forward : public Pass<V> {
  using Base = Pass<V>;
  using Real = typename V::Real;
  using Base::g;
  using Base::mean_hi;
  using Base::tensors;

 public:
  using Base::Base;
  using Output = typename V::Result;
  using Partial = Moments<Real>;
  using Total = Statistics<Real>;

  FG_DEVICE void prepare() {}
  FG_DEVICE bool has_output() const { return true; }
  FG_DEVICE Output* output() const { return static_cast<Output*>(tensors.output); }

  // ---- For fragments in registers, which can be summed again without another load.

  template <int kCount>
  using Kept = Inputs<V, kCount>;

  template <class Item>
  FG_DEVICE Item keep(const Item& item, i64 at) const {
    const Item kept = this->summed(item);
    if (V::kRoundsSum && tensors.sum != nullptr) {
      auto* target = static_cast<typename V::Input*>(tensors.sum) + at;
      // The lagged kernel reads both parts again, and they need the room in L2.
      V::kIsLagged ? store_streaming(target, kept.x.bits) : store(target, kept.x.bits);
    }
    return kept;
  }

  // Returns the moments of this lane's group, team.lane_group(), of which the team has `count`
  // elements.
  //
  // It sums deviations from a pivot, which is zero at first. If the mean turns out to be more than
  // a standard deviation from the pivot, the variance has lost bits to cancellation, so another
  // attempt uses that mean as its pivot. The third attempt is for groups whose spread is smaller
  // than the rounding error of the first mean.
  template <class Held, class Team>
  FG_DEVICE Partial reduce_held(Held& held, const Team& team, Real count) {
    Real pivot = 0;
    Partial result;
    bool is_sound;
    const auto all_are_sound_after = [&](u32 attempt) {
      Sums<Real> sums[V::kBundles] = {};
      held.for_each([&](const auto& item) { add_deviations(sums, item); });
      const Sums<Real> total = team_sum(team, sums, attempt);
      result = moments_about(pivot, count, total);
      is_sound = result.m2 - Real(0.5) * total.product >= 0;  // false on overflow too
      return V::kMostGroups == 1 ? is_sound : all_in_warp(is_sound);
    };

#pragma unroll
    for (int b = 0; b < V::kBundles; ++b) mean_hi[b] = 0;
    // The first attempt is outside the loop, so that the compiler can drop its subtraction of zero.
    if (__builtin_expect(all_are_sound_after(0), true)) return result;
#pragma unroll 1
    for (u32 attempt = 1; attempt < kMostAttempts; ++attempt) {
      // A sound group keeps its pivot, so that its bits do not depend on the other groups.
      if (!is_sound) pivot += result.mean_lo;
#pragma unroll
      for (int b = 0; b < V::kBundles; ++b) mean_hi[b] = team.for_bundle(b, pivot);
      if (all_are_sound_after(attempt)) break;
    }
    if (result.m2 < 0) result.m2 = 0;
    return result;
  }

  // ---- For the ring kernel, which may see each element only once.

  // Adds one run of items to the thread's moments, by summing deviations from the thread's mean so
  // far. The first run has no such mean, and uses that of its first item, since a single element
  // could be an outlier. Runs are short, so rounding errors cannot build up in their sums.
  template <class Item, class ForEachItem>
  FG_DEVICE void accumulate(const Item& first, int items, ForEachItem for_each_item) {
    constexpr int kPerBundle = Item::kElements / V::kBundles;
#pragma unroll
    for (int b = 0; b < V::kBundles; ++b) mean_hi[b] = moments[b].mean_hi;
    if (count == 0) {
#pragma unroll
      for (int b = 0; b < V::kBundles; ++b)
        mean_hi[b] = mean_of<kPerBundle>(this->summed(first), b * kPerBundle);
    }

    Sums<Real> sums[V::kBundles] = {};
    for_each_item([&](const Item& item, i64 at) { add_deviations(sums, keep(item, at)); });

    const Real added = Real(items * kPerBundle);
#pragma unroll
    for (int b = 0; b < V::kBundles; ++b) {
      moments[b].count = count;  // lets the compiler see that all bundles share it
      moments[b] = merge(moments[b], moments_about(mean_hi[b], added, sums[b]));
    }
    count += added;
  }

  FG_DEVICE void partials(Partial (&out)[V::kBundles]) const {
#pragma unroll
    for (int b = 0; b < V::kBundles; ++b) {
      out[b] = moments[b];
      out[b].count = count;
    }
  }

  // ---- For all kernels.

  FG_DEVICE Total conclude(const Partial& total) const {
    const Real variance = total.m2 * reciprocal(total.count);
    return {total.mean_hi, total.mean_lo, inverse_sqrt(variance + Real(tensors.eps))};
  }

  // Saves a group's statistics for backward. One thread of each block calls it for each group, and
  // only the team's first block writes.
  FG_DEVICE void save(u32 group, const Total& statistics) const {
    if (tensors.statistics == nullptr || this->coord.member != 0) return;
    if (group >= g.set_groups || this->task.group_set * g.set_groups + group >= g.groups) return;
    Real* saved = this->saved_statistics(group);
    store_rounded<Real>(saved, 0, statistics.mean_hi);
    store_rounded<Real>(saved, 1, statistics.mean_lo);
    store_rounded<Real>(saved, 2, statistics.inverse_deviation);
  }

  FG_DEVICE void receive(int bundle, const Total& total) { this->set_coefficients(bundle, total); }

  template <class Item>
  FG_DEVICE void apply(const Item& item, Output* target) const {
    Real y[Item::kElements];
#pragma unroll
    for (int i = 0; i < Item::kElements; ++i)
      y[i] = this->activation(i).value(this->preactivation(item, i));
    if constexpr (V::kBorder == Border::kNone) {
      this->store_output(target, y);
    } else if constexpr (Item::kElements == V::kWidth) {  // padded rows have no edges
      const PaddedOutput<V> padded(tensors, g, this->task.sample, this->fragment.channel);
      padded.store_at_offset(target - output(), Vector<Output, V::kWidth>::rounded(y).bits);
    }
  }

  FG_DEVICE void write_first_sweep_gradients() const {}
  FG_DEVICE void write_second_sweep_gradients() const {}

 private:
  Partial moments[V::kBundles] = {};
  Real count = 0;

  template <class Item>
  FG_DEVICE void add_deviations(Sums<Real> (&sums)[V::kBundles], const Item& item) const {
#pragma unroll
    for (int i = 0; i < Item::kElements; ++i) {
      const Real deviation = this->centred(item, i);
      sums[V::bundle_of(i)].plain += deviation;
      sums[V::bundle_of(i)].product += deviation * deviation;
    }
  }

  // Averages pairwise, so that the mean of equal values is exact.
  template <int kCount, class Item>
  FG_DEVICE Real mean_of(const Item& item, int first) const {
    if constexpr (kCount == 1) {
      return this->value(item, first);
    } else {
      return Real(0.5) *
             (mean_of<kCount / 2>(item, first) + mean_of<kCount / 2>(item, first + kCount / 2));
    }
  }
};
