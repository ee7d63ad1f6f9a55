// Writes a vector into the padded output, and into each place of the border that depends on it.
// A contiguous row is a whole number of vectors here, so no vector spans two rows.
#pragma once

#include "common/vector.cuh"
#include "memory/fragment.cuh"

// The indices along one padded axis that the owner of one input index writes. The first is its own.
// A border of zeros is written by the owners of the input's outermost elements.
template <Border kBorder>
class Images {
 public:
  FG_DEVICE Images(u32 index, u32 size, Margins margins) : own(margins.before + index) {
    const u32 rest = size - 1 - index;
    if constexpr (kBorder == Border::kReflect) {
      ahead = index - 1 < margins.before;
      behind = rest - 1 < margins.after;
      first_ahead = margins.before - index;
      first_behind = own + 2 * rest;
    } else if constexpr (kBorder != Border::kUnset) {
      ahead = index == 0 ? margins.before : 0;
      behind = rest == 0 ? margins.after : 0;
      first_behind = own + 1;
    }
  }

  FG_DEVICE u32 others() const { return ahead + behind; }

  FG_DEVICE u32 operator[](u32 i) const {
    return i == 0 ? own : i <= ahead ? first_ahead + (i - 1) : first_behind + (i - 1 - ahead);
  }

 private:
  u32 own, ahead = 0, behind = 0, first_ahead = 0, first_behind = 0;
};

// Stores to any multiple of kUnit, in as few aligned pieces as the address allows.
template <int kUnit, int kBytes>
FG_DEVICE void store_in_pieces(char* target, const Bits<kBytes>& bits) {
  if constexpr (kUnit == kBytes) {
    store(target, bits);
  } else if (reinterpret_cast<u64>(target) % (2 * kUnit) == 0) {
    store_in_pieces<2 * kUnit>(target, bits);
  } else {
    struct Units {
      Bits<kUnit> unit[kBytes / kUnit];
    };
    const auto units = bit_cast<Units>(bits);
    store(target, units.unit[0]);
#pragma unroll
    for (int i = 1; i + 1 < kBytes / kUnit; i += 2) {
      const Bits<kUnit> pair[] = {units.unit[i], units.unit[i + 1]};
      store(target + i * kUnit, bit_cast<Bits<2 * kUnit>>(pair));
    }
    store(target + (kBytes - kUnit), units.unit[kBytes / kUnit - 1]);
  }
}

// One thread's way into the padded output, for one sample and one column.
template <class V>
class PaddedOutput {
  using T = typename V::Result;
  using Axis = Images<V::kBorder>;
  using Values = Bits<sizeof(T) * V::kWidth>;
  static constexpr bool kZeros = V::kBorder == Border::kZeros;

 public:
  FG_DEVICE PaddedOutput(const Tensors& tensors, const Geometry& g, i64 sample, u32 channel)
      : tensors(tensors),
        g(g),
        p(g.padding),
        sample(sample),
        channel(channel),
        origin(start(sample, channel, g.spatial)),
        output(static_cast<T*>(tensors.output) + start(sample, channel, p.spatial)) {}

  // Takes the offset that the vector would have without padding.
  FG_DEVICE void store_at_offset(i64 offset, const Values& values) const {
    const u64 distance = offset - origin;
    // The distance is a multiple of the channels, so their inverse modulo 2^32 divides exactly.
    store_at(V::kChannelsLast ? u32(distance >> p.channel_shift) * p.channel_inverse : distance,
             values);
  }

  FG_DEVICE void store_at(u32 position, const Values& values) const {
    const u32 first_kept = u32(g.spatial) - tensors.kept_positions;
    if (V::kChannelsLast && position >= first_kept) {
      const i64 row = sample * tensors.kept_positions + (position - first_kept);
      store(static_cast<T*>(tensors.kept) + row * g.channels + channel, values);
    }
    if (position - p.first_inner < p.inner_positions)
      return store(output + u64(position + p.inner_shift) * pitch(), values);
    const u32 row = position / p.width, x = position - row * p.width.value;
    const u32 z = row / p.height, y = row - z * p.height.value;
    const Axis zs(z, p.depth, p.depth_margins), ys(y, p.height.value, p.height_margins);
    if constexpr (V::kChannelsLast) {
      if ((zs.others() | ys.others() | along_row(x).others()) == 0)
        return store(element(zs[0], ys[0], along_row(x)[0]), values);
    }
#pragma unroll 1
    for (u32 i = 0; i <= zs.others(); ++i) {
#pragma unroll 1
      for (u32 j = 0; j <= ys.others(); ++j)
        store_in_row(zs[i], ys[j], x, kZeros && i + j > 0 ? Values{} : values);
    }
  }

 private:
  const Tensors& tensors;
  const Geometry& g;
  const Padding& p;
  const i64 sample;
  const u32 channel;
  const i64 origin;
  T* const output;

  FG_DEVICE i64 start(i64 sample, u32 channel, i64 spatial) const {
    return V::kChannelsLast ? sample * spatial * g.channels + channel
                            : (sample * g.channels + channel) * spatial;
  }

  FG_DEVICE u32 pitch() const { return V::kChannelsLast ? g.channels : 1; }  // of positions

  FG_DEVICE Axis along_row(u32 x) const { return Axis(x, p.width.value, p.width_margins); }

  FG_DEVICE T* element(u32 z, u32 y, u32 x) const {
    const u32 height = p.height_margins.before + p.height.value + p.height_margins.after;
    const u32 width = p.width_margins.before + p.width.value + p.width_margins.after;
    return output + u64((z * height + y) * width + x) * pitch();
  }

  FG_DEVICE void store_in_row(u32 z, u32 y, u32 x, const Values& values) const {
    if constexpr (V::kChannelsLast) {
      const Axis xs = along_row(x);
#pragma unroll 1
      for (u32 k = 0; k <= xs.others(); ++k)
        store(element(z, y, xs[k]), kZeros && k > 0 ? Values{} : values);
    } else {
      T* const row = element(z, y, p.width_margins.before);
      store_in_pieces<sizeof(T)>(reinterpret_cast<char*>(row + x), values);
      if constexpr (V::kBorder != Border::kUnset) store_row_ends(row, x, values);
    }
  }

  // `row` points at the first element after the margin, and the vector starts at row[x].
  FG_DEVICE void store_row_ends(T* row, u32 x, const Values& values) const {
    const u32 last = p.width.value - 1;
    if constexpr (V::kBorder == Border::kReflect) {
      if (x > p.width_margins.before && x + V::kWidth + p.width_margins.after <= last) return;
#pragma unroll
      for (u32 i = 0; i < V::kWidth; ++i) {
        const u32 rest = last - (x + i);
        if (x + i - 1 < p.width_margins.before) store(row - (x + i), element_of(values, i));
        if (rest - 1 < p.width_margins.after) store(row + (last + rest), element_of(values, i));
      }
    } else {
      const Values border = kZeros ? Values{} : values;
#pragma unroll 1
      for (u32 k = x == 0 ? p.width_margins.before : 0; k > 0; --k)
        store(row - k, element_of(border, 0));
#pragma unroll 1
      for (u32 k = x + V::kWidth > last ? p.width_margins.after : 0; k > 0; --k)
        store(row + (last + k), element_of(border, V::kWidth - 1));
    }
  }

  FG_DEVICE static Bits<sizeof(T)> element_of(const Values& values, int i) {
    struct Elements {
      Bits<sizeof(T)> element[V::kWidth];
    };
    return bit_cast<Elements>(values).element[i];
  }
};
