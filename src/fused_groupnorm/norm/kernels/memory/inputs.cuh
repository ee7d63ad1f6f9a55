// Reads the full-size operands of a pass. Each is a stream, and all have the same element offsets.
#pragma once

#include "common/vector.cuh"
#include "memory/fragment.cuh"

// One Of<T> for each stream, whose element type T is Absent if the variant has no such stream.
template <class V, template <class> class Of>
struct Streams {
  Of<typename V::Input> x;
  Of<typename V::Gradient> gradient;  // of y, in backward
  Of<typename V::Residual> residual;  // or a full-size add
  Of<typename V::FullScale> scale;
  Of<typename V::FullShift> shift;
  Of<typename V::SumGradient> sum_gradient;
};

// Which streams to read.
enum class Reading {
  kAll,
  kFirstSweep,  // not those that only the output needs
  kStoredSum,   // x is the sum that the first sweep stored, so not the residual
};

// Calls visit(sets.x...), and likewise for each other stream that is read.
template <class V, class Visit, class... Sets>
FG_DEVICE void for_each_stream(Reading reading, Visit visit, Sets&... sets) {
  visit(sets.x...);
  if constexpr (V::kIsBackward) visit(sets.gradient...);
  if constexpr (kPresent<typename V::Residual>) {
    if (reading != Reading::kStoredSum) visit(sets.residual...);
  }
  if (!V::kIsBackward && reading == Reading::kFirstSweep) return;
  if constexpr (kPresent<typename V::FullScale>) visit(sets.scale...);
  if constexpr (kPresent<typename V::FullShift>) visit(sets.shift...);
  if (reading == Reading::kFirstSweep) return;
  if constexpr (kPresent<typename V::SumGradient>) visit(sets.sum_gradient...);
}

template <class T>
using ConstPointer = const T*;

// Pointers to the same element of all streams.
template <class V>
struct Source : Streams<V, ConstPointer> {
  FG_DEVICE static Source start(const Tensors& tensors, Reading reading = Reading::kAll) {
    const void* x = reading == Reading::kStoredSum ? tensors.sum : tensors.input;
    return {{static_cast<const typename V::Input*>(x),
             static_cast<const typename V::Gradient*>(tensors.grad_output),
             static_cast<const typename V::Residual*>(tensors.residual),
             static_cast<const typename V::FullScale*>(tensors.full_scale),
             static_cast<const typename V::FullShift*>(tensors.full_shift),
             static_cast<const typename V::SumGradient*>(tensors.grad_sum)}};
  }

  FG_DEVICE Source operator+(i64 offset) const {
    Source moved = *this;
    for_each_stream<V>(Reading::kAll, [&](auto*& pointer) { pointer += offset; }, moved);
    return moved;
  }
};

template <int kCount>
struct VectorsOf {
  template <class T>
  using Type = Vector<T, kCount>;
};

// Holds kCount elements of each stream.
template <class V, int kCount>
struct Inputs : Streams<V, VectorsOf<kCount>::template Type> {
  static constexpr int kElements = kCount;

  FG_DEVICE static Inputs load(const Source<V>& source, Reading reading) {
    Inputs item;
    const auto load_one = [](auto& vector, const auto* from) { vector = vector.load(from, 0); };
    for_each_stream<V>(reading, load_one, item, source);
    return item;
  }

  FG_DEVICE static Inputs load(const Tensors& tensors, i64 offset, Reading reading) {
    return load(Source<V>::start(tensors) + offset, reading);
  }
};

// Prefetches part of a later task into L2, to keep memory busy while this block reduces and waits.
template <class V>
FG_DEVICE void prefetch_ahead(const Parameters& parameters, const ThreadCoord<V>& coord,
                              Task task) {
  const Geometry& g = parameters.geometry;
  if (g.prefetch_steps == 0) return;
  const Task later = advance(task, g.prefetch_distance, g);
  if (later.sample >= g.samples) return;
  const Fragment<V> fragment(g, coord, later);
  const int steps = smaller(fragment.steps - int(g.prefetch_first), int(g.prefetch_steps));
  auto source =
      Source<V>::start(parameters.tensors) + (fragment.offset + g.prefetch_first * g.step_stride);
  constexpr Reading kReading = V::kRegisterSteps > 0 ? Reading::kAll : Reading::kFirstSweep;
#pragma unroll 1
  for (int step = 0; step < steps; ++step, source = source + g.step_stride)
    for_each_stream<V>(kReading, [](const auto* from) { prefetch_to_l2(from); }, source);
}
