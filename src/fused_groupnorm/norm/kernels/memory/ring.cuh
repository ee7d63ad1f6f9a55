// A ring is a thread's private queue of vectors in shared memory, filled one chunk at a time. No
// other thread touches it, so it needs no barrier. The ring kernel does not reload what the ring
// still holds after the first sweep, so a fragment that fits is read from global memory only once.
#pragma once

#include "memory/inputs.cuh"

template <class V>
class Ring {
  using Item = Inputs<V, V::kWidth>;
  template <class T>
  using Slot = Vector<T, V::kWidth>*;
  using Slots = Streams<V, Slot>;
  static constexpr int kSteps = V::kChunkSteps;

 public:
  static constexpr bool kAsync = kCanCopyAsync<V::kWidth * V::kSmallestElement>;

  FG_DEVICE explicit Ring(const Parameters& parameters)
      : tensors(parameters.tensors), g(parameters.geometry) {}

  FG_DEVICE Run chunk_of(Run fragment, int index) const {
    return {fragment.offset + index * kSteps * g.step_stride,
            smaller(fragment.steps - index * kSteps, kSteps)};
  }

  // Returns once all but the latest `pending` calls of load() have landed.
  FG_DEVICE void await_all_but(u32 pending) const {
    if constexpr (kAsync) wait_for_all_but<7>(pending);
  }

  FG_DEVICE Item item(int step) const {
    Item item;
    const Slots from = slots(oldest, step);
    for_each_stream<V>(Reading::kAll, [](auto& vector, auto* slot) { vector = *slot; }, item, from);
    return item;
  }

  // Calls visit(item, offset) for a run that starts with the oldest chunk.
  template <bool kUnrolled, class Visit>
  FG_DEVICE void for_each_item(Run run, Visit visit) const {
    for_each_step<kUnrolled>(run, [&](int step, i64 at) { visit(item(step), at); });
  }

  // Starts loading `chunk` into the place `distance` after the oldest. An empty chunk also counts
  // as a load for await_all_but.
  FG_DEVICE void load(Run chunk, u32 distance, Reading reading) {
    const u32 place = wrapped(oldest + distance);
    if constexpr (kAsync) {
      for_each_step<true>(chunk, [&](int step, i64 at) {
        const auto source = Source<V>::start(tensors, reading) + at;
        const Slots to = slots(place, step);
        const auto copy = [](auto* slot, const auto* from) {
          copy_async<false>(&slot->bits, from);
        };
        for_each_stream<V>(reading, copy, to, source);
      });
      commit_copies();
    } else {
      Item items[kSteps];
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        if (step < chunk.steps)
          items[step] = Item::load(tensors, chunk.offset + step * g.step_stride, reading);
      }
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        if (step >= chunk.steps) break;
        const Slots to = slots(place, step);
        for_each_stream<V>(
            reading, [](auto* slot, auto& vector) { *slot = vector; }, to, items[step]);
      }
    }
  }

  // Starts the lagged kernel's second read of a fragment, and tells L2 that it need not keep the
  // data. The whole warp must call it.
  FG_DEVICE void load_for_last_time(Run fragment) {
    if constexpr (kAsync) {
      Slots to = slots(0, 0);
      for_each_stream<V>(
          Reading::kAll, [](auto*& slot) { slot = hidden_shared_address(slot); }, to);
      auto source = Source<V>::start(tensors) + fragment.offset;
#pragma unroll
      for (int step = 0; step < kSteps; ++step, source = source + g.step_stride) {
        if (step >= fragment.steps) break;
        const auto copy = [&](auto* first, const auto* from) {
          copy_async<true>(&first[step * kWarpSize].bits, from);
        };
        for_each_stream<V>(Reading::kAll, copy, to, source);
      }
      commit_copies();
    } else {
      load(fragment, 0, Reading::kAll);
    }
  }

  // Advances the ring by one chunk, so that the oldest place becomes the newest.
  FG_DEVICE void turn() { oldest = wrapped(oldest + 1); }

 private:
  const Tensors& tensors;
  const Geometry& g;
  u32 oldest = 0;

  template <bool kUnrolled, class Visit>
  FG_DEVICE void for_each_step(Run run, Visit visit) const {
    i64 at = run.offset;
    if (kUnrolled && run.steps == kSteps) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step, at += g.step_stride) visit(step, at);
    } else {
#pragma unroll 1
      for (int step = 0; step < run.steps; ++step, at += g.step_stride) visit(step, at);
    }
  }

  FG_DEVICE u32 wrapped(u32 place) const {
    return place >= g.ring_chunks ? place - g.ring_chunks : place;
  }
  FG_DEVICE u32 slot(u32 place, int step) const {
    if constexpr (V::kIsLagged)  // copy_async needs a thread's steps to be a constant apart
      return (thread_index() / kWarpSize * g.ring_steps + step) * kWarpSize +
             thread_index() % kWarpSize;
    return (place * kSteps + step) * block_threads() + thread_index();
  }

  // Each stream has its own part of shared memory.
  FG_DEVICE Slots slots(u32 place, int step) const {
    Slots found;
    u32 start = 0;
    for_each_stream<V>(
        Reading::kAll,
        [&](auto*& pointer) {
          pointer = static_cast<decltype(+pointer)>(static_cast<void*>(shared_at<char>(start))) +
                    slot(place, step);
          start += g.ring_steps * block_threads() * sizeof(*pointer);
        },
        found);
    return found;
  }

  // The wait instruction takes only a constant, so this steps down from kMost to `pending`. If
  // `pending` is above kMost it waits for more loads than it must, which is always safe.
  template <int kMost>
  FG_DEVICE static void wait_for_all_but(u32 pending) {
    wait_for_copies<kMost>();
    if constexpr (kMost > 0) {
      if (pending < kMost) wait_for_all_but<kMost - 1>(pending);
    }
  }
};
