// An activation gives its value at z, and a gradient times its slope there. Both
// must be finite for every finite z.
#pragma once

#include "ptx.cuh"

struct SiLU {
  template <class Real>
  FG_DEVICE static Real value(Real z) {
    return z * sigmoid(z);
  }

  template <class Real>
  FG_DEVICE static Real backward(Real gradient, Real z) {
    const Real s = sigmoid(z);
    const Real scaled = gradient * s;
    return scaled + scaled * (z - z * s);
  }

 private:
  // Not through tanh.approx, which is cheaper but cancels in the negative tail.
  template <class Real>
  FG_DEVICE static Real sigmoid(Real z) {
    return reciprocal(1 + exp_of_negative(z));
  }
};
