// What the forward and backward passes share: a thread's view of one domain, and its coefficients.
#pragma once

#include "passes/activation.cuh"
#include "common/moments.cuh"
#include "memory/operands.cuh"

// A small operand's values at a thread's channels, still packed.
template <class V, class T, int kIfAbsent>
class ChannelValues {
  using Real = typename V::Real;
  Vector<T, V::kChannels> vector;

 public:
  FG_DEVICE ChannelValues(Term term, const Geometry& g, const Tile<V>& tile, Domain domain) {
    Real absent[V::kChannels];
#pragma unroll
    for (int c = 0; c < V::kChannels; ++c) absent[c] = kIfAbsent;
    vector = vector.rounded(absent);
    if (term.values == nullptr || !tile.has_channels) return;
    const T* row = static_cast<const T*>(term.values) + domain.sample * term.sample_stride;
    if constexpr (V::kIsFolded) {
      vector = vector.gather(row, [&](int c) { return g.operand_channels.rest(tile.channel + c); });
    } else {
      vector = vector.load_unaligned(row + tile.channel);
    }
  }

  FG_DEVICE Real operator[](int channel) const { return vector[channel]; }
};

template <class V, int kIfAbsent>
struct ChannelValues<V, Absent, kIfAbsent> {
  FG_DEVICE ChannelValues(Term, const Geometry&, const Tile<V>&, Domain) {}
};

template <class V>
class Pass {
 public:
  using Real = typename V::Real;

  // Only starts the loads: they are first used once the tile's own loads are under way.
  FG_DEVICE Pass(const Parameters& parameters, const Seat<V>& seat, const Tile<V>& tile,
                 Domain domain)
      : tensors(parameters.tensors),
        g(parameters.geometry),
        seat(seat),
        tile(tile),
        domain(domain),
        add(tensors.add, g, tile, domain),
        weight({tensors.weight, 0}, g, tile, domain),
        bias({tensors.bias, 0}, g, tile, domain),
        scale(tensors.scale, g, tile, domain),
        shift(tensors.shift, g, tile, domain) {}

 protected:
  static constexpr bool kAdds = kPresent<typename V::Add>;
  static constexpr bool kModulates = kPresent<typename V::Modulation>;
  const Tensors& tensors;
  const Geometry& g;
  const Seat<V>& seat;
  const Tile<V>& tile;
  const Domain domain;
  const ChannelValues<V, typename V::Add, 0> add;
  const ChannelValues<V, typename V::Affine, 1> weight;
  const ChannelValues<V, typename V::Affine, 0> bias;
  const ChannelValues<V, typename V::Modulation, 0> scale, shift;

  // The activation's argument is (x + add - centre) * gain + offset.
  Real centre[V::kBundles], gain[V::kChannels], offset[V::kChannels];

  FG_DEVICE Real scaled(Real value, int channel) const {
    if constexpr (kModulates) value += value * scale[channel];
    return value;
  }

  FG_DEVICE void set_coefficients(int bundle, const Statistics<Real>& statistics) {
    centre[bundle] = statistics.centre;
#pragma unroll
    for (int c = bundle * V::kBundleChannels; c < (bundle + 1) * V::kBundleChannels; ++c) {
      gain[c] = statistics.inverse_deviation * scaled(weight[c], c);
      offset[c] = scaled(bias[c], c) - statistics.residual * gain[c];
      if constexpr (kModulates) offset[c] += shift[c];
    }
  }

  // What is normalised.
  template <class X>
  FG_DEVICE Real value(const X& x, int i) const {
    if constexpr (kAdds) {
      return x[i] + add[V::channel_of(i)];
    } else {
      return x[i];
    }
  }

  template <class X>
  FG_DEVICE Real centred(const X& x, int i) const {
    return value(x, i) - centre[V::bundle_of(i)];
  }

  template <class X>
  FG_DEVICE Real preactivation(const X& x, int i) const {
    return centred(x, i) * gain[V::channel_of(i)] + offset[V::channel_of(i)];
  }

  // The three saved Reals of a group of this slab.
  FG_DEVICE Real* saved_statistics(u32 group) const {
    const i64 index = domain.sample * g.groups + (domain.slab * g.slab_groups + group);
    return static_cast<Real*>(tensors.statistics) + 3 * index;
  }

  template <class T, int kCount>
  FG_DEVICE void store_output(T* target, const Real (&values)[kCount]) const {
    const auto bits = Vector<T, kCount>::rounded(values).bits;
    if (V::kStreams || (V::kRegisterSteps == 0 && g.stream_output)) {
      store_streaming(target, bits);
    } else {
      store(target, bits);
    }
  }
};
