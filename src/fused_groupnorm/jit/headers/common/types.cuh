// Basic types and helpers for every other header. NVRTC has no standard library to supply them.
#pragma once

#ifndef FG_DEVICE
#define FG_DEVICE __device__ __forceinline__
#endif

using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

#include "generated/constants.cuh"  // from planner/constants.py

// The 16-bit floats are storage formats only: all arithmetic on them is in float.
struct Half {
  u16 bits;
};
struct BFloat16 {
  u16 bits;
};

// Stands for the element type of an operand that the call does not have.
struct Absent {};

// The raw bytes that one load or store moves.
template <int kBytes>
struct alignas(kBytes < 16 ? kBytes : 16) Bits {
  u32 word[kBytes / 4];
};
template <>
struct alignas(2) Bits<2> {
  u16 word[1];
};

template <class To, class From>
FG_DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

template <class A, class B>
constexpr bool kSameType = false;
template <class A>
constexpr bool kSameType<A, A> = true;

template <class T>
constexpr bool kPresent = !kSameType<T, Absent>;

template <class T>
FG_DEVICE T smaller(T a, T b) {
  return a < b ? a : b;
}
