// Reads the full-size tensors of a pass: x and, in backward, the gradient of y.
#pragma once

#include "common/vector.cuh"
#include "memory/fragment.cuh"

// Pointers to the same element of both tensors.
template <class V, bool kWithGradient>
struct Source {
  const typename V::Input* x;
  const typename V::Result* gradient;

  FG_DEVICE static Source start(const Tensors& tensors) {
    return {static_cast<const typename V::Input*>(tensors.input),
            static_cast<const typename V::Result*>(tensors.grad_output)};
  }

  FG_DEVICE Source operator+(i64 offset) const {
    return {x + offset, kWithGradient ? gradient + offset : nullptr};
  }
};

// Holds kCount elements of x and, in backward, the matching elements of y's gradient.
template <class V, int kCount, bool kWithGradient>
struct Inputs {
  using X = Vector<typename V::Input, kCount>;
  using Gradient = Vector<typename V::Result, kCount>;
  static constexpr int kElements = kCount;
  X x;
  Gradient gradient;

  FG_DEVICE static Inputs load(Source<V, kWithGradient> source) {
    Inputs operands;
    operands.x = X::load(source.x, 0);
    if constexpr (kWithGradient) operands.gradient = Gradient::load(source.gradient, 0);
    return operands;
  }

  FG_DEVICE static Inputs load(const Tensors& tensors, i64 offset) {
    return load(Source<V, kWithGradient>::start(tensors) + offset);
  }
};

// Prefetches part of a later task into L2, to keep memory busy while this block reduces and waits.
template <class V, bool kWithGradient>
FG_DEVICE void prefetch_ahead(const Parameters& parameters, const ThreadCoord<V>& coord,
                              Task task) {
  const Geometry& g = parameters.geometry;
  if (g.prefetch_steps == 0) return;
  const Task later = advance(task, g.prefetch_distance, g);
  if (later.sample >= g.samples) return;
  const Fragment<V> fragment(g, coord, later);
  const int steps = smaller(fragment.steps - int(g.prefetch_first), int(g.prefetch_steps));
  auto source = Source<V, kWithGradient>::start(parameters.tensors) +
                (fragment.offset + g.prefetch_first * g.step_stride);
#pragma unroll 1
  for (int step = 0; step < steps; ++step, source = source + g.step_stride) {
    prefetch_to_l2(source.x);
    if constexpr (kWithGradient) prefetch_to_l2(source.gradient);
  }
}
