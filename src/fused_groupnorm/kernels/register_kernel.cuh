// The kernel for tiles that fit in registers, and either pass. A small tensor's time is the latency
// of one warp's instructions, and this kernel has about a third as many as the ring kernel.
#pragma once

#include "backward.cuh"
#include "forward.cuh"

// A thread's vectors, and at most one edge.
template <class V, class P>
class RegisterTile {
 public:
  FG_DEVICE RegisterTile(const Parameters& parameters, const Tile<V>& tile)
      : g(parameters.geometry), tile(tile), has_edge(tile.team_lane < tile.edges(g)) {
    auto source = Source<V, P::kReadsGradient>::start(parameters.tensors) + tile.offset;
    make_opaque(source.x);  // or each step's address is worked out from scratch
    if constexpr (P::kReadsGradient) make_opaque(source.gradient);
#pragma unroll
    for (int step = 0; step < V::kRegisterSteps; ++step, source = source + g.step_stride) {
      if (step < tile.steps) loaded[step] = loaded[step].load(source);
    }
    if (has_edge) loaded_edge = loaded_edge.load(parameters.tensors, edge_offset());
  }

  // Replaces what was loaded by what the pass wants to keep of it.
  FG_DEVICE void digest(P& pass) {
#pragma unroll
    for (int step = 0; step < V::kRegisterSteps; ++step) {
      if (step < tile.steps) items[step] = pass.digest(loaded[step]);
    }
    if (has_edge) edge = pass.digest(loaded_edge);
  }

  template <class Visit>
  FG_DEVICE void for_each(Visit visit) {
#pragma unroll
    for (int step = 0; step < V::kRegisterSteps; ++step) {
      if (step >= tile.steps) break;
      items[step].x.keep_packed();
      visit(items[step]);
    }
    if (has_edge) visit(edge);
  }

  FG_DEVICE void apply(P& pass) {
    typename P::Output* target = pass.output() + tile.offset;
    make_opaque(target);
    for_each([&](const auto& item) {
      const bool is_edge = V::kHasEdges && item.kElements == 1;
      pass.apply(item, is_edge ? pass.output() + edge_offset() : target);
      target += g.step_stride;
    });
  }

 private:
  const Geometry& g;
  const Tile<V>& tile;
  const bool has_edge;
  Operands<V, V::kWidth, P::kReadsGradient> loaded[V::kRegisterSteps];
  Operands<V, 1, P::kReadsGradient> loaded_edge;
  typename P::template Digest<V::kWidth> items[V::kRegisterSteps];
  typename P::template Digest<1> edge;

  FG_DEVICE i64 edge_offset() const { return tile.edge_offset(g, tile.team_lane); }
};

template <class V, template <class> class PassTemplate, template <class> class Strategy>
FG_DEVICE void register_kernel(const Parameters& parameters) {
  using P = PassTemplate<V>;
  using Team = Strategy<V>;
  const Geometry& g = parameters.geometry;
  const Seat<V> seat(g, Team::kAlone);
  Team team(parameters, seat);
  const Domain domain = seat.first_domain(g);
  const Tile<V> tile(g, seat, domain);
  RegisterTile<V, P> held(parameters, tile);
  P pass(parameters, seat, tile, domain);
  prefetch_ahead<V, P::kReadsGradient>(parameters, seat, domain);
  team.prepare();
  pass.prepare();

  held.digest(pass);
  const auto total = pass.conclude(pass.reduce_held(held, team));
#pragma unroll
  for (int b = 0; b < V::kBundles; ++b) pass.receive(b, team.for_bundle(b, total));
  if (pass.has_output()) held.apply(pass);

  if (Team::speaks_for_group()) pass.save(Team::lane_group(), total);
  pass.write_first_sweep_gradients();
  pass.write_second_sweep_gradients();
}
