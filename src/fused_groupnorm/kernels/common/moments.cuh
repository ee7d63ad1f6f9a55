// The partial results that threads and blocks merge. For each, {} is the result over no elements.
#pragma once

#include "common/ptx.cuh"

// The mean is centre + residual. One float cannot hold the mean of 100 + 0.01 * randn to better
// than 4e-4 of a deviation; the residual keeps the rest, and costs the inner loops nothing.
template <class Real>
struct alignas(16) Moments {
  Real count, centre, residual;
  Real m2;  // the sum of squared deviations from the mean
};

// Merges by the difference of the means, so a large mean never meets a square.
template <class Real>
FG_DEVICE Moments<Real> merge(const Moments<Real>& a, const Moments<Real>& b) {
  const Real count = a.count + b.count;
  const Real start = a.count == 0 ? b.centre : a.centre;
  const Real gap = (b.centre - start) + (b.residual - a.residual);
  const Real shift = gap * (b.count * reciprocal(count > 1 ? count : 1));
  const Real move = a.residual + shift;
  const Real centre = start + move;
  return {count, centre, move - (centre - start), a.m2 + b.m2 + shift * a.count * gap};
}

// What forward saves for backward, per sample and group.
template <class Real>
struct Statistics {
  Real centre, residual, inverse_deviation;
};

// The sums of some values, and of their products with others: in forward of deviations with
// themselves, in backward of a gradient with the normalised input.
template <class Real>
struct alignas(2 * sizeof(Real)) Sums {
  Real plain, product;
};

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
