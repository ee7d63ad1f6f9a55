// The partial results that threads and blocks merge. For each, {} is the result over no elements.
#pragma once

#include "common/ptx.cuh"

// The mean is mean_hi + mean_lo. One float cannot hold the mean of 100 + 0.01 * randn to better
// than 4e-4 of a deviation; the mean_lo keeps the rest, and costs the inner loops nothing.
template <class Real>
struct alignas(16) Moments {
  Real count, mean_hi, mean_lo;
  Real m2;  // the sum of squared deviations from the mean
};

// Merges by the difference of the means, so a large mean never meets a square.
template <class Real>
FG_DEVICE Moments<Real> merge(const Moments<Real>& a, const Moments<Real>& b) {
  const Real count = a.count + b.count;
  const Real start = a.count == 0 ? b.mean_hi : a.mean_hi;
  const Real gap = (b.mean_hi - start) + (b.mean_lo - a.mean_lo);
  const Real shift = gap * (b.count * reciprocal(count > 1 ? count : 1));
  const Real move = a.mean_lo + shift;
  const Real mean_hi = start + move;
  return {count, mean_hi, move - (mean_hi - start), a.m2 + b.m2 + shift * a.count * gap};
}

// What forward saves for backward, per sample and group.
template <class Real>
struct Statistics {
  Real mean_hi, mean_lo, inverse_deviation;
};

// The sums of some values, and of their products with others: in forward of deviations with
// themselves, in backward of a gradient with the normalised input.
template <class Real>
struct alignas(2 * sizeof(Real)) Sums {
  Real plain, product;
};

static_assert(sizeof(Moments<float>) == kMomentsNumbers * sizeof(float));
static_assert(sizeof(Statistics<float>) == kStatisticsNumbers * sizeof(float));
static_assert(sizeof(Sums<float>) == kSumsNumbers * sizeof(float));

template <class Real>
FG_DEVICE Sums<Real> merge(const Sums<Real>& a, const Sums<Real>& b) {
  return {a.plain + b.plain, a.product + b.product};
}

// From the sums of x - pivot. Accurate while the pivot lies among the values.
template <class Real>
FG_DEVICE Moments<Real> moments_about(Real pivot, Real count, const Sums<Real>& sums) {
  const Real offset = sums.plain * reciprocal(count);
  return {count, pivot, offset, sums.product - sums.plain * offset};
}
