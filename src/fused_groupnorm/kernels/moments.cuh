// The partial results that threads and blocks merge. For each, {} is the result over no elements.
#pragma once

#include "ptx.cuh"

// The mean is centre + residual. One float cannot hold the mean of 100 + 0.01 * randn to better
// than 4e-4 of a deviation; the residual keeps the rest, and costs the inner loops nothing.
template <class Real>
struct alignas(16) Moments {
  Real count, centre, residual;
  Real m2;  // the sum of squared deviations from the mean
};

// From the sums of (x - pivot) and of its square. Accurate while the pivot lies among the values.
template <class Real>
FG_DEVICE Moments<Real> moments_about(Real pivot, Real count, Real sum, Real sum_of_squares) {
  const Real offset = sum * reciprocal(count);
  return {count, pivot, offset, sum_of_squares - sum * offset};
}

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

// The sums of a gradient g, and of g times the normalised input.
template <class Real>
struct alignas(2 * sizeof(Real)) GradientSums {
  Real plain, times_normalised;
};

template <class Real>
FG_DEVICE GradientSums<Real> merge(const GradientSums<Real>& a, const GradientSums<Real>& b) {
  return {a.plain + b.plain, a.times_normalised + b.times_normalised};
}
