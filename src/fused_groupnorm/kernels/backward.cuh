// The backward pass. With n the normalised input, z = weight * n + bias and dz = dy *
// activation'(z):
//   dx = inverse_deviation * (weight * dz - mean(weight * dz) - n * mean(weight * dz * n))
// with means over the group. The first sweep sums dz and dz * n per channel, which gives those
// means and the gradients of bias and weight. The second recomputes dz rather than keep it rounded.
#pragma once

#include "affine_gradients.cuh"
#include "pass.cuh"

template <class V>
class Backward : public Pass<V> {
  using Base = Pass<V>;
  using Real = typename V::Real;
  using Base::domain;
  using Base::g;
  using Base::seat;
  using Base::tensors;
  using Base::tile;

 public:
  using Partial = GradientSums<Real>;
  using Total = GradientSums<Real>;
  static constexpr bool kReadsGradient = true;

  FG_DEVICE Backward(const Parameters& parameters, const Seat<V>& seat, const Tile<V>& tile,
                     Domain domain)
      : Base(parameters, seat, tile, domain) {
    if (!tile.has_channels) return;
#pragma unroll
    for (int b = 0; b < V::kBundles; ++b) {
      const Real* saved = this->saved_statistics(seat.group(g, b));
      const auto field = [&](int i) { return Vector<Real, 1>::load(saved, i)[0]; };
      statistics[b] = {field(0), field(1), field(2)};
    }
  }

  FG_DEVICE void prepare() {
    if (g.channel_sums_offset >= 0) let_dependent_kernel_start();
#pragma unroll
    for (int b = 0; b < V::kBundles; ++b) this->set_coefficients(b, statistics[b]);
  }

  FG_DEVICE bool has_output() const { return tensors.output != nullptr; }

  template <class Item, class ForEachItem>
  FG_DEVICE void accumulate(const Item&, int, ForEachItem for_each_item) {
    for_each_item([&](const Item& item, i64) {
#pragma unroll
      for (int i = 0; i < Item::kElements; ++i) {
        const Real dz = preactivation_gradient(item, i);
        sum[V::channel_of(i)] += dz;
        sum_times_centred[V::channel_of(i)] += dz * this->centred(item.x, i);
      }
    });
  }

  FG_DEVICE void partials(Partial (&out)[V::kBundles]) const {
#pragma unroll
    for (Partial& partial : out) partial = {};
#pragma unroll
    for (int c = 0; c < V::kChannels; ++c) {
      const Partial sums = channel_sums(c);
      out[V::bundle_of(c)].plain += this->weight(c) * sums.plain;
      out[V::bundle_of(c)].times_normalised += this->weight(c) * sums.times_normalised;
    }
  }

  // Writes this block's share of the gradients of weight and bias: a row of channel sums for
  // affine_gradients.cuh to add up, or the gradients themselves if it is the only row.
  FG_DEVICE void reduce_channels() const {
    if (tensors.grad_weight == nullptr && tensors.grad_bias == nullptr) return;
    Partial sums[V::kChannels];
#pragma unroll
    for (int c = 0; c < V::kChannels; ++c) sums[c] = channel_sums(c);
    Partial* table = shared_at<Partial>(g.table_offset);
    sync_block();  // the groups' entries have been read
    write_table(table, sums, g, seat);
    sync_block();  // the channels' entries are written

    const u32 first = domain.slab * g.slab_channels + seat.first_channel;
    const u32 count = smaller(g.columns * V::kChannels,
                              smaller(g.slab_channels - seat.first_channel, g.channels - first));
    const i64 row = domain.sample * g.row_parts.value + seat.row_part;
    const auto read = [&](u32 channel, u32 i) { return table[channel * g.table_rows + i]; };
    reduce_segments<Partial>(count, g.table_rows, read, [&](u32 channel, const Partial& total) {
      if (g.channel_sums_offset < 0) {
        store_affine_gradients<typename V::Affine>(tensors, first + channel, total);
      } else {
        store_partial(channel_sum_rows<Real>(tensors, g) + row * g.channels + (first + channel),
                      total);
      }
    });
  }

  FG_DEVICE Total conclude(u32, const Partial& total) const {
    return {total.plain * Real(g.inverse_group_size),
            total.times_normalised * Real(g.inverse_group_size)};
  }

  FG_DEVICE void receive(int bundle, const Total& means) {
    const Statistics<Real>& s = statistics[bundle];
    tilt[bundle] = -s.inverse_deviation * (s.inverse_deviation * means.times_normalised);
    level[bundle] = -s.inverse_deviation * means.plain - tilt[bundle] * s.residual;
  }

  template <class Item>
  FG_DEVICE void apply(const Item& item, i64 at) const {
    Real dx[Item::kElements];
#pragma unroll
    for (int i = 0; i < Item::kElements; ++i) {
      const Real correction =
          tilt[V::bundle_of(i)] * this->centred(item.x, i) + level[V::bundle_of(i)];
      dx[i] = this->gain[V::channel_of(i)] * preactivation_gradient(item, i) + correction;
    }
    this->template store_output<typename V::Input>(at, dx);
  }

 private:
  Statistics<Real> statistics[V::kBundles] = {};
  Real sum[V::kChannels] = {}, sum_times_centred[V::kChannels] = {};
  Real tilt[V::kBundles], level[V::kBundles];  // dx = gain * dz + tilt * (x - centre) + level

  template <class Item>
  FG_DEVICE Real preactivation_gradient(const Item& item, int i) const {
    return V::Activation::backward(Real(item.gradient[i]), this->preactivation(item.x, i));
  }

  FG_DEVICE Partial channel_sums(int c) const {
    const Statistics<Real>& s = statistics[V::bundle_of(c)];
    return {sum[c], (sum_times_centred[c] - s.residual * sum[c]) * s.inverse_deviation};
  }
};
