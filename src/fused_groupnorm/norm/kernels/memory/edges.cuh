// Edges are the elements of a contiguous row that lie before its first or after its last aligned
// vector. The threads of a column share them out, and this class holds one thread's in registers.
#pragma once

#include "memory/inputs.cuh"

template <class V>
class Edges {
  using Item = Inputs<V, 1>;

 public:
  static constexpr int kRoom = V::kHasEdges ? V::kThreadEdges : 1;

  FG_DEVICE Edges(const Geometry& g, const Fragment<V>& fragment) : g(g), fragment(fragment) {}

  FG_DEVICE void load(const Tensors& tensors, Reading reading) {
    for_each([&](int i) { loaded[i] = Item::load(tensors, offset(i), reading); });
  }

  FG_DEVICE const Item& item(int i) {
    // Otherwise the compiler converts the element right after its load, and the thread's later
    // loads wait for this one to land.
    loaded[i].x.keep_unconverted();
    if constexpr (V::kIsBackward) loaded[i].gradient.keep_unconverted();
    return loaded[i];
  }

  FG_DEVICE i64 offset(int i) const { return fragment.edge_offset(g, number(i)); }

  // Calls visit(i) for each edge that the thread has.
  template <class Visit>
  FG_DEVICE void for_each(Visit visit) const {
    if constexpr (V::kHasEdges) {
#pragma unroll
      for (int i = 0; i < kRoom; ++i) {
        if (number(i) < fragment.edges(g)) visit(i);
      }
    }
  }

 private:
  const Geometry& g;
  const Fragment<V>& fragment;
  Item loaded[kRoom];

  FG_DEVICE u32 number(int i) const { return fragment.team_thread + i * fragment.team_threads(g); }
};
