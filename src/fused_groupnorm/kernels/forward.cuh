// The forward pass: moments in the first sweep, y = activation(normalised x) in the second.
#pragma once

#include "pass.cuh"

template <class V>
class Forward : public Pass<V> {
  using Base = Pass<V>;
  using Real = typename V::Real;
  using Base::g;
  using Base::tensors;

 public:
  using Base::Base;
  using Partial = Moments<Real>;
  using Total = Statistics<Real>;
  static constexpr bool kReadsGradient = false;

  FG_DEVICE void prepare() {}
  FG_DEVICE bool has_output() const { return true; }

  // A run sums deviations from the thread's mean so far. The first has none, and takes the mean of
  // its first item: one element could be an outlier. Runs are short, so their sums cannot drift.
  template <class Item, class ForEachItem>
  FG_DEVICE void accumulate(const Item& first, int items, ForEachItem for_each_item) {
    constexpr int kPerBundle = Item::kElements / V::kBundles;
    Real pivot[V::kBundles], sum[V::kBundles] = {}, sum_of_squares[V::kBundles] = {};
#pragma unroll
    for (int b = 0; b < V::kBundles; ++b) pivot[b] = moments[b].centre;
    if (count == 0) {
#pragma unroll
      for (int b = 0; b < V::kBundles; ++b) pivot[b] = mean_of<kPerBundle>(first.x, b * kPerBundle);
    }

    for_each_item([&](const Item& item, i64) {
#pragma unroll
      for (int i = 0; i < Item::kElements; ++i) {
        const int b = V::bundle_of(i);
        const Real deviation = item.x[i] - pivot[b];
        sum[b] += deviation;
        sum_of_squares[b] += deviation * deviation;
      }
    });

    const Real added = Real(items * kPerBundle);
#pragma unroll
    for (int b = 0; b < V::kBundles; ++b) {
      moments[b].count = count;  // lets the compiler see that all bundles share it
      moments[b] = merge(moments[b], moments_about(pivot[b], added, sum[b], sum_of_squares[b]));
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

  FG_DEVICE void reduce_channels() const {}

  FG_DEVICE Total conclude(u32 group, const Partial& total) const {
    const Real variance = total.m2 * Real(g.inverse_group_size);
    const Total statistics = {total.centre, total.residual,
                              inverse_sqrt(variance + Real(tensors.eps))};
    const bool exists = this->domain.slab * g.slab_groups + group < g.groups;
    if (tensors.statistics != nullptr && this->seat.member == 0 && exists) {
      Real* saved = this->saved_statistics(group);
      store_rounded<Real>(saved, 0, statistics.centre);
      store_rounded<Real>(saved, 1, statistics.residual);
      store_rounded<Real>(saved, 2, statistics.inverse_deviation);
    }
    return statistics;
  }

  FG_DEVICE void receive(int bundle, const Total& total) { this->set_coefficients(bundle, total); }

  template <class Item>
  FG_DEVICE void apply(const Item& item, i64 at) const {
    Real y[Item::kElements];
#pragma unroll
    for (int i = 0; i < Item::kElements; ++i)
      y[i] = V::Activation::value(this->preactivation(item.x, i));
    this->template store_output<typename V::Result>(at, y);
  }

 private:
  Partial moments[V::kBundles] = {};
  Real count = 0;

  // Pairwise, so that the mean of equal values is exact.
  template <int kCount, class X>
  FG_DEVICE static Real mean_of(const X& x, int first) {
    if constexpr (kCount == 1) {
      return x[first];
    } else {
      return Real(0.5) *
             (mean_of<kCount / 2>(x, first) + mean_of<kCount / 2>(x, first + kCount / 2));
    }
  }
};
