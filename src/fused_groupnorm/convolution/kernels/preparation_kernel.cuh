// Runs before each convolution. It packs the weights, and turns the small operands, whatever their
// strides and dtypes, into dense tables. Nothing is kept, since weights may change unseen.
#pragma once

#include "common/vector.cuh"
#include "generated/parameters.cuh"
#include "moments.cuh"

// It has no branches, so that the loads of several operands are in flight together.
FG_DEVICE float value_at(const PerChannel& operand, u32 sample, u32 channel, float if_absent) {
  const u32 is_float = operand.dtype == kDtypeFloat;
  const i64 offset = sample * operand.sample_stride + channel * operand.channel_stride;
  const u16* source = static_cast<const u16*>(operand.data) + offset * (1 + is_float);
  const u16 low = operand.data ? load_constant<2>(source).word[0] : 0;
  const u16 high = operand.data ? load_constant<2>(source + is_float).word[0] : 0;
  const float wide = bit_cast<float>(u32(high) << 16 | low * is_float);
  return !operand.data ? if_absent : operand.dtype == kDtypeHalf ? half_to_float(low) : wide;
}

template <class T>
FG_DEVICE void add_weights(float (&sums)[8], const Weight& weight, i64 start) {
  Vector<T, 1> loaded[8];
#pragma unroll
  for (u32 c = 0; c < 8; ++c)
    loaded[c] = Vector<T, 1>::load(weight.data, start + c * weight.channel_stride);
#pragma unroll
  for (u32 c = 0; c < 8; ++c) sums[c] += loaded[c][0];
}

// Adds up each thread's numbers in a fixed order, and gives all threads the totals.
FG_DEVICE void sum_in_block(double (&numbers)[3]) {
  auto* table = reinterpret_cast<double (*)[3]>(shared_memory());
#pragma unroll
  for (u32 i = 0; i < 3; ++i) {
    for (u32 mask = 1; mask < kWarpSize; mask *= 2) {
      Bits<8> other = bit_cast<Bits<8>>(numbers[i]);
      for (u32& word : other.word) word = shuffle_word_xor(word, mask);
      numbers[i] += bit_cast<double>(other);
    }
    if (thread_index() % kWarpSize == 0) table[thread_index() / kWarpSize][i] = numbers[i];
  }
  sync_block();
#pragma unroll
  for (u32 i = 0; i < 3; ++i) {
    numbers[i] = 0;
    for (u32 warp = 0; warp < kPreparingThreads / kWarpSize; ++warp) numbers[i] += table[warp][i];
  }
}

// One block merges the moments of one group, and writes its channels' coefficients:
// z = (x - centre) * factor + offset.
FG_DEVICE void write_coefficients(const Preparation& task, u32 block) {
  const Sizes& sizes = task.sizes;
  const u32 sample = block / sizes.groups, width = sizes.channels / sizes.groups;
  const u32 first = block % sizes.groups * width;
  const Moments* table = static_cast<const Moments*>(task.moments) +
                         i64(sample) * sizes.moment_rows * sizes.channels + first;
  const auto added = [&](u32 channel) -> double {
    return value_at(task.norm_add, sample, channel, 0);
  };
  const double origin = bit_cast<Moments>(load_constant<16>(table)).centre + added(first);
  double totals[3] = {};  // the count, and the sum and squares of deviations from the origin
#pragma unroll 8
  for (u32 i = thread_index(); i < sizes.moment_rows * width; i += kPreparingThreads) {
    const Moments* source = table + i64(i / width) * sizes.channels + i % width;
    const auto part = bit_cast<Moments>(load_constant<16>(source));
    const double distance = part.centre + added(first + i % width) - origin;
    const double sum = part.sum + part.count * distance;
    totals[0] += part.count;
    totals[1] += sum;
    totals[2] += part.squares + distance * (part.sum + sum);
  }
  sum_in_block(totals);
  const double move = totals[1] / totals[0], variance = totals[2] / totals[0] - move * move;
  const float inverse = float(inverse_sqrt((variance < 0 ? 0 : variance) + task.eps));

  for (u32 channel = first + thread_index(); channel < first + width;
       channel += kPreparingThreads) {
    const double mean = origin - added(channel) + move;
    const float centre = float(mean), rest = float(mean - centre);
    const float inner = inverse * value_at(task.norm_weight, 0, channel, 1);
    const float outer =
        value_at(task.factor, sample, channel, 1) + value_at(task.scale, sample, channel, 0);
    const float offset = (value_at(task.norm_bias, 0, channel, 0) - rest * inner) * outer +
                         value_at(task.shift, sample, channel, 0);
    const i64 start = 3 * (i64(sample) * sizes.channels + channel / 8 * 8) + channel % 8;
    store_rounded<float>(task.coefficients, start, centre);
    store_rounded<float>(task.coefficients, start + 8, inner * outer);
    store_rounded<float>(task.coefficients, start + 16, offset);
  }
}

