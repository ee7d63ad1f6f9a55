// Reads the small operands: weight, bias, and the terms that vary by sample and channel only.
#pragma once

#include "base/parameters.cuh"
#include "common/vector.cuh"

// A small operand's values for a thread's channels, still in their storage format. They are all
// kIfAbsent if the operand's address is null. `share` is the thread's Fragment or PatchPlace.
template <class V, class T, int kIfAbsent>
class ChannelValues {
  using Real = typename V::Real;
  Vector<T, V::kChannels> vector;

 public:
  template <class Share>
  FG_DEVICE ChannelValues(Term term, const Geometry& g, const Share& share, Task task) {
    Real absent[V::kChannels];
#pragma unroll
    for (int c = 0; c < V::kChannels; ++c) absent[c] = kIfAbsent;
    vector = vector.rounded(absent);
    if (term.values == nullptr || !share.has_channels) return;
    const T* row = static_cast<const T*>(term.values) + task.sample * term.sample_stride;
    if constexpr (V::kHasPackedRows) {
      vector = vector.gather(row, [&](int c) { return (share.channel + c) % g.operand_channels; });
    } else {
      vector = vector.load_unaligned(row + share.channel);
    }
  }

  FG_DEVICE Real operator[](int channel) const { return vector[channel]; }
};

template <class V, int kIfAbsent>
struct ChannelValues<V, Absent, kIfAbsent> {
  template <class Share>
  FG_DEVICE ChannelValues(Term, const Geometry&, const Share&, Task) {}
};
