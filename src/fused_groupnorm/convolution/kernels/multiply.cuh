// The two warpgroups that multiply. Each has eight rows of a tile. They leave the rounded results
// in shared memory and start the next tile at once, so the tensor cores never wait for a store.
#pragma once

#include "tiles.cuh"

template <class V>
FG_DEVICE void hand_over(float (&sums)[V::kSquares][V::kOutputs / 2], Shared<V>& shared, u32 warp) {
  const u32 lane = thread_index() % kWarpSize;
#pragma unroll
  for (u32 square = 0; square < V::kSquares; ++square) {
    Bits<16>* pixel = shared.results[2 * warp + lane / 8 % 2][8 * square + lane % 8];
#pragma unroll
    for (u32 slice = 0; slice < V::kOutputs / kSliceChannels; slice += 2) {
      float values[8];
#pragma unroll
      for (u32 i = 0; i < 8; ++i) values[i] = sums[square][4 * slice + i];
      store_matrices(pixel + slice + lane / 16,
                     Vector<typename V::Element, 8>::rounded(values).bits);
    }
  }
}

template <class V>
FG_DEVICE void multiply_tiles(const Geometry& geometry, Shared<V>& shared, u32 warp) {
  using S = Shared<V>;
  constexpr u32 kRowVectors = S::kHaloWidth * kChunkSlices;
  const Share share(geometry);
  Cursor<kInputSlots> inputs;
  Cursor<V::kWeightSlots> weights;
  Cursor<1> results;
  float sums[V::kSquares][V::kOutputs / 2] = {};
  for (u32 index = share.first; index < geometry.tiles; index += share.stride) {
    const u32 phase = index % S::kPhases;
    const u32 corner = (warp / 4 * 8 + phase / 2) * S::kHaloWidth + phase % 2;
    // A slot is free only once the products that read it are done, which is one commit later.
    u32 used_inputs = 0, used_weights = 0;
#pragma unroll 1
    for (u32 step = 0; step < geometry.steps; ++step) {
      shared.input_queue.wait_until_full(inputs);
      publish_shared_writes();  // those of the loading warps
      const u64 left = describe_swizzled_matrix(shared.inputs[inputs.slot][corner], kRowVectors);
#pragma unroll
      for (u32 down = 0; down < S::kSide; ++down) {
        shared.weight_queue.wait_until_full(weights);
        const u64 right = describe_matrix(shared.weights[weights.slot][0][0], V::kOutputs, 8);
        begin_products();
#pragma unroll
        for (u32 across = 0; across < S::kSide; ++across) {
#pragma unroll
          for (u32 slice = 0; slice < kChunkSlices; slice += 2) {
            const u32 tap = across * kChunkSlices + slice;
#pragma unroll
            for (u32 square = 0; square < V::kSquares; ++square) {
              const u32 pixels = down * kRowVectors + 8 * square * kChunkSlices + tap;
              multiply_async<typename V::Element>(sums[square], left + pixels,
                                                  right + tap * V::kOutputs, step || down || tap);
            }
          }
        }
        commit_products();
        wait_for_products<1>();
        if (down || step) shared.weight_queue.mark_empty(used_weights);
        if (!down && step) shared.input_queue.mark_empty(used_inputs);
        used_weights = weights.slot;
        weights.advance();
      }
      used_inputs = inputs.slot;
      inputs.advance();
    }
    wait_for_products<0>();
#pragma unroll
    for (auto& square : sums) {
#pragma unroll
      for (float& sum : square) settle(sum);
    }
    shared.weight_queue.mark_empty(used_weights);
    shared.input_queue.mark_empty(used_inputs);
    shared.result_queue.wait_until_empty(results);
    hand_over(sums, shared, warp);
    shared.result_queue.mark_full(0);
    results.advance();
  }
}
