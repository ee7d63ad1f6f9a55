// The ring kernel runs either pass on fragments of any size. A first sweep moves the fragment
// through a ring in shared memory and reduces it. The team then exchanges its results, and a second
// sweep writes the output. Strategy is a class of reduce/exchange.cuh or reduce/shards.cuh.
#pragma once

#include "memory/ring.cuh"
#include "passes/backward.cuh"
#include "passes/forward.cuh"
#include "reduce/shards.cuh"

// Unrolling a loop that computes the activation costs registers. It pays only if a vector has too
// few elements to keep the special function unit busy.
template <class V>
constexpr bool kIsNarrow = V::kWidth * sizeof(typename V::Input) <= 4;

// The first sweep loads what only the output needs just for the chunks that will stay in the ring.
template <class Team>
FG_DEVICE Reading first_reading(const Geometry& g, u32 chunk) {
  return Team::kApplies && chunk + g.ring_chunks >= g.chunks ? Reading::kAll : Reading::kFirstSweep;
}

// If the first sweep stored the sum, the second reads that instead of both its parts. A load
// through registers could not, as it goes through a cache for data that no one writes.
template <class V>
FG_DEVICE Reading second_reading(const Tensors& tensors) {
  const bool has_sum = V::kRoundsSum && Ring<V>::kAsync && tensors.sum != nullptr;
  return has_sum ? Reading::kStoredSum : Reading::kAll;
}

// Starts the loads that the kernel's first sweep expects to be under way.
template <class Team, class V>
FG_DEVICE void start_loading(Ring<V>& ring, Run fragment, const Parameters& parameters) {
  const Geometry& g = parameters.geometry;
#pragma unroll 1
  for (u32 i = 0; i < (Team::kReduces ? g.chunks_ahead : g.ring_chunks); ++i) {
    const Run chunk = ring.chunk_of(fragment, Team::kReduces ? i : g.chunks - g.ring_chunks + i);
    ring.load(chunk, i,
              Team::kReduces ? first_reading<Team>(g, i) : second_reading<V>(parameters.tensors));
  }
}

// The first sweep accumulates the fragment, one chunk at a time. Loads run only a few chunks ahead.
// With more in flight, threads stall on issuing them until nearly all have landed, and the
// arithmetic comes after the transfer instead of overlapping it.
template <class Team, class V, class P, class BeforeLastWait>
FG_DEVICE void reducing_sweep(P& pass, Ring<V>& ring, const Fragment<V>& fragment,
                              const Parameters& parameters, BeforeLastWait before_last_wait) {
  const Geometry& g = parameters.geometry;
#pragma unroll 1
  for (u32 index = 0; index < g.chunks; ++index, ring.turn()) {
    const u32 ahead = index + g.chunks_ahead;
    ring.load(ring.chunk_of(fragment, ahead), g.chunks_ahead, first_reading<Team>(g, ahead));
    if (index + 1 == g.chunks) before_last_wait();
    ring.await_all_but(g.chunks_ahead);
    if (const Run chunk = ring.chunk_of(fragment, index); chunk.steps > 0) {
      pass.accumulate(ring.item(0), chunk.steps, [&](auto visit) {
        ring.template for_each_item<!V::kIsBackward || kIsNarrow<V>>(chunk, visit);
      });
    }
  }
  fragment.for_each_edge(g, [&](i64 at) {
    const auto edge = Inputs<V, 1>::load(parameters.tensors, at, Reading::kFirstSweep);
    pass.accumulate(edge, 1, [&](auto visit) { visit(edge, at); });
  });
}

