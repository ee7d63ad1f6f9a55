// The kernel for fragments that fit in registers, and either pass. A small tensor's time is the
// latency of one warp's instructions, and this kernel has about a third as many as the ring kernel.
#pragma once

#include "memory/register_fragment.cuh"
#include "passes/backward.cuh"
#include "passes/forward.cuh"

// Where SMs would be idle, two blocks may hold the same task. Each of these replicas sums all of
// it, to the same bits, and writes half of the output. So they need no exchange.
template <class V>
struct Replica {
  u32 block = block_index(), number = 0, steps_to_write = ~0u;

  FG_DEVICE Replica() {
    if constexpr (V::kHasReplicas) {
      number = block % 2;
      block /= 2;
      // Every other step. Warps take turns at the first, so that both replicas write about as much.
      steps_to_write = 0x55555555u << (number + thread_index() / kWarpSize) % 2;
    }
  }
};

template <class V, template <class> class PassTemplate, template <class> class Strategy>
FG_DEVICE void register_kernel(const Parameters& parameters) {
  using P = PassTemplate<V>;
  using Team = Strategy<V>;
  const Geometry& g = parameters.geometry;
  const Replica<V> replica;
  const ThreadCoord<V> coord(g, replica.block, Team::kAlone);
  Team team(parameters, coord);
  const Task task = coord.first_task(g);
  const Fragment<V> fragment(g, coord, task);
  RegisterFragment<V, P> held(parameters, fragment);
  P pass(parameters, coord, fragment, task);
  prefetch_ahead<V, P::kReadsGradient>(parameters, coord, task);
  team.prepare();
  pass.prepare();

  held.keep(pass);
  const auto total = pass.conclude(pass.reduce_held(held, team, typename V::Real(g.group_size)));
#pragma unroll
  for (int b = 0; b < V::kBundles; ++b) pass.receive(b, team.for_bundle(b, total));
  if (pass.has_output()) held.apply(pass, replica.steps_to_write);

  if (Team::speaks_for_group() && replica.number == 0) pass.save(Team::lane_group(), total);
  pass.write_first_sweep_gradients();
  pass.write_second_sweep_gradients();
}
