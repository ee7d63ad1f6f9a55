// A thread's vectors and edges, held in registers.
#pragma once

#include "memory/edges.cuh"

template <class V, class P>
class RegisterTile {
  static constexpr int kSteps = V::kRegisterSteps;
  using LoadedEdges = Edges<V, P::kReadsGradient>;

 public:
  FG_DEVICE RegisterTile(const Parameters& parameters, const Tile<V>& tile)
      : g(parameters.geometry), tile(tile), loaded_edges(g, tile) {
    auto source = Source<V, P::kReadsGradient>::start(parameters.tensors) + tile.offset;
    make_opaque(source.x);  // or each step's address is worked out from scratch
    if constexpr (P::kReadsGradient) make_opaque(source.gradient);
#pragma unroll
    for (int step = 0; step < kSteps; ++step, source = source + g.step_stride) {
      if (step < tile.steps) loaded[step] = loaded[step].load(source);
    }
    loaded_edges.load(parameters.tensors);
  }

  // Replaces what was loaded by what the pass wants to keep of it.
  FG_DEVICE void digest(P& pass) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (step < tile.steps) items[step] = pass.digest(loaded[step]);
    }
    loaded_edges.for_each([&](int i) { edges[i] = pass.digest(loaded_edges.item(i)); });
  }

  template <class Visit>
  FG_DEVICE void for_each(Visit visit) {
    for_each_vector([&](int step) { visit(items[step]); });
    loaded_edges.for_each([&](int i) { visit(edges[i]); });
  }

  // To the steps whose bits are set in `chosen`. The edges go with the first.
  FG_DEVICE void apply(P& pass, u32 chosen) {
    typename P::Output* target = pass.output() + tile.offset;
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
  const Tile<V>& tile;
  LoadedEdges loaded_edges;
  Operands<V, V::kWidth, P::kReadsGradient> loaded[kSteps];
  typename P::template Digest<V::kWidth> items[kSteps];
  typename P::template Digest<1> edges[LoadedEdges::kRoom];

  template <class Visit>
  FG_DEVICE void for_each_vector(Visit visit) {
    u32 steps = tile.steps;
    make_opaque(steps);  // or each step's test is kept from one sweep to the next
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (step >= int(steps)) break;
      items[step].x.keep_packed();
      visit(step);
    }
  }
};
