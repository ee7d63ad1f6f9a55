// The backward pass. Let n be the normalised input, z = w * n + b, where w and b include scale and
// shift, and dz = dy * activation'(z). Then, with means taken over the group,
//   dx = inverse_deviation * (w * dz - mean(w * dz) - n * mean(w * dz * n)).
// The first sweep sums dz and dz * n for each channel, which gives those means and the gradients of
// weight, bias, scale and shift. The second sweep writes dx, and sums it for the gradient of add.
// dz is never rounded to the storage type: it is either kept in full or computed again.
//
// A full-size scale is not part of w, and multiplies dz instead. After a forward with a residual, x
// is the saved sum, and the gradient that the sum got from elsewhere is added to dx.
//
// passes/pass.cuh describes the methods that the kernels call.
#pragma once

#include "passes/channel_sums.cuh"
#include "passes/pass.cuh"
#include "reduce/team_sum.cuh"

template <class V>
class Backward : public Pass<V> {
  using Base = Pass<V>;
  using Real = typename V::Real;
  using Base::coord;
  using Base::g;
  using Base::tensors;

 public:
  using Output = typename V::Input;
  using Partial = Sums<Real>;
  using Total = Sums<Real>;

  FG_DEVICE Backward(const Parameters& parameters, const ThreadCoord<V>& coord,
                     const Fragment<V>& fragment, Task task)
      : Base(parameters, coord, fragment, task), parameters(parameters) {
    if (!fragment.has_channels) return;
#pragma unroll
    for (int b = 0; b < V::kBundles; ++b) {
      const Real* saved = this->saved_statistics(coord.group(g, b));
      const auto field = [&](int i) { return Vector<Real, 1>::load(saved, i)[0]; };
      statistics[b] = {field(0), field(1), field(2)};
    }
  }

  FG_DEVICE void prepare() {
    if (g.row_blocks > 0) let_dependent_kernel_start();
#pragma unroll
    for (int b = 0; b < V::kBundles; ++b) this->set_coefficients(b, statistics[b]);
  }

  FG_DEVICE bool has_output() const { return tensors.grad_input != nullptr; }
  FG_DEVICE Output* output() const { return static_cast<Output*>(tensors.grad_input); }

  // ---- For fragments in registers, where there is room to keep dz.

  template <int kCount>
  struct Kept : Inputs<V, kCount> {
    Real dz[kCount];
  };

  template <class Item>
  FG_DEVICE Kept<Item::kElements> keep(const Item& item, i64 at) {
    const auto kept = with_dz(item, at);
    add_to(sums, kept);
    return kept;
  }

  template <class Held, class Team>
  FG_DEVICE Partial reduce_held(Held&, const Team& team, Real) const {
    // The table is still unused, and the barrier of team_sum serves it too.
    if (wants_first_sweep_gradients()) {
      Partial of_channels[V::kChannels];
      all_channel_sums(of_channels);
      write_table<false>(Table<V, Partial>(g), of_channels, g, coord);
    }
    Partial own[V::kBundles];
    partials(own);
    return team_sum(team, own, 0);
  }

  // ---- For the ring kernel.

  // In the contiguous layout all of a thread's elements go into one channel's sums, so each run is
  // summed separately to limit rounding drift. Channels-last has shorter sums, and no registers to
  // spare for this.
  template <class Item, class ForEachItem>
  FG_DEVICE void accumulate(const Item&, int, ForEachItem for_each_item) {
    Partial run[V::kChannels] = {};
    for_each_item([&](const Item& item, i64 at) {
      add_to(V::kChannelsLast ? sums : run, with_dz(item, at));
    });
    if (!V::kChannelsLast) sums[0] = merge(sums[0], run[0]);
  }

  // ---- For all kernels.

  FG_DEVICE void partials(Partial (&out)[V::kBundles]) const {
#pragma unroll
    for (int b = 0; b < V::kBundles; ++b) out[b] = {};
#pragma unroll
    for (int c = 0; c < V::kChannels; ++c) {
      const Real w = this->scaled(this->weight[c], c);
      out[V::bundle_of(c)].plain += w * channel_sums(c).plain;
      out[V::bundle_of(c)].product += w * channel_sums(c).product;
    }
  }

  FG_DEVICE Total conclude(const Partial& total) const {
    return {total.plain * Real(g.inverse_group_size), total.product * Real(g.inverse_group_size)};
  }

  FG_DEVICE void save(u32, const Total&) const {}

  FG_DEVICE void receive(int bundle, const Total& means) {
    const Statistics<Real>& s = statistics[bundle];
    tilt[bundle] = -s.inverse_deviation * (s.inverse_deviation * means.product);
    intercept[bundle] = -s.inverse_deviation * means.plain - tilt[bundle] * s.mean_lo;
  }

  template <class Item>
  FG_DEVICE void apply(const Item& item, Output* target) {
    Real dx[Item::kElements], added[V::kChannels];
#pragma unroll
    for (int i = 0; i < Item::kElements; ++i) {
      const int b = V::bundle_of(i), c = V::channel_of(i);
      dx[i] = this->gain[c] * dz_of(item, i) + (tilt[b] * this->centred(item, i) + intercept[b]);
      if constexpr (kPresent<typename V::SumGradient>) dx[i] += item.sum_gradient[i];
      added[c] = i == c ? dx[i] : added[c] + dx[i];
    }
    this->store_output(target, dx);
    if constexpr (kPresent<typename V::ResidualGradient>)
      this->store_output(
          static_cast<typename V::ResidualGradient*>(tensors.grad_residual) + (target - output()),
          dx);
#pragma unroll
    for (int c = 0; c < V::kChannels; ++c) dx_sums[c] += added[c];
  }

