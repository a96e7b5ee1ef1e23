// The indexer's product on sm_90. A warpgroup scores four strips of keys, straight from its
// registers.
//
// The keys are wgmma's A, and a query's heads its B. A lane feeds its eight words of a key in the
// order that it loaded them, which is not wgmma's order of channels; the query is staged to match.
#pragma once

#include "../strip.hpp"

namespace ws::indexer {

template <u32 kHeads>
struct Scorer {
  struct Query {
    SwizzledTile tiles[kHeads / 8];
  };

  // Which head and chunk a thread stages as item `item` of a query. Whole waves stage together.
  static WS_DEVICE u32 staged_head(u32 item) { return item / 8; }
  static WS_DEVICE u32 staged_chunk(u32 item) { return item % 8; }
  static WS_DEVICE void stage(Query& query, u32 item, u32x4 chunk) {
    const u32 head = item / 8 % 8;
    query.tiles[item / 64].chunks[head][item % 8 ^ head] = transpose_neighbours(chunk);
  }
  static WS_DEVICE void finish_staging() { fence_async_proxy(); }

  // The weighted sum over heads, for this lane's key in run lane_quarter().
  static WS_DEVICE float score(const Query& query, const float* weights, const Strip& keys) {
    float sums[kRuns] = {};
#pragma unroll
    for (u32 first = 0; first < kHeads / 8; first += kTiles) {
#pragma unroll
      for (u32 run = 0; run < kRuns; run += 2) {
        f32x4 products[kTiles];
        multiply(keys[run], keys[run + 1], TileDescriptor(query.tiles).at(first), products);
#pragma unroll
        for (u32 tile = 0; tile < kTiles; ++tile) {
          const f32x2 factors = load<f32x2>(weights + 8 * (first + tile) + 2 * lane_quarter());
#pragma unroll
          for (u32 n = 0; n < 4; ++n) {
            float& sum = sums[run + n / 2];
            sum = multiply_add(factors[n % 2], larger(products[tile][n], 0.0f), sum);
          }
        }
      }
    }
    return add_across<2>(add_across<1>(sums[0], sums[1]), add_across<1>(sums[2], sums[3]));
  }

 private:
  static constexpr u32 kTiles = kHeads % 32 == 0 ? 4 : 2;  // In one wgmma.

  // Adds lanes that are kLanes apart: the lower gets the sum of `a`, and the upper that of `b`.
  template <u32 kLanes>
  static WS_DEVICE float add_across(float a, float b) {
    const bool is_upper = lane_index() & kLanes;
    const u32 given = shuffle(bit_cast<u32>(is_upper ? a : b), lane_index() ^ kLanes);
    return (is_upper ? b : a) + bit_cast<float>(given);
  }

  // Two runs of each wave make A's 64 rows.
  static WS_DEVICE void multiply(const u32x4 (&upper)[2], const u32x4 (&lower)[2],
                                 TileDescriptor heads, f32x4 (&products)[kTiles]) {
    u32x4 steps[4];
#pragma unroll
    for (u32 step = 0; step < 4; ++step) {
      const u32 half = step / 2, word = step % 2 * 2;
      steps[step] = {upper[half][word], lower[half][word], upper[half][word + 1],
                     lower[half][word + 1]};
    }
    wgmma_fence();
    wgmma_fp8<kTiles, false>(steps[0], heads, products);
#pragma unroll
    for (u32 step = 1; step < 4; ++step) {
      wgmma_fp8<kTiles, true>(steps[step], heads.at(0, step), products);
    }
    wgmma_commit_group();
    wgmma_wait_group<0>();
    hold_registers(products);
  }
};

}  // namespace ws::indexer
