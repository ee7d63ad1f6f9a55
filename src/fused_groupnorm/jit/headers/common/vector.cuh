// Vectors of elements in their storage format, and conversions to and from the arithmetic type.
#pragma once

#include "common/ptx.cuh"

// Holds kCount elements of type T, packed as they are in memory.
template <class T, int kCount>
struct Vector {
  static constexpr int kBytes = sizeof(T) * kCount;
  Bits<kBytes> bits;

  FG_DEVICE static Vector load(const void* base, i64 offset) {
    return {load_constant<kBytes>(static_cast<const T*>(base) + offset)};
  }

  // Element i comes from index_of(i).
  template <class IndexOf>
  FG_DEVICE static Vector gather(const T* source, IndexOf index_of) {
    Bits<sizeof(T)> elements[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) elements[i] = load_constant<sizeof(T)>(source + index_of(i));
    return {bit_cast<Bits<kBytes>>(elements)};
  }

  // Loads from any element's address. The planner does not know how small operands are aligned.
  FG_DEVICE static Vector load_unaligned(const T* source) {
    if (kCount > 1 && reinterpret_cast<u64>(source) % alignof(Bits<kBytes>) != 0)
      return gather(source, [](int i) { return i; });
    return load(source, 0);
  }

  // Call this between two uses of the vector. Otherwise the compiler keeps 16-bit elements
  // converted to float, which takes twice the registers.
  FG_DEVICE void keep_unconverted() {
#pragma unroll
    for (auto& word : bits.word) make_opaque(word);
  }

  template <class Real>
  FG_DEVICE static Vector rounded(const Real (&values)[kCount]) {
    Vector vector;
    if constexpr (sizeof(T) == 2) {
#pragma unroll
      for (int i = 0; i < kCount; i += 2) {
        const float low = float(values[i]), high = float(values[kCount > 1 ? i + 1 : i]);
        vector.bits.word[i / 2] =
            kSameType<T, Half> ? round_to_halves(low, high) : round_to_bfloats(low, high);
      }
    } else {
      T converted[kCount];
#pragma unroll
      for (int i = 0; i < kCount; ++i) converted[i] = T(values[i]);
      vector.bits = bit_cast<Bits<kBytes>>(converted);
    }
    return vector;
  }

  // Returns element i as a float, or as a double if T is double. `i` must be known at compile time,
  // or the compiler moves `bits` from registers to local memory.
  FG_DEVICE auto operator[](int i) const {
    if constexpr (kSameType<T, Half>) {
      return half_to_float(u16(bits.word[i / 2] >> i % 2 * 16));
    } else if constexpr (kSameType<T, BFloat16>) {
      const u32 pair = bits.word[i / 2];
      return bit_cast<float>(i % 2 ? pair & 0xffff0000u : pair << 16);
    } else if constexpr (kSameType<T, float>) {
      return bit_cast<float>(bits.word[i]);
    } else {
      return bit_cast<double>(u64(bits.word[2 * i + 1]) << 32 | bits.word[2 * i]);
    }
  }
};

template <int kCount>
struct Vector<Absent, kCount> {};

template <class T, class Real>
FG_DEVICE void store_rounded(void* base, i64 offset, Real value) {
  const Real values[] = {value};
  store(static_cast<T*>(base) + offset, Vector<T, 1>::rounded(values).bits);
}

// These two pass partial results between blocks and between kernels, so they bypass L1.
template <class T>
FG_DEVICE void store_partial(T* target, const T& value) {
  store_coherent(target, bit_cast<Bits<sizeof(T)>>(value));
}

template <class T>
FG_DEVICE T load_partial(const T* source) {
  return bit_cast<T>(load_coherent<sizeof(T)>(source));
}
