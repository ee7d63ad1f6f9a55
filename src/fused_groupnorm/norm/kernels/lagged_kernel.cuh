// The lagged kernel runs either pass on groups that are too large for a cluster but small compared
// with L2. Each block reduces one fragment, then writes the output of the fragment `lag` places
// earlier, which it reads again from L2. That fragment's totals are normally ready by then, so
// reads and writes do not pause for an exchange. The first ("lead") fragment is held in registers,
// and the second in a ring of one chunk.
//
// A block's place in this order is a ticket that it draws when it starts. It waits only for lower
// tickets, whose blocks have already started, so the grid need not fit on the GPU at once.
#pragma once

#include "memory/register_fragment.cuh"
#include "memory/ring.cuh"
#include "passes/backward.cuh"
#include "passes/forward.cuh"

// This helper kernel runs first. It marks the ticket counter and all slots as clear.
FG_DEVICE void clear_scratch(const Parameters& parameters) {
  let_dependent_kernel_start();
  auto* scratch = reinterpret_cast<Bits<kVectorBytes>*>(parameters.tensors.scratch);
  GlobalPartials::clear(scratch + (i64(block_index()) * block_threads() + thread_index()));
}

// Returns the block's place in the order of fragments. Every thread of the block must call it.
FG_DEVICE u32 draw_ticket(const Parameters& parameters) {
  u32* ticket = shared_at<u32>(parameters.geometry.inbox_offset);
  wait_for_previous_kernel();
  if (thread_index() == 0)  // a cleared counter holds -1, so the first ticket is 0
    *ticket = increment(reinterpret_cast<u32*>(parameters.tensors.scratch)) + 1;
  sync_block();  // the ticket is drawn
  // The shuffle shows the compiler that the ticket is uniform, so a warp needs one register for it.
  return shuffle_from(*ticket, 0);
}

// One team's slots in scratch memory: a partial for each group and fragment, then a total for each
// group. The team's last block has no fragment. It merges the others' partials and posts the
// totals.
template <class V, class Partial>
class LaggedPartials {
 public:
  FG_DEVICE LaggedPartials(const Parameters& parameters, const ThreadCoord<V>& coord)
      : g(parameters.geometry),
        fragments(g.team_blocks.value - 1),
        entries(reinterpret_cast<Partial*>(parameters.tensors.scratch + kTicketCounterBytes) +
                i64(coord.team) * g.team_blocks.value * g.set_groups) {}

  FG_DEVICE void post(u32 member, u32 group, const Partial& partial) const {
    GlobalPartials::post(entry(member, group), partial);
  }

  // Waits until the group's total is posted. The whole warp must call it.
  FG_DEVICE Partial await_total(u32 group) const {
    Partial merged;
    poll_as_warp([&] { return GlobalPartials::is_posted(merged = load_partial(total(group))); });
    return merged;
  }

  // Waits for all partials and posts the totals. Each group is first merged in several parts, so
  // that even a single group keeps the whole block busy. Every thread of the block must call it.
  FG_DEVICE void merge_partials() const {
    auto* table = shared_at<Partial>(g.table_offset);
    const u32 length = (fragments + kLaggedMergeParts - 1) / kLaggedMergeParts;
    const auto read = [&](u32 segment, u32 i) {
      const u32 member = segment % kLaggedMergeParts * length + i;
      return member < fragments ? load_partial(entry(member, segment / kLaggedMergeParts))
                                : Partial{};
    };
    reduce_segments<Partial>(
        g.set_groups * kLaggedMergeParts, length, read,
        [&](u32 segment, const Partial& part) { table[segment] = part; },
        [](const auto& batch) { return GlobalPartials::is_posted(batch); });
    sync_block();  // the parts are merged
    reduce_segments<Partial>(
        g.set_groups, kLaggedMergeParts,
        [&](u32 group, u32 i) { return table[group * kLaggedMergeParts + i]; },
        [&](u32 group, const Partial& merged) { GlobalPartials::post(total(group), merged); });
  }

 private:
  const Geometry& g;
  const u32 fragments;
  Partial* const entries;

  FG_DEVICE Partial* entry(u32 member, u32 group) const {
    return entries + (i64(group) * fragments + member);
  }
  // The totals follow the partials, where the entries of one more group would start.
  FG_DEVICE Partial* total(u32 group) const { return entry(group, g.set_groups); }
};

template <class V, template <class> class PassTemplate, template <class> class Team>
FG_DEVICE void lagged_kernel(const Parameters& parameters) {
  using P = PassTemplate<V>;
  using Partial = typename P::Partial;
  using Partials = LaggedPartials<V, Partial>;
  const Geometry& g = parameters.geometry;
  const u32 ticket = draw_ticket(parameters);

  // The first `lag` blocks have no earlier fragment. They take a place past the end of the grid,
  // whose fragment is empty.
  u32 place = ticket < g.lag ? grid_blocks() : ticket - g.lag;
  const ThreadCoord<V> lead_coord(g, ticket), early_coord(g, place);
  const Task lead_task = lead_coord.first_task(g);
  const Fragment<V> lead_fragment(g, lead_coord, lead_task),
      fragment(g, early_coord, early_coord.first_task(g));
  RegisterFragment<V, P> lead_held(parameters, lead_fragment);
  Ring<V> ring(parameters);
  ring.load_for_last_time(fragment);
  P lead_pass(parameters, lead_coord, lead_fragment, lead_task);

  if (lead_task.sample < g.samples) {
    const Partials slots(parameters, lead_coord);
    if (lead_coord.member + 1 == g.team_blocks.value) {
      slots.merge_partials();
    } else {
      const Team<V> block(parameters, lead_coord);
      const auto count = typename V::Real(lead_fragment.block_group_elements(g, lead_coord));
      lead_pass.prepare();
      lead_held.keep(lead_pass);
      const Partial partial = lead_pass.reduce_held(lead_held, block, count);
      if (block.speaks_for_group() && block.lane_group() < g.set_groups)
        slots.post(lead_coord.member, block.lane_group(), partial);
      lead_pass.write_first_sweep_gradients();
    }
  }
  // These are computed this late, the position for a second time, to save registers above.
  make_opaque(place);
  const ThreadCoord<V> coord(g, place);
  const Task task = coord.first_task(g);
  P pass(parameters, coord, fragment, task);
  Edges<V> edges(g, fragment);
  edges.load(parameters.tensors, Reading::kAll);
  ring.await_all_but(0);
  if (task.sample >= g.samples || coord.member + 1 == g.team_blocks.value || !pass.has_output())
    return;

  auto* totals = shared_at<typename P::Total>(g.totals_offset);
  if (const u32 group = thread_index(); group < kWarpSize) {
    const Partial total = Partials(parameters, coord).await_total(smaller(group, g.set_groups - 1));
    if (group < g.set_groups) pass.save(group, totals[group] = pass.conclude(total));
  }
  sync_block();  // the totals have arrived
  pass.prepare();
  if (fragment.has_channels) {
#pragma unroll
    for (int b = 0; b < V::kBundles; ++b) pass.receive(b, totals[coord.group(g, b)]);
  }
  const auto apply = [&](const auto& item, i64 at) {
    pass.apply(pass.summed(item), pass.output() + at);
  };
  ring.template for_each_item<!V::kIsBackward>(fragment, apply);
  edges.for_each([&](int i) { apply(edges.item(i), edges.offset(i)); });
  pass.write_second_sweep_gradients();
}
