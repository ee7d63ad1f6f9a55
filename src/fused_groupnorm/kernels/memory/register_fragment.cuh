// A thread's vectors and edges, held in registers.
#pragma once

#include "memory/edges.cuh"

template <class V, class P>
class RegisterFragment {
  static constexpr int kSteps = V::kRegisterSteps;
  using LoadedEdges = Edges<V, P::kReadsGradient>;

 public:
  FG_DEVICE RegisterFragment(const Parameters& parameters, const Fragment<V>& fragment)
      : g(parameters.geometry), fragment(fragment), loaded_edges(g, fragment) {
    auto source = Source<V, P::kReadsGradient>::start(parameters.tensors) + fragment.offset;
    make_opaque(source.x);  // or each step's address is worked out from scratch
    if constexpr (P::kReadsGradient) make_opaque(source.gradient);
#pragma unroll
    for (int step = 0; step < kSteps; ++step, source = source + g.step_stride) {
      if (step < fragment.steps) loaded[step] = loaded[step].load(source);
    }
    loaded_edges.load(parameters.tensors);
  }

  // Replaces what was loaded by what the pass wants to keep of it.
  FG_DEVICE void keep(P& pass) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (step < fragment.steps) items[step] = pass.keep(loaded[step]);
    }
    loaded_edges.for_each([&](int i) { edges[i] = pass.keep(loaded_edges.item(i)); });
  }

  template <class Visit>
  FG_DEVICE void for_each(Visit visit) {
    for_each_vector([&](int step) { visit(items[step]); });
    loaded_edges.for_each([&](int i) { visit(edges[i]); });
  }

  // To the steps whose bits are set in `chosen`. The edges go with the first.
  FG_DEVICE void apply(P& pass, u32 chosen) {
    typename P::Output* target = pass.output() + fragment.offset;
    make_opaque(target);
    for_each_vector([&](int step) {
      if (chosen >> step & 1) pass.apply(items[step], target);
      target += g.step_stride;
    });
    if (!(chosen & 1)) return;
    loaded_edges.for_each(
        [&](int i) { pass.apply(edges[i], pass.output() + loaded_edges.offset(i)); });
  }

 private:
  const Geometry& g;
  const Fragment<V>& fragment;
  LoadedEdges loaded_edges;
  Inputs<V, V::kWidth, P::kReadsGradient> loaded[kSteps];
  typename P::template Kept<V::kWidth> items[kSteps];
  typename P::template Kept<1> edges[LoadedEdges::kRoom];

  template <class Visit>
  FG_DEVICE void for_each_vector(Visit visit) {
    u32 steps = fragment.steps;
    make_opaque(steps);  // or each step's test is kept from one sweep to the next
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (step >= int(steps)) break;
      items[step].x.keep_unconverted();
      visit(step);
    }
  }
};
