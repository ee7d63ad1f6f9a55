// Each activation is a struct with value(z), and backward(gradient, z), which multiplies the
// gradient by the slope at z. Both must be finite for every finite z, and value(z) must be NaN if z
// is. DEFINITIONS in norm/spec/activations.py names the structs.
#pragma once

#include "common/ptx.cuh"

// This avoids tanh.approx, which is cheaper but suffers cancellation in the negative tail.
template <class Real>
FG_DEVICE Real sigmoid(Real z) {
  return reciprocal(1 + exp_of_negative(z));
}

template <class Real>
struct Identity {
  FG_DEVICE static Real value(Real z) { return z; }
  FG_DEVICE static Real backward(Real gradient, Real) { return gradient; }
};

template <class Real>
struct ReLU {
  FG_DEVICE static Real value(Real z) { return z < 0 ? 0 : z; }
  FG_DEVICE static Real backward(Real gradient, Real z) { return z <= 0 ? 0 : gradient; }
};

template <class Real>
struct ReLU6 {
  FG_DEVICE static Real value(Real z) { return z < 0 ? 0 : z > 6 ? 6 : z; }
  FG_DEVICE static Real backward(Real gradient, Real z) { return z <= 0 || z >= 6 ? 0 : gradient; }
};

template <class Real>
struct LeakyReLU {
  Real negative_slope;

  FG_DEVICE Real value(Real z) const { return z > 0 ? z : z * negative_slope; }
  FG_DEVICE Real backward(Real gradient, Real z) const {
    return z > 0 ? gradient : gradient * negative_slope;
  }
};

// Its slope is an operand, with a value for each channel.
template <class Real>
struct PReLU : LeakyReLU<Real> {};

template <class Real>
struct ELU {
  FG_DEVICE static Real value(Real z) {
    if (z > 0) return z;
    // Near zero, a series avoids the cancellation in exp(z) - 1.
    if (sizeof(Real) == 4 && z > Real(-0.0625))
      return z + z * z * (Real(0.5) + z * (Real(1. / 6) + z * Real(1. / 24)));
    return exp_of_negative(-z) - 1;
  }
  FG_DEVICE static Real backward(Real gradient, Real z) {
    return z > 0 ? gradient : gradient * exp_of_negative(-z);
  }
};

template <class Real>
struct SiLU {
  FG_DEVICE static Real value(Real z) { return z * sigmoid(z); }

  FG_DEVICE static Real backward(Real gradient, Real z) {
    const Real s = sigmoid(z);
    return gradient * (s + z * (s - s * s));
  }
};

template <class Real>
struct GELU {
  FG_DEVICE static Real value(Real z) { return z * normal_below(z); }

  FG_DEVICE static Real backward(Real gradient, Real z) {
    const Real density = Real(0.3989422804014327) * exp_of_negative(Real(0.5) * z * z);
    return gradient * (normal_below(z) + z * density);
  }

 private:
  FG_DEVICE static Real normal_below(Real z) {
    return Real(0.5) + Real(0.5) * error_function(z * Real(0.7071067811865476));
  }
};

// Uses the identity (1 + tanh(u)) / 2 = sigmoid(2 u).
template <class Real>
struct GELUTanh {
  FG_DEVICE static Real value(Real z) { return z * gate(z); }

  FG_DEVICE static Real backward(Real gradient, Real z) {
    const Real s = gate(z);
    const Real bell = z * (s - s * s);  // reaches zero long before z * z overflows
    return gradient * (s + bell * kLinear + bell * z * z * (3 * kCubic));
  }

 private:
  static constexpr Real kLinear = 1.5957691216057308, kCubic = 0.044715 * 1.5957691216057308;
  FG_DEVICE static Real gate(Real z) { return sigmoid(z * (kLinear + kCubic * z * z)); }
};

// With e = exp(z) and n = e (e + 2), tanh(softplus(z)) is n / (n + 2).
template <class Real>
struct Mish {
  FG_DEVICE static Real value(Real z) {
    const Real e = exp_of_negative(-capped(z)), n = e * (e + 2);
    return z * (n * reciprocal(n + 2));
  }

  FG_DEVICE static Real backward(Real gradient, Real z) {
    const Real e = exp_of_negative(-capped(z)), n = e * (e + 2), r = reciprocal(n + 2);
    return gradient * (n * r + capped(z) * (e * r) * (4 * (e + 1) * r));
  }

 private:
  // Above 30 the gate is 1 even in a double, and n would soon overflow a float.
  FG_DEVICE static Real capped(Real z) { return z > 30 ? 30 : z; }
};
