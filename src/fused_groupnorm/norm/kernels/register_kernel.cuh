// The register kernel runs either pass when each thread's fragment fits in registers, so the input
// is loaded only once. The latency of one warp's instructions decides a small tensor's time, and
// this kernel has about a third as many instructions as the ring kernel.
//
// V is a Variant, PassTemplate is Forward or Backward, and Strategy is a class of
// reduce/team_sum.cuh. planner/plan.py defines the terms that all the kernels use.
#pragma once

#include "memory/register_fragment.cuh"
#include "passes/backward.cuh"
#include "passes/forward.cuh"

// When SMs would otherwise be idle, two blocks (replicas) may take the same task. Each sums the
// whole task and gets the same bits, so they need no exchange, and each writes half of the output.
// This struct gives a block its task and the steps that it writes.
template <class V>
struct Replica {
  u32 block = block_index(), number = 0, steps_to_write = ~0u;

  FG_DEVICE Replica() {
    if constexpr (V::kHasReplicas) {
      number = block % 2;
      block /= 2;
      // A replica writes every other step. Which one writes step 0 alternates between warps, so
      // that both write about as much.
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
  prefetch_ahead(parameters, coord, task);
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
