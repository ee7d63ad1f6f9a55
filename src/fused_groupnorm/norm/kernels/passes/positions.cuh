// The passes of the RMS norm over each position's channels. With n = x * inverse and
// dn = dy * activation'(z) * weight, and the mean taken over the channels,
//   dx = inverse * (dn - n * mean(dn * n)).
// Forward saves each position's inverse. It is negated where eps has clamped the norm, since the
// mean then drops out of dx.
//
// An object serves one thread, for one column part. For each tile, the kernel calls load() and
// add_up(), sums over the columns, passes each sum through conclude(), and calls apply().
#pragma once

#include "memory/channel_values.cuh"
#include "memory/padding.cuh"
#include "memory/patch.cuh"
#include "passes/activation.cuh"
#include "passes/channel_sums.cuh"

template <class V>
class PositionPass {
 public:
  using Real = typename V::Real;
  using PerPosition = Real[V::kPositions];
  const PatchPlace<V> place;

  FG_DEVICE PositionPass(const Parameters& parameters, const ThreadCoord<V>& coord,
                         u32 first_channel)
      : place(parameters.geometry, coord, first_channel),
        parameters(parameters),
        tensors(parameters.tensors),
        g(parameters.geometry),
        coord(coord),
        add({tensors.add, g.add_stride}, g, place, Task{coord.team}),
        weight({tensors.weight, 0}, g, place, Task{}),
        bias({tensors.bias, 0}, g, place, Task{}) {}

  FG_DEVICE void load(i64 tile) {
    place.for_each_step(tile, [&](int step, i64 offset) {
      items[step] = Item::load(tensors, offset, Reading::kAll);
    });
  }

  FG_DEVICE void prefetch(i64 tile) const {
    if (tile >= g.spatial) return;
    place.for_each_step(tile, [&](int, i64 offset) {
      const auto source = Source<V>::start(tensors) + offset;
      for_each_stream<V>(Reading::kAll, [](const auto* from) { prefetch_to_l2(from); }, source);
    });
  }

 protected:
  using Item = Inputs<V, V::kWidth>;
  const Parameters& parameters;
  const Tensors& tensors;
  const Geometry& g;
  const ThreadCoord<V>& coord;
  const ChannelValues<V, typename V::Add, 0> add;
  const ChannelValues<V, typename V::Affine, 1> weight;
  const ChannelValues<V, typename V::Affine, 0> bias;
  Item items[V::kSteps];

  FG_DEVICE Real sum_of(int step, int i) const {
    Real sum = items[step].x[i];
    if constexpr (kPresent<typename V::Residual>) sum += items[step].residual[i];
    if constexpr (kPresent<typename V::Add>) sum += add[V::channel_of(step, i)];
    return sum;
  }

  FG_DEVICE Real preactivation(Real normalised, int step, int i) const {
    const int c = V::channel_of(step, i);
    Real z = normalised * weight[c] + bias[c];
    if constexpr (kPresent<typename V::FullShift>) z += items[step].shift[i];
    return z;
  }

  FG_DEVICE Real* saved_inverse(i64 position) const {
    return static_cast<Real*>(tensors.statistics) + (coord.team * g.spatial + position);
  }

  template <class T>
  FG_DEVICE void store_vector(void* base, i64 offset, const Real (&values)[V::kWidth]) const {
    store(static_cast<T*>(base) + offset, Vector<T, V::kWidth>::rounded(values).bits);
  }
};

template <class V>
class PositionForward : public PositionPass<V> {
  using Base = PositionPass<V>;
  using Real = typename V::Real;
  using Base::g;
  using Base::items;
  using Base::tensors;

 public:
  using Base::Base;
  using Base::place;

  FG_DEVICE void add_up(i64 tile, typename Base::PerPosition& squares) {
    place.for_each_step(tile, [&](int step, i64) {
      if constexpr (V::kRoundsSum) {
        Real sum[V::kWidth];
#pragma unroll
        for (int i = 0; i < V::kWidth; ++i) sum[i] = this->sum_of(step, i);
        items[step].x = items[step].x.rounded(sum);
      }
#pragma unroll
      for (int i = 0; i < V::kWidth; ++i)
        squares[V::position_of(step, i)] += value(step, i) * value(step, i);
    });
  }

  // Returns the inverse.
  FG_DEVICE Real conclude(i64 position, Real squares) const {
    const Real eps = Real(tensors.eps), share = Real(g.inverse_group_size);
    // The second number keeps the inverse finite where the square of eps underflows.
    const Real least =
        eps > 0 ? eps * eps * share + Real(kLeastMeanSquare) : Real(kLeastMeanSquare);
    const Real mean = squares * share;
    const bool is_clamped = V::kClampsNorm && mean < least;
    const Real inverse = inverse_sqrt(!V::kClampsNorm ? mean + eps : is_clamped ? least : mean);
    if (tensors.statistics != nullptr && this->coord.first_channel == 0)
      store_rounded<Real>(this->saved_inverse(position), 0, is_clamped ? -inverse : inverse);
    return inverse;
  }

  FG_DEVICE void apply(i64 tile, const typename Base::PerPosition& inverse) {
    using Result = typename V::Result;
    place.for_each_step(tile, [&](int step, i64 offset) {
      items[step].x.keep_unconverted();
      if (V::kRoundsSum && tensors.sum != nullptr)
        store(static_cast<typename V::Input*>(tensors.sum) + offset, items[step].x.bits);
      Real y[V::kWidth];
#pragma unroll
      for (int i = 0; i < V::kWidth; ++i) {
        const Real n = value(step, i) * inverse[V::position_of(step, i)];
        y[i] = activation_of<V>(tensors).value(this->preactivation(n, step, i));
      }
      if constexpr (V::kBorder == Border::kNone) {
        this->template store_vector<Result>(tensors.output, offset, y);
      } else {
        const u32 channel = place.channel + V::channel_of(step, 0);
        PaddedOutput<V>(tensors, g, this->coord.team, channel)
            .store_at(tile + place.slot(V::position_of(step, 0)),
                      Vector<Result, V::kWidth>::rounded(y).bits);
      }
    });
  }

