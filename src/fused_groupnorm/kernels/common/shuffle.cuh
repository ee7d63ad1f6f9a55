// Passes values of any type between the threads of a warp. All of them must take part.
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

// The way to wait for a store to global memory: is_ready() is called until it is true in every
// lane. Lanes must not leave such a loop one by one. NVRTC 13.0 can then take the warp to be whole
// again when it is not, drop even a __syncwarp, and shuffle garbage.
template <class IsReady>
FG_DEVICE void poll_as_warp(IsReady is_ready) {
  while (!all_in_warp(is_ready())) spin();
}
