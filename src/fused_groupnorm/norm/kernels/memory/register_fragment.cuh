// Holds a thread's whole fragment, vectors and edges, in registers. The constructor starts the
// loads. keep() must be called before for_each() or apply().
#pragma once

#include "memory/edges.cuh"

template <class V, class P>
class RegisterFragment {
  static constexpr int kSteps = V::kRegisterSteps;
  static constexpr Reading kReading = V::kIsLagged ? Reading::kFirstSweep : Reading::kAll;

 public:
  FG_DEVICE RegisterFragment(const Parameters& parameters, const Fragment<V>& fragment)
      : g(parameters.geometry), fragment(fragment), loaded_edges(g, fragment) {
    auto source = Source<V>::start(parameters.tensors) + fragment.offset;
    // Make the compiler advance one pointer. Otherwise it recomputes the full address at each step.
    for_each_stream<V>(kReading, [](auto*& pointer) { make_opaque(pointer); }, source);
#pragma unroll
    for (int step = 0; step < kSteps; ++step, source = source + g.step_stride) {
      if (step < fragment.steps) loaded[step] = loaded[step].load(source, kReading);
    }
    loaded_edges.load(parameters.tensors, kReading);
  }

  // Converts what was loaded into what the pass keeps for its second sweep.
  FG_DEVICE void keep(P& pass) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (step < fragment.steps)
        items[step] = pass.keep(loaded[step], fragment.offset + step * g.step_stride);
    }
    loaded_edges.for_each(
        [&](int i) { edges[i] = pass.keep(loaded_edges.item(i), loaded_edges.offset(i)); });
  }

  template <class Visit>
  FG_DEVICE void for_each(Visit visit) {
    for_each_vector([&](int step) { visit(items[step]); });
    loaded_edges.for_each([&](int i) { visit(edges[i]); });
  }

  // Writes the output of the steps whose bits are set in `chosen`. Bit 0 also selects the edges.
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
  Edges<V> loaded_edges;
  Inputs<V, V::kWidth> loaded[kSteps];
  typename P::template Kept<V::kWidth> items[kSteps];
  typename P::template Kept<1> edges[Edges<V>::kRoom];

  template <class Visit>
  FG_DEVICE void for_each_vector(Visit visit) {
    u32 steps = fragment.steps;
    // Redo the comparisons below in each sweep. Otherwise the compiler keeps all their results
    // live.
    make_opaque(steps);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (step >= int(steps)) break;
      items[step].x.keep_unconverted();
      visit(step);
    }
  }
};
