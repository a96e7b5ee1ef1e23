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
    float weights[kHeads];
  };

  static constexpr u32 kFirstStagingWave = 0;
  static constexpr bool kKeepsInStep = false;

  // Starts copying a query to LDS. kWaves waves call it, of which this is number `wave`. In each
  // half of a head, word w of chunk c becomes word c of chunk w.
  template <u32 kWaves>
  static WS_DEVICE void stage(Query& query, const u8* heads, u32 stride, const float* weights,
                              u32 wave) {
    const u32 word = lane_index(), chunk = word / 16 * 4 + word % 4;
    for (u32 head = wave; head < kHeads; head += kWaves) {
      u32x4& to = query.tiles[head / 8].chunks[head % 8][chunk ^ head % 8];
      copy_word_to_shared(&to[word / 4 % 4], heads + head * stride + 4 * word);
    }
    if (thread_index() < kHeads) {
      copy_word_to_shared(query.weights + thread_index(), weights + thread_index());
    }
  }

  // Between the loads of a strip, which stay in flight, and a barrier.
  static WS_DEVICE void finish_staging() { wait_for_all_copies(), fence_async_proxy(); }

  // `page` can be read even if it does not exist. A predicate would cost each load its own address.
  template <Cache kCache>
  static WS_DEVICE u32x4 load_chunk(const u8* page, bool, u32 offset) {
    return load<u32x4, kCache>(page + offset);
  }

  // Waits for a strip's loads, and interleaves the words of two runs, which make A's 64 rows. Were
  // these plain moves, ptxas would put one behind each load, and so wait for the loads one by one.
  static WS_DEVICE void arrange(Strip& keys) {
    const u32 zero = workgroup_z();
#pragma unroll
    for (u32 n = 0; n < kRuns; ++n) {
      u32x4 &upper = keys[n / 2 * 2][n % 2], &lower = keys[n / 2 * 2 + 1][n % 2];
      const u32x4 first = {upper.x, lower.x, upper.y, lower.y};
      lower = u32x4{upper.z, lower.z, upper.w, lower.w} | zero, upper = first | zero;
    }
  }

  // The weighted sum over heads, for this lane's key in run lane_quarter().
  static WS_DEVICE float score(const Query& query, const Strip& keys) {
    float sums[kRuns] = {};
#pragma unroll
    for (u32 first = 0; first < kHeads / 8; first += kTiles) {
#pragma unroll
      for (u32 run = 0; run < kRuns; run += 2) {
        f32x4 products[kTiles];
        multiply(keys[run], keys[run + 1], TileDescriptor(query.tiles).at(first), products);
#pragma unroll
        for (u32 tile = 0; tile < kTiles; ++tile) {
          const f32x2 factors =
              load<f32x2>(query.weights + 8 * (first + tile) + 2 * lane_quarter());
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
  static constexpr u32 kTiles = kHeads % 64 == 0 ? 8 : kHeads % 32 == 0 ? 4 : 2;  // In one wgmma.

  // Adds lanes that are kLanes apart: the lower gets the sum of `a`, and the upper that of `b`.
  template <u32 kLanes>
  static WS_DEVICE float add_across(float a, float b) {
    const bool is_upper = lane_index() & kLanes;
    const u32 given = shuffle(bit_cast<u32>(is_upper ? a : b), lane_index() ^ kLanes);
    return (is_upper ? b : a) + bit_cast<float>(given);
  }

  // The two runs, as `arrange` left them.
  static WS_DEVICE void multiply(const u32x4 (&even)[2], const u32x4 (&odd)[2],
                                 TileDescriptor heads, f32x4 (&products)[kTiles]) {
    wgmma_fence();
    wgmma_fp8<kTiles, false>(even[0], heads, products);
    wgmma_fp8<kTiles, true>(odd[0], heads.at(0, 1), products);
    wgmma_fp8<kTiles, true>(even[1], heads.at(0, 2), products);
    wgmma_fp8<kTiles, true>(odd[1], heads.at(0, 3), products);
    wgmma_commit_group();
    wgmma_wait_group<0>();
    hold_registers(products);
  }
};

}  // namespace ws::indexer
