// Passes values of any type between the threads of a warp. All of them must take part.
#pragma once

#include "ptx.cuh"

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
