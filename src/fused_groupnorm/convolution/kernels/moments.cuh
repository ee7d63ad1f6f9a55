// The moments that a convolution gathers as it stores, and that the next one's preparation merges.
#pragma once

#include "common/vector.cuh"

// Of some values of one channel. Deviations from a centre near the mean do not cancel.
struct alignas(16) Moments {
  float count, centre, sum, squares;
};

// A thread's moments of each channel of its slice.
template <int kChannels>
class RunningMoments {
 public:
  FG_DEVICE void clear() { *this = {}; }

  // The first value stands in for the mean until the first call of recentre.
  template <class Values>
  FG_DEVICE void start_at(const Values& values) {
    if (count_ > 0) return;
#pragma unroll
    for (int c = 0; c < kChannels; ++c) centres_[c] = values[c];
  }

  template <class Values>
  FG_DEVICE void add(const Values& values) {
    ++count_;
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      const float deviation = values[c] - centres_[c];
      sums_[c] += deviation;
      squares_[c] += deviation * deviation;
    }
  }

  // Moves the centres to the means. What a centre loses by rounding stays in the sum.
  FG_DEVICE void recentre() {
    const float count = count_, share = count_ ? reciprocal(count) : 0;
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      const float centre = centres_[c] + sums_[c] * share, move = centre - centres_[c];
      const float rest = sums_[c] - count * move;
      squares_[c] -= move * (sums_[c] + rest);
      centres_[c] = centre, sums_[c] = rest;
    }
  }

  FG_DEVICE void write(Moments* target) const {
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      const Moments moments = {float(count_), centres_[c], sums_[c], squares_[c]};
      store(target + c, bit_cast<Bits<16>>(moments));
    }
  }

 private:
  u32 count_ = 0;
  float centres_[kChannels] = {}, sums_[kChannels] = {}, squares_[kChannels] = {};
};
