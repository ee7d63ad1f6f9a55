// The base of Forward and Backward. A pass object holds one thread's arithmetic for one task, and
// the kernels decide where the data waits. They call, in this order:
//
// - prepare(), before the first sweep.
// - keep() and reduce_held() for a fragment in registers, or accumulate() and partials() in the
//   ring kernel. This is the first sweep, and it yields Partials, which can be merged. It also
//   writes what needs no totals: the sum with a residual, and a full-size scale's and shift's
//   gradients.
// - conclude(), which turns a whole group's Partial into its Total.
// - receive(), which gives each of the thread's bundles its group's Total.
// - apply() on each vector and edge, which writes the output. This is the second sweep. It takes
//   what keep() returned, or summed() of what was loaded again.
//
// save() stores a Total for backward. write_first_sweep_gradients() and
// write_second_sweep_gradients() each follow their sweep, and do nothing in forward.
#pragma once

#include "base/moments.cuh"
#include "memory/channel_values.cuh"
#include "memory/inputs.cuh"
#include "memory/padding.cuh"
#include "passes/activation.cuh"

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
        scale(kHasSlope ? Term{} : multiplier(), g, fragment, task),
        shift({kHasSlope ? nullptr : tensors.shift, g.shift_stride}, g, fragment, task),
        slope({kHasSlope ? tensors.slope : nullptr, 0}, g, fragment, task) {}

  // With a residual, replaces x by the rounded sum, which is what gets normalised.
  template <class Item>
  FG_DEVICE Item summed(Item item) const {
    if constexpr (V::kRoundsSum) {
      Real sum[Item::kElements];
#pragma unroll
      for (int i = 0; i < Item::kElements; ++i) sum[i] = sum_of(item, i);
      item.x = item.x.rounded(sum);
    }
    return item;
  }

 protected:
  static constexpr bool kAdds = kPresent<typename V::Add>;
  static constexpr bool kHasSlope = kSameType<typename V::Activation, PReLU<Real>>;
  static constexpr bool kModulates = kPresent<typename V::Modulation> && !kHasSlope;
  const Tensors& tensors;
  const Geometry& g;
  const ThreadCoord<V>& coord;
  const Fragment<V>& fragment;
  const Task task;
  const ChannelValues<V, typename V::Add, 0> add;
  const ChannelValues<V, typename V::Affine, 1> weight;
  const ChannelValues<V, typename V::Affine, 0> bias;
  const ChannelValues<V, typename V::Modulation, 0> scale, shift, slope;

  // But for full-size terms, the activation's argument is (x + add - mean_hi) * gain + offset.
  Real mean_hi[V::kBundles], gain[V::kChannels], offset[V::kChannels];

  // That of a vector's element i.
  FG_DEVICE typename V::Activation activation(int i) const {
    if constexpr (kHasSlope) {
      return {{slope[V::channel_of(i)]}};
    } else {
      return activation_of<V>(tensors);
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

  template <class Item>
  FG_DEVICE Real sum_of(const Item& item, int i) const {
    Real sum = item.x[i];
    if constexpr (kPresent<typename V::Residual>) sum += item.residual[i];
    if constexpr (kAdds) sum += add[V::channel_of(i)];
    return sum;
  }

  // Returns element i of what gets normalised.
  template <class Item>
  FG_DEVICE Real value(const Item& item, int i) const {
    return V::kRoundsSum ? Real(item.x[i]) : sum_of(item, i);
  }

  template <class Item>
  FG_DEVICE Real centred(const Item& item, int i) const {
    return value(item, i) - mean_hi[V::bundle_of(i)];
  }

  template <class Item>
  FG_DEVICE Real before_full_terms(const Item& item, int i) const {
    return centred(item, i) * gain[V::channel_of(i)] + offset[V::channel_of(i)];
  }

  template <class Item>
  FG_DEVICE Real full_multiplier(const Item& item, int i) const {
    return V::kFullScaleIsFactor ? Real(item.scale[i]) : 1 + Real(item.scale[i]);
  }

  template <class Item>
  FG_DEVICE Real preactivation(const Item& item, int i) const {
    Real z = before_full_terms(item, i);
    if constexpr (kPresent<typename V::FullScale>) z *= full_multiplier(item, i);
    if constexpr (kPresent<typename V::FullShift>) z += item.shift[i];
    return z;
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

  // For a full-size result that may not be wanted.
  template <class T, int kCount>
  FG_DEVICE void store_if_wanted(void* base, i64 at, const Real (&values)[kCount]) const {
    if (base != nullptr) store_output(static_cast<T*>(base) + at, values);
  }
};
