// The partial results that threads and blocks merge. For each type, {} is the result over no
// elements, so merging with it changes nothing.
#pragma once

#include "common/ptx.cuh"

// The count, mean and spread of some elements. The mean is mean_hi + mean_lo, because one float
// cannot hold the mean of 100 + 0.01 * randn to better than 4e-4 of a standard deviation. mean_lo
// keeps the remainder. It goes into each channel's offset, so it costs the inner loops nothing.
template <class Real>
struct alignas(16) Moments {
  Real count, mean_hi, mean_lo;
  Real m2;  // the sum of squared deviations from the mean
};

// Works from the difference of the two means, so a large mean is never squared.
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

// Forward saves these for backward, for each sample and group.
template <class Real>
struct Statistics {
  Real mean_hi, mean_lo, inverse_deviation;
};

// A sum of values and a sum of products. Forward sums deviations and their squares. Backward sums a
// gradient and its product with the normalised input.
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

// Converts the sums of x - pivot and of its square. The result is accurate as long as the pivot
// lies among the values.
template <class Real>
FG_DEVICE Moments<Real> moments_about(Real pivot, Real count, const Sums<Real>& sums) {
  const Real offset = sums.plain * reciprocal(count);
  return {count, pivot, offset, sums.product - sums.plain * offset};
}