  // Every thread of the block must call these two.
  FG_DEVICE void write_first_sweep_gradients() const {
    if (!wants_first_sweep_gradients()) return;
    if constexpr (V::kRegisterSteps == 0) {  // or reduce_held has done this
      Partial own[V::kChannels];
      all_channel_sums(own);
      tabulate_channels(own, g, coord);
    }
    const auto affine = affine_gradients<V>(parameters);
    const auto modulation = modulation_gradients<V>(parameters);
    reduce_channels(g, coord, this->task, [&](u32 channel, i64 at, Partial total) {
      if constexpr (Base::kModulates) {
        const Real w = look_up<typename V::Affine>({tensors.weight, 0}, channel, 1);
        const Real b = look_up<typename V::Affine>({tensors.bias, 0}, channel, 0);
        const Real factor = this->multiplier_base() +
                            look_up<typename V::Modulation>(this->multiplier(), channel, 0);
        const Partial of_modulation = {total.plain, w * total.product + b * total.plain};
        modulation.store_in_row(tensors.scratch, at, of_modulation);
        total = {factor * total.plain, factor * total.product};
      }
      affine.store_in_row(tensors.scratch, at, total);
    });
    if constexpr (Base::kHasSlope)
      write_sums(modulation, [&](int c) { return Partial{0, slope_sums[c]}; });
  }

  FG_DEVICE void write_second_sweep_gradients() const {
    if constexpr (Base::kAdds)
      write_sums(add_gradient<V>(parameters), [&](int c) { return Partial{dx_sums[c], 0}; });
  }

 private:
  const Parameters& parameters;
  Statistics<Real> statistics[V::kBundles] = {};
  Partial sums[V::kChannels] = {};  // of dz, and of dz * (x + add - mean_hi)
  Real dx_sums[V::kChannels] = {};
  Real slope_sums[V::kChannels] = {};  // of dy * min(z, 0)
  // dx = gain * dz + tilt * (x + add - mean_hi) + intercept
  Real tilt[V::kBundles], intercept[V::kBundles];

  template <class Pair, class SumsOf>
  FG_DEVICE void write_sums(const Pair& gradients, SumsOf of_channel) const {
    if (!gradients.is_wanted()) return;
    Partial own[V::kChannels];
#pragma unroll
    for (int c = 0; c < V::kChannels; ++c) own[c] = of_channel(c);
    tabulate_channels(own, g, coord);
    reduce_channels(g, coord, this->task, [&](u32, i64 at, const Partial& total) {
      gradients.store_in_row(tensors.scratch, at, total);
    });
  }

  template <class Item>
  FG_DEVICE Real preactivation_gradient(const Item& item, int i) const {
    return this->activation(i).backward(Real(item.gradient[i]), this->preactivation(item, i));
  }

  template <int kCount>
  FG_DEVICE Real dz_of(const Inputs<V, kCount>& item, int i) const {
    Real dz = preactivation_gradient(item, i);
    if constexpr (kPresent<typename V::FullScale>) dz *= this->full_multiplier(item, i);
    return dz;
  }

  // Also writes the gradients of a full-size scale and shift.
  template <int kCount>
  FG_DEVICE Kept<kCount> with_dz(const Inputs<V, kCount>& item, i64 at) const {
    Kept<kCount> kept = {item};
    Real of_shift[kCount], of_scale[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      kept.dz[i] = dz_of(item, i);
      of_shift[i] = preactivation_gradient(item, i);
      of_scale[i] = of_shift[i] * this->before_full_terms(item, i);
    }
    if constexpr (kPresent<typename V::FullScale>)
      this->template store_if_wanted<typename V::FullScale>(tensors.grad_full_scale, at, of_scale);
    if constexpr (kPresent<typename V::FullShift>)
      this->template store_if_wanted<typename V::FullShift>(tensors.grad_full_shift, at, of_shift);
    return kept;
  }

  template <int kCount>
  FG_DEVICE Real dz_of(const Kept<kCount>& item, int i) const {
    return item.dz[i];
  }

  template <class Item>
  FG_DEVICE void add_to(Partial (&target)[V::kChannels], const Item& item) {
#pragma unroll
    for (int i = 0; i < Item::kElements; ++i) {
      const Real dz = dz_of(item, i);
      if constexpr (Base::kHasSlope) {
        const Real z = this->preactivation(item, i);
        if (!(z > 0)) slope_sums[V::channel_of(i)] += Real(item.gradient[i]) * z;
      }
      target[V::channel_of(i)].plain += dz;
      target[V::channel_of(i)].product += dz * this->centred(item, i);
    }
  }

  // Returns one channel's sums of dz and of dz * n.
  FG_DEVICE Partial channel_sums(int c) const {
    const Statistics<Real>& s = statistics[V::bundle_of(c)];
    return {sums[c].plain, (sums[c].product - s.mean_lo * sums[c].plain) * s.inverse_deviation};
  }

  FG_DEVICE void all_channel_sums(Partial (&out)[V::kChannels]) const {
#pragma unroll
    for (int c = 0; c < V::kChannels; ++c) out[c] = channel_sums(c);
  }

  FG_DEVICE bool wants_first_sweep_gradients() const {
    return affine_gradients<V>(parameters).is_wanted() ||
           (kPresent<typename V::Modulation> && modulation_gradients<V>(parameters).is_wanted());
  }

  template <class T>
  FG_DEVICE Real look_up(Term term, u32 channel, Real if_absent) const {
    if (term.values == nullptr) return if_absent;
    if constexpr (V::kHasPackedRows) channel = channel % g.operand_channels;
    return Vector<T, 1>::load(term.values, this->task.sample * term.sample_stride + channel)[0];
  }
};
