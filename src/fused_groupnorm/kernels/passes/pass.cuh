// The base of Forward and Backward. A pass object holds one thread's arithmetic for one task, and
// the kernels decide where the data waits. They call, in this order:
//
// - prepare(), before the first sweep.
// - keep() and reduce_held() for a fragment in registers, or accumulate() and partials() in the
//   ring kernel. This is the first sweep, and it yields Partials, which can be merged.
// - conclude(), which turns a whole group's Partial into its Total.
// - receive(), which gives each of the thread's bundles its group's Total.
// - apply() on each vector and edge, which writes the output. This is the second sweep.
//
// save() stores a Total for backward. write_first_sweep_gradients() and
// write_second_sweep_gradients() each follow their sweep, and do nothing in forward.
#pragma once

#include "common/moments.cuh"
#include "memory/inputs.cuh"
#include "passes/activation.cuh"

// A small operand's values for a thread's channels, still in their storage format. They are all
// kIfAbsent if the operand's address is null.
template <class V, class T, int kIfAbsent>
class ChannelValues {
  using Real = typename V::Real;
  Vector<T, V::kChannels> vector;

 public:
  FG_DEVICE ChannelValues(Term term, const Geometry& g, const Fragment<V>& fragment, Task task) {
    Real absent[V::kChannels];
#pragma unroll
    for (int c = 0; c < V::kChannels; ++c) absent[c] = kIfAbsent;
    vector = vector.rounded(absent);
    if (term.values == nullptr || !fragment.has_channels) return;
    const T* row = static_cast<const T*>(term.values) + task.sample * term.sample_stride;
    if constexpr (V::kHasPackedRows) {
      vector =
          vector.gather(row, [&](int c) { return (fragment.channel + c) % g.operand_channels; });
    } else {
      vector = vector.load_unaligned(row + fragment.channel);
    }
  }

  FG_DEVICE Real operator[](int channel) const { return vector[channel]; }
};

template <class V, int kIfAbsent>
struct ChannelValues<V, Absent, kIfAbsent> {
  FG_DEVICE ChannelValues(Term, const Geometry&, const Fragment<V>&, Task) {}
};

// Holds the small operands and the coefficients that follow from them.
template <class V>
class Pass {
 public:
  using Real = typename V::Real;

  // This only starts the small operands' loads. Nothing uses them until the fragment's own loads
  // are under way, so the latencies overlap.
  FG_DEVICE Pass(const Parameters& parameters, const ThreadCoord<V>& coord,
                 const Fragment<V>& fragment, Task task)
      : tensors(parameters.tensors),
        g(parameters.geometry),
        coord(coord),
        fragment(fragment),
        task(task),
        add({tensors.add, g.add_stride}, g, fragment, task),
        weight({tensors.weight, 0}, g, fragment, task),
        bias({tensors.bias, 0}, g, fragment, task),
        scale(multiplier(), g, fragment, task),
        shift({tensors.shift, g.shift_stride}, g, fragment, task) {}

 protected:
  static constexpr bool kAdds = kPresent<typename V::Add>;
  static constexpr bool kModulates = kPresent<typename V::Modulation>;
  const Tensors& tensors;
  const Geometry& g;
  const ThreadCoord<V>& coord;
  const Fragment<V>& fragment;
  const Task task;
  const ChannelValues<V, typename V::Add, 0> add;
  const ChannelValues<V, typename V::Affine, 1> weight;
  const ChannelValues<V, typename V::Affine, 0> bias;
  const ChannelValues<V, typename V::Modulation, 0> scale, shift;

  // The activation's argument is (x + add - mean_hi) * gain + offset.
  Real mean_hi[V::kBundles], gain[V::kChannels], offset[V::kChannels];

  FG_DEVICE typename V::Activation activation() const {
    if constexpr (kSameType<typename V::Activation, LeakyReLU<Real>>) {
      return {Real(tensors.negative_slope)};
    } else {
      return {};
    }
  }

  // The norm's result is multiplied by multiplier_base() + multiplier().
  FG_DEVICE Real multiplier_base() const { return tensors.factor == nullptr; }
  FG_DEVICE Term multiplier() const {
    if (tensors.factor != nullptr) return {tensors.factor, g.factor_stride};
    return {tensors.scale, g.scale_stride};
  }

  FG_DEVICE Real scaled(Real value, int channel) const {
    if constexpr (kModulates) value *= multiplier_base() + scale[channel];
    return value;
  }

  FG_DEVICE void set_coefficients(int bundle, const Statistics<Real>& statistics) {
    mean_hi[bundle] = statistics.mean_hi;
#pragma unroll
    for (int c = bundle * V::kBundleChannels; c < (bundle + 1) * V::kBundleChannels; ++c) {
      gain[c] = statistics.inverse_deviation * scaled(weight[c], c);
      offset[c] = scaled(bias[c], c) - statistics.mean_lo * gain[c];
      if constexpr (kModulates) offset[c] += shift[c];
    }
  }

  // Returns element i of x + add, which is what gets normalised.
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
    return value(x, i) - mean_hi[V::bundle_of(i)];
  }

  template <class X>
  FG_DEVICE Real preactivation(const X& x, int i) const {
    return centred(x, i) * gain[V::channel_of(i)] + offset[V::channel_of(i)];
  }

  // Returns the address of a group's Statistics. `group` counts from the start of the group set.
  FG_DEVICE Real* saved_statistics(u32 group) const {
    const i64 index = task.sample * g.groups + (task.group_set * g.set_groups + group);
    return static_cast<Real*>(tensors.statistics) + kStatisticsNumbers * index;
  }

  template <class T, int kCount>
  FG_DEVICE void store_output(T* target, const Real (&values)[kCount]) const {
    const auto bits = Vector<T, kCount>::rounded(values).bits;
    if (V::kIsLagged || (V::kRegisterSteps == 0 && g.evicts_output_first)) {
      store_streaming(target, bits);
    } else {
      store(target, bits);
    }
  }
};