// The second sweep writes the output. It starts with the chunks that are still in the ring, then
// reloads the others from last to first, because the latest are the likeliest to be in L2. Once it
// has nothing left to reload, it uses the free places to start loading the `next` fragment.
template <class Team, class V, class P>
FG_DEVICE void applying_sweep(P& pass, Ring<V>& ring, const Fragment<V>& fragment, Run next,
                              const Parameters& parameters) {
  const Geometry& g = parameters.geometry;
  const u32 evicted = g.chunks - g.ring_chunks;
  // If the whole fragment is in the ring and no task follows, one loop can cover all its chunks.
  const bool all_at_once = Team::kReduces && !Team::kRepeats && evicted == 0 && !kIsNarrow<V>;
#pragma unroll 1
  for (u32 turn = 0; turn < (all_at_once ? 1 : g.chunks); ++turn, ring.turn()) {
    const bool is_reloaded = !Team::kReduces || turn >= g.ring_chunks;
    if (is_reloaded) ring.await_all_but(g.ring_chunks - 1);
    Run run = ring.chunk_of(fragment, turn < g.ring_chunks ? evicted + turn : g.chunks - 1 - turn);
    if (all_at_once) run.steps = fragment.steps;
    if (!pass.has_output()) run.steps = 0;
    Reading reading = second_reading<V>(parameters.tensors);
    const bool is_summed = is_reloaded && reading == Reading::kStoredSum;
    ring.template for_each_item<kIsNarrow<V>>(run, [&](auto item, i64 at) {
      if (!is_summed) item = pass.summed(item);
      pass.apply(item, pass.output() + at);
    });
    Run later = {};
    if (turn < evicted) {
      later = ring.chunk_of(fragment, evicted - 1 - turn);
    } else if (Team::kRepeats && turn - evicted < g.chunks_ahead) {
      later = ring.chunk_of(next, turn - evicted);
      reading = first_reading<Team>(g, turn - evicted);
    }
    ring.load(later, 0, reading);
  }
  if (!pass.has_output()) return;
  fragment.for_each_edge(g, [&](i64 at) {
    const auto edge = Inputs<V, 1>::load(parameters.tensors, at, Reading::kAll);
    pass.apply(pass.summed(edge), pass.output() + at);
  });
}

template <class V, template <class> class PassTemplate, template <class, class> class Strategy>
FG_DEVICE void ring_kernel(const Parameters& parameters) {
  using P = PassTemplate<V>;
  using Partial = typename P::Partial;
  using Team = Strategy<V, Partial>;
  const Geometry& g = parameters.geometry;
  const ThreadCoord<V> coord(g, block_index(), Team::kAlone);
  Team team(parameters, coord);
  const Table<V, Partial> table(g);
  auto* totals = shared_at<typename P::Total>(g.totals_offset);

  Task task = coord.first_task(g);
  Ring<V> ring(parameters);
  for (bool is_first = true;; is_first = false) {
    const Fragment<V> fragment(g, coord, task);
    // Loads return in order, so the small operands' must not queue behind those of the ring.
    P pass(parameters, coord, fragment, task);
    if (is_first) start_loading<Team>(ring, fragment, parameters);
    pass.prepare();
    const auto conclude = [&](u32 group, const Partial& total) {
      const auto concluded = pass.conclude(total);
      totals[group] = concluded;
      pass.save(group, concluded);
    };

    if constexpr (Team::kReduces) {
      reducing_sweep<Team>(pass, ring, fragment, parameters, [&] { team.prepare(); });
      Partial partials[V::kBundles];
      pass.partials(partials);
      write_table(table, partials, g, coord);
      sync_block();  // the table is written
      reduce_segments<Partial>(
          g.set_groups, g.group_entries,
          [&](u32 group, u32 i) { return table[group * g.group_entries + i]; },
          [&](u32 group, const Partial& partial) { team.publish(group, partial, conclude); });
      prefetch_ahead(parameters, coord, task);
      pass.write_first_sweep_gradients();
    }

    if constexpr (Team::kApplies) {
      team.gather(task, conclude);
      sync_block();  // the totals are written
      if (fragment.has_channels) {
#pragma unroll
        for (int b = 0; b < V::kBundles; ++b) pass.receive(b, totals[coord.group(g, b)]);
      }
      task = advance(task, g.round_distance, g);
      const bool is_last = !Team::kRepeats || task.sample >= g.samples;
      const Run next = is_last ? Run{} : Run(Fragment<V>(g, coord, task));
      applying_sweep<Team>(pass, ring, fragment, next, parameters);
      pass.write_second_sweep_gradients();
      if (is_last) return;
      if (V::kIsBackward && kPresent<typename V::Add>) sync_block();  // the table is free again
    } else {
      return;
    }
  }
}