// What the store adds to a sample's channel, and the weight and bias of the RMS norm after it.
template <class Element>
FG_DEVICE void write_terms(const Preparation& task, u32 index) {
  const Sizes& sizes = task.sizes;
  const u32 width = sizes.parts * sizes.outputs_in_part;
  const u32 sample = index / width, channel = smaller(index % width, sizes.outputs - 1);
  if (sample >= sizes.samples) return;
  const float term = value_at(task.bias, 0, channel, 0) + value_at(task.add, sample, channel, 0);
  store_rounded<Element>(task.terms, index, term);
  if (sample == 0) {
    store_rounded<float>(task.affine, index,
                         task.rms_gain * value_at(task.rms_weight, 0, channel, 1));
    store_rounded<float>(task.affine, width + index, value_at(task.rms_bias, 0, channel, 0));
  }
}

// Writes 8 input channels of one tap and output channel. The packed order is
// [part][phase][time tap][chunk][tap][slice][output channel].
//
// After nearest 2x upsampling, a result's three taps along a side meet only two pixels. So each of
// the four phases has 2 x 2 taps, and each of those is a sum of up to four.
template <class Element, bool kUpsamples>
FG_DEVICE void pack_weights(const Preparation& task, u32 index) {
  constexpr u32 kSide = kUpsamples ? 2 : 3, kPhases = kUpsamples ? 4 : 1;
  const Sizes& sizes = task.sizes;
  const Weight& weight = task.weight;
  const auto take = [&](u32 count) {
    const u32 digit = index % count;
    index /= count;
    return digit;
  };
  // Neighbouring threads read the same lines, and pairs of them write whole sectors.
  const u32 chunks = sizes.channels / kChunkChannels, odd = take(2);
  const u32 x = take(kSide), y = take(kSide), phase = take(kPhases), time = take(sizes.time_taps);
  const u32 slice = take(kChunkChannels / 8), chunk = take(chunks);
  const u32 in_part = 2 * take(sizes.outputs_in_part / 2) + odd, part = index;
  if (part >= sizes.parts) return;

  const u32 output = part * sizes.outputs_in_part + in_part;
  const auto first_tap = [](u32 tap, u32 side) { return kUpsamples ? tap * (1 + side) : tap; };
  const auto is_double = [](u32 tap, u32 side) { return kUpsamples && tap != side; };
  const i64 start = output * weight.output_stride + time * weight.time_stride +
                    (chunk * kChunkChannels + 8 * slice) * weight.channel_stride +
                    first_tap(y, phase / 2) * weight.row_stride +
                    first_tap(x, phase % 2) * weight.column_stride;
  float values[8] = {};
  for (u32 down = 0; down <= is_double(y, phase / 2) && output < sizes.outputs; ++down) {
    for (u32 across = 0; across <= is_double(x, phase % 2); ++across) {
      const i64 tap = start + down * weight.row_stride + across * weight.column_stride;
      if (weight.dtype == kDtypeHalf) add_weights<Half>(values, weight, tap);
      if (weight.dtype == kDtypeBfloat) add_weights<BFloat16>(values, weight, tap);
      if (weight.dtype == kDtypeFloat) add_weights<float>(values, weight, tap);
    }
  }
  const u32 step = ((part * kPhases + phase) * sizes.time_taps + time) * chunks + chunk;
  const i64 row = (i64(step) * kSide * kSide + y * kSide + x) * (kChunkChannels / 8) + slice;
  store(static_cast<Bits<16>*>(task.packed) + row * sizes.outputs_in_part + in_part,
        Vector<Element, 8>::rounded(values).bits);
}

template <class Element>
FG_DEVICE void preparation_kernel(const Preparation& task) {
  wait_for_previous_kernel();
  let_dependent_kernel_start();
  const Sizes& sizes = task.sizes;
  u32 block = block_index();
  if (block < sizes.samples * sizes.groups) return write_coefficients(task, block);
  block -= sizes.samples * sizes.groups;
  if (block < sizes.term_blocks)
    return write_terms<Element>(task, block * kPreparingThreads + thread_index());
  const u32 index = (block - sizes.term_blocks) * kPreparingThreads + thread_index();
  if (sizes.upsamples) return pack_weights<Element, true>(task, index);
  pack_weights<Element, false>(task, index);
}
