// What the forward and backward passes share: a thread's view of one domain, and its coefficients.
#pragma once

#include "activation.cuh"
#include "reduce.cuh"
#include "ring.cuh"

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
        domain(domain) {
    load_affine(weights, tensors.weight, 1);
    load_affine(biases, tensors.bias, 0);
  }

 protected:
  const Tensors& tensors;
  const Geometry& g;
  const Seat<V>& seat;
  const Tile<V>& tile;
  const Domain domain;

  // The activation's argument is (x - centre) * gain + offset.
  Real centre[V::kBundles], gain[V::kChannels], offset[V::kChannels];

  FG_DEVICE Real weight(int channel) const { return weights[channel][0]; }

  FG_DEVICE void set_coefficients(int bundle, const Statistics<Real>& statistics) {
    centre[bundle] = statistics.centre;
#pragma unroll
    for (int c = bundle * V::kBundleChannels; c < (bundle + 1) * V::kBundleChannels; ++c) {
      gain[c] = statistics.inverse_deviation * weight(c);
      offset[c] = biases[c][0] - statistics.residual * gain[c];
    }
  }

  template <class X>
  FG_DEVICE Real centred(const X& x, int i) const {
    return x[i] - centre[V::bundle_of(i)];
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
  FG_DEVICE void store_output(i64 at, const Real (&values)[kCount]) const {
    T* target = static_cast<T*>(tensors.output) + at;
    const auto bits = Vector<T, kCount>::rounded(values).bits;
    if (g.stream_output) {
      store_streaming(target, bits);
    } else {
      store(target, bits);
    }
  }

 private:
  using Affine = Vector<typename V::Affine, 1>;
  Affine weights[V::kChannels], biases[V::kChannels];

  FG_DEVICE void load_affine(Affine (&values)[V::kChannels], const void* source, Real if_absent) {
    const Real absent[] = {if_absent};
#pragma unroll
    for (int c = 0; c < V::kChannels; ++c) values[c] = Affine::rounded(absent);
    if (source != nullptr && tile.has_channels) {
      const auto* own = static_cast<const typename V::Affine*>(source) + tile.channel;
#pragma unroll
      for (int c = 0; c < V::kChannels; ++c) values[c] = Affine::load(own, c);
    }
  }
};
