// Warp shuffles for any type made of 32-bit words. Every lane of the warp must take part.
#pragma once

#include "common/ptx.cuh"

template <class T, class Move>
FG_DEVICE T word_by_word(T value, Move move) {
  struct Words {
    u32 word[sizeof(T) / 4];
  };
  auto words = bit_cast<Words>(value);
#pragma unroll
  for (u32& word : words.word) word = move(word);
  return bit_cast<T>(words);
}

template <class T>
FG_DEVICE T shuffle_down(T value, u32 distance) {
  return word_by_word(value, [=](u32 word) { return shuffle_word_down(word, distance); });
}

template <class T>
FG_DEVICE T shuffle_xor(T value, u32 mask) {
  return word_by_word(value, [=](u32 word) { return shuffle_word_xor(word, mask); });
}

template <class T>
FG_DEVICE T shuffle_from(T value, u32 lane) {
  return word_by_word(value, [=](u32 word) { return shuffle_word_from(word, lane); });
}

// Calls is_ready() until it is true in every lane. Use this for every wait on a store to global
// memory. If lanes leave such a loop one by one, NVRTC 13.0 can assume that the warp has
// reconverged when it has not, drop even a __syncwarp, and shuffle garbage.
template <class IsReady>
FG_DEVICE void poll_as_warp(IsReady is_ready) {
  while (!all_in_warp(is_ready())) spin();
}
