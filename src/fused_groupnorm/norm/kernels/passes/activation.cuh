// The activation of a call.
#pragma once

#include "base/parameters.cuh"
#include "common/activations.cuh"

template <class V>
FG_DEVICE typename V::Activation activation_of(const Tensors& tensors) {
  if constexpr (kSameType<typename V::Activation, LeakyReLU<typename V::Real>>) {
    return {typename V::Real(tensors.negative_slope)};
  } else {
    return {};
  }
}