  FG_DEVICE void write_small_gradients() const {}

 private:
  static constexpr double kLeastMeanSquare = sizeof(Real) == 4 ? 0x1p-126 : 0x1p-1022;

  FG_DEVICE Real value(int step, int i) const {
    return V::kRoundsSum ? Real(items[step].x[i]) : this->sum_of(step, i);
  }
};

template <class V>
class PositionBackward : public PositionPass<V> {
  using Base = PositionPass<V>;
  using Real = typename V::Real;
  using Base::coord;
  using Base::g;
  using Base::items;
  using Base::tensors;

 public:
  using Base::Base;
  using Base::place;

  FG_DEVICE void load(i64 tile) {
    Base::load(tile);
#pragma unroll
    for (int p = 0; p < V::kPositions; ++p) {
      const i64 position = smaller(tile + place.slot(p), g.spatial - 1);
      saved[p] = Vector<Real, 1>::load(this->saved_inverse(position), 0)[0];
    }
  }

  FG_DEVICE void add_up(i64 tile, typename Base::PerPosition& products) {
    place.for_each_step(tile, [&](int step, i64 offset) {
      Real of_shift[V::kWidth];
#pragma unroll
      for (int i = 0; i < V::kWidth; ++i) {
        const int c = V::channel_of(step, i);
        const Real n = normalised(step, i), z = this->preactivation(n, step, i);
        const Real dz = activation_of<V>(tensors).backward(Real(items[step].gradient[i]), z);
        of_shift[i] = dz;
        sums[c].plain += dz;
        sums[c].product += dz * n;
        dn[step][i] = dz * this->weight[c];
        products[V::position_of(step, i)] += dn[step][i] * n;
      }
      if constexpr (kPresent<typename V::FullShift>) {
        if (tensors.grad_full_shift != nullptr &&
            place.channel - coord.first_channel < g.columns * V::kChannels)
          this->template store_vector<typename V::FullShift>(tensors.grad_full_shift, offset,
                                                             of_shift);
      }
    });
  }

  FG_DEVICE Real conclude(i64, Real products) const {
    return products * Real(g.inverse_group_size);
  }

  FG_DEVICE void apply(i64 tile, const typename Base::PerPosition& means) {
    if (tensors.grad_input == nullptr) return;
    place.for_each_step(tile, [&](int step, i64 offset) {
      items[step].x.keep_unconverted();
      Real dx[V::kWidth];
#pragma unroll
      for (int i = 0; i < V::kWidth; ++i) {
        const int p = V::position_of(step, i);
        const Real mean = V::kClampsNorm && saved[p] < 0 ? 0 : means[p];
        dx[i] = inverse(p) * (dn[step][i] - normalised(step, i) * mean);
        if constexpr (kPresent<typename V::SumGradient>) dx[i] += items[step].sum_gradient[i];
        dx_sums[V::channel_of(step, i)].plain += dx[i];
      }
      this->template store_vector<typename V::Input>(tensors.grad_input, offset, dx);
      if constexpr (kPresent<typename V::ResidualGradient>)
        this->template store_vector<typename V::ResidualGradient>(tensors.grad_residual, offset,
                                                                  dx);
    });
  }

  // Every thread of the block must call this, after its last tile.
  FG_DEVICE void write_small_gradients() const {
    if (g.row_blocks > 0) let_dependent_kernel_start();
    write_row(affine_gradients<V>(this->parameters), sums);
    if constexpr (kPresent<typename V::Add>) write_row(add_gradient<V>(this->parameters), dx_sums);
  }

 private:
  Real saved[V::kPositions], dn[V::kSteps][V::kWidth];
  Sums<Real> sums[V::kChannels] = {}, dx_sums[V::kChannels] = {};

  FG_DEVICE Real inverse(int p) const {
    return V::kClampsNorm && saved[p] < 0 ? -saved[p] : saved[p];
  }

  FG_DEVICE Real normalised(int step, int i) const {
    return this->sum_of(step, i) * inverse(V::position_of(step, i));
  }

  template <class T>
  FG_DEVICE void write_row(const GradientPair<T>& pair,
                           const Sums<Real> (&own)[V::kChannels]) const {
    if (!pair.is_wanted()) return;
    auto* table = shared_at<Sums<Real>>(0);
    sync_block();  // shared memory's last entries have been read
#pragma unroll
    for (int c = 0; c < V::kChannels; ++c) {
      if (place.is_used)
        table[(coord.column * V::kChannels + c) * g.column_threads + coord.column_thread] = own[c];
    }
    sync_block();  // the channels' entries are written
    const i64 row = i64(coord.team) * g.row_parts.value + coord.row_part;
    reduce_segments<Sums<Real>>(
        smaller(g.columns * V::kChannels, g.channels - coord.first_channel), g.column_threads,
        [&](u32 channel, u32 i) { return table[channel * g.column_threads + i]; },
        [&](u32 channel, const Sums<Real>& total) {
          pair.store_in_row(tensors.scratch, row * g.channels + coord.first_channel + channel,
                            total);
        });
  }
};
