// A thread's private queue of vectors in shared memory, filled a chunk at a time. No other thread
// touches it, so it needs no barrier. Whatever it holds after the first sweep of a tile is not read
// from global memory again; when the tile fits, that is all of it.
#pragma once

#include "tile.cuh"
#include "vector.cuh"

// The elements of x at one place, and in backward those of y's gradient.
template <class V, int kCount, bool kWithGradient>
struct Operands {
  using X = Vector<typename V::Input, kCount>;
  using Gradient = Vector<typename V::Result, kCount>;
  static constexpr int kElements = kCount;
  X x;
  Gradient gradient;

  FG_DEVICE static Operands load(const Tensors& tensors, i64 offset) {
    Operands operands;
    operands.x = X::load(tensors.input, offset);
    if constexpr (kWithGradient) operands.gradient = Gradient::load(tensors.grad_output, offset);
    return operands;
  }
};

template <class V, bool kWithGradient>
class Ring {
  using Item = Operands<V, V::kWidth, kWithGradient>;
  using X = typename Item::X;
  using Gradient = typename Item::Gradient;
  static constexpr int kSteps = V::kChunkSteps;
  static constexpr bool kAsync =
      kCanCopyAsync<X::kBytes> && (!kWithGradient || kCanCopyAsync<Gradient::kBytes>);

 public:
  // Starts loading the ring's worth of chunks that begins at `first_chunk`.
  FG_DEVICE Ring(const Parameters& parameters, const Tile<V>& tile, int first_chunk)
      : tensors(parameters.tensors), g(parameters.geometry), tile(tile) {
#pragma unroll 1
    for (u32 i = 0; i < g.ring_chunks; ++i) refill(first_chunk + i);
  }

  // In steps; zero or less in a thread whose share ends before this chunk.
  FG_DEVICE int length_of(int chunk) const { return smaller(tile.steps - chunk * kSteps, kSteps); }

  FG_DEVICE void await_oldest() const {
    if constexpr (kAsync) wait_for_all_but<7>(g.ring_chunks - 1);
  }

  FG_DEVICE Item item(int step) const {
    Item item;
    item.x = *x_slot(step);
    if constexpr (kWithGradient) item.gradient = *gradient_slot(step);
    return item;
  }

  // Calls visit(item, offset) for `length` steps from the start of the oldest chunk, `chunk`.
  // Unrolling a visit that computes the activation only costs registers: a vector's own elements
  // already keep the special function unit busy.
  template <bool kUnrolled, class Visit>
  FG_DEVICE void for_each_item(int chunk, int length, Visit visit) const {
    for_each_step<kUnrolled>(chunk, length, [&](int step, i64 at) { visit(item(step), at); });
  }

  // Starts loading `chunk` in place of the oldest.
  FG_DEVICE void refill(int chunk) {
    if constexpr (kAsync) {
      for_each_step<true>(chunk, length_of(chunk), [&](int step, i64 at) {
        copy_async(&x_slot(step)->bits, static_cast<const typename V::Input*>(tensors.input) + at);
        if constexpr (kWithGradient) {
          copy_async(&gradient_slot(step)->bits,
                     static_cast<const typename V::Result*>(tensors.grad_output) + at);
        }
      });
    } else {
      const i64 offset = offset_of(chunk);
      Item items[kSteps];
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        if (step < length_of(chunk))
          items[step] = Item::load(tensors, offset + step * g.step_stride);
      }
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        if (step >= length_of(chunk)) break;
        *x_slot(step) = items[step].x;
        if constexpr (kWithGradient) *gradient_slot(step) = items[step].gradient;
      }
    }
    keep();
  }

  // Makes the oldest chunk the newest. Its empty commit keeps the count of pending ones constant.
  FG_DEVICE void keep() {
    if constexpr (kAsync) commit_copies();
    oldest = oldest + 1 == g.ring_chunks ? 0 : oldest + 1;
  }

 private:
  const Tensors& tensors;
  const Geometry& g;
  const Tile<V>& tile;
  u32 oldest = 0;

  FG_DEVICE i64 offset_of(int chunk) const { return tile.offset + chunk * kSteps * g.step_stride; }

  template <bool kUnrolled, class Visit>
  FG_DEVICE void for_each_step(int chunk, int length, Visit visit) const {
    i64 at = offset_of(chunk);
    if (kUnrolled && length == kSteps) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step, at += g.step_stride) visit(step, at);
    } else {
#pragma unroll 1
      for (int step = 0; step < length; ++step, at += g.step_stride) visit(step, at);
    }
  }

  FG_DEVICE u32 slot(int step) const {
    return (oldest * kSteps + step) * block_threads() + thread_index();
  }
  FG_DEVICE X* x_slot(int step) const { return shared_at<X>(0) + slot(step); }
  FG_DEVICE Gradient* gradient_slot(int step) const {
    return shared_at<Gradient>(g.ring_steps * block_threads() * X::kBytes) + slot(step);
  }

  // The instruction takes a constant. Waiting for more than was asked is always right.
  template <int kMost>
  FG_DEVICE static void wait_for_all_but(u32 pending) {
    wait_for_copies<kMost>();
    if constexpr (kMost > 0) {
      if (pending < kMost) wait_for_all_but<kMost - 1>(pending);
    }
  }
};
