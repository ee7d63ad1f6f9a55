// The kernel, for either pass and any strategy: sweep the tile to reduce it, exchange the result
// with the team, and sweep it again to write the output.
#pragma once

#include "backward.cuh"
#include "exchange.cuh"
#include "forward.cuh"

template <class V, class P>
FG_DEVICE void reducing_sweep(P& pass, Ring<V, P::kReadsGradient>& ring, const Tile<V>& tile,
                              const Parameters& parameters) {
  const Geometry& g = parameters.geometry;
#pragma unroll 1
  for (u32 chunk = 0; chunk < g.chunks; ++chunk) {
    ring.await_oldest();
    if (const int length = ring.length_of(chunk); length > 0) {
      pass.accumulate(ring.item(0), length, [&](auto visit) {
        ring.template for_each_item<!P::kReadsGradient>(chunk, length, visit);
      });
    }
    if (chunk + g.ring_chunks < g.chunks) {
      ring.refill(chunk + g.ring_chunks);
    } else {
      ring.keep();
    }
  }
  tile.for_each_edge(g, [&](i64 at) {
    const auto edge = Operands<V, 1, P::kReadsGradient>::load(parameters.tensors, at);
    pass.accumulate(edge, 1, [&](auto visit) { visit(edge, at); });
  });
}

// Takes what the ring still holds, then walks back through the rest, whose end may still be in L2.
// The first `landed` chunks need no wait.
template <class V, class P>
FG_DEVICE void applying_sweep(const P& pass, Ring<V, P::kReadsGradient>& ring, const Tile<V>& tile,
                              const Parameters& parameters, u32 landed) {
  const Geometry& g = parameters.geometry;
  const u32 evicted = g.chunks - g.ring_chunks;
  const bool all_at_once = landed == g.chunks;
#pragma unroll 1
  for (u32 turn = 0; turn < (all_at_once ? 1 : g.chunks); ++turn) {
    const u32 chunk = turn < g.ring_chunks ? evicted + turn : g.chunks - 1 - turn;
    if (turn >= landed) ring.await_oldest();
    const int length = all_at_once ? tile.steps : ring.length_of(chunk);
    ring.template for_each_item<false>(chunk, length,
                                       [&](const auto& item, i64 at) { pass.apply(item, at); });
    if (turn < evicted) {
      ring.refill(evicted - 1 - turn);
    } else {
      ring.keep();
    }
  }
  tile.for_each_edge(g, [&](i64 at) {
    pass.apply(Operands<V, 1, P::kReadsGradient>::load(parameters.tensors, at), at);
  });
}

// Keeps memory busy while this block reduces and waits, with the start of a later domain.
template <class V, bool kWithGradient>
FG_DEVICE void prefetch_ahead(const Parameters& parameters, const Seat<V>& seat, Domain domain) {
  const Geometry& g = parameters.geometry;
  if (g.prefetch_steps == 0) return;
  const Domain later = advance(domain, g.prefetch_distance, g);
  if (later.sample >= g.samples) return;
  const Tile<V> tile(g, seat, later);
  const int steps = smaller(tile.steps, int(g.prefetch_steps));
#pragma unroll 2
  for (int step = 0; step < steps; ++step) {
    const i64 at = tile.offset + step * g.step_stride;
    prefetch_to_l2(static_cast<const typename V::Input*>(parameters.tensors.input) + at);
    if constexpr (kWithGradient) {
      prefetch_to_l2(static_cast<const typename V::Result*>(parameters.tensors.grad_output) + at);
    }
  }
}

template <class V, template <class> class PassTemplate, template <class, class> class Strategy>
FG_DEVICE void group_norm(const Parameters& parameters) {
  using P = PassTemplate<V>;
  using Partial = typename P::Partial;
  using Team = Strategy<V, Partial>;
  const Geometry& g = parameters.geometry;
  const Seat<V> seat(g);
  Team team(parameters, seat);
  auto* table = shared_at<Partial>(g.table_offset);
  auto* totals = shared_at<typename P::Total>(g.totals_offset);

  Domain domain = seat.first_domain(g);
  do {
    const Tile<V> tile(g, seat, domain);
    P pass(parameters, seat, tile, domain);
    Ring<V, P::kReadsGradient> ring(parameters, tile,
                                    Team::kReduces ? 0 : g.chunks - g.ring_chunks);
    pass.prepare();
    const auto conclude = [&](u32 group, const Partial& total) {
      totals[group] = pass.conclude(group, total);
    };

    if constexpr (Team::kReduces) {
      reducing_sweep(pass, ring, tile, parameters);
      Partial partials[V::kBundles];
      pass.partials(partials);
      write_table(table, partials, g, seat);
      team.prepare();
      sync_block();  // the table is written
      reduce_segments<Partial>(
          g.slab_groups, g.group_entries,
          [&](u32 group, u32 i) { return table[group * g.group_entries + i]; },
          [&](u32 group, const Partial& partial) { team.publish(group, partial, conclude); });
      team.arrive();
      prefetch_ahead<V, P::kReadsGradient>(parameters, seat, domain);
      pass.reduce_channels();
    }

    if constexpr (Team::kApplies) {
      team.gather(conclude);
      sync_block();  // the totals are written
      if (tile.has_channels && pass.has_output()) {
#pragma unroll
        for (int b = 0; b < V::kBundles; ++b) pass.receive(b, totals[seat.group(g, b)]);
        applying_sweep(pass, ring, tile, parameters, Team::kReduces ? g.ring_chunks : 0);
      }
    }
    domain = advance(domain, g.round_distance, g);
  } while (Team::kRepeats && domain.sample < g.samples);
}
