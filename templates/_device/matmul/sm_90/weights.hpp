// MXFP4 weights. They wait in LDS as FP4, and are widened to bf16 in registers to be multiplied.
#pragma once

#include "../scales.hpp"
#include "accumulators.hpp"
#include "columns.hpp"

namespace ws::matmul {

template <class S>
  requires(S::kB == Format::mxfp4)
struct WeightStage<S> {
  static constexpr int kScaleTiles = S::kColTiles * ceil_div(S::kSteps, 2);

  WeightCodes<S> codes;
  u32x4 scales[kScaleTiles][16];  // Whole tiles of the shuffled layout.
};

// A lane's part of one K step of a column tile: a block of each of its two columns.
struct WeightBlocks {
  u32x4 codes[2];
  u32 scales[2];
};

template <class S, Layout kLayout, Cache kCache, int kRuns>
  requires(S::kB == Format::mxfp4)
class WeightReader<S, kLayout, kCache, kRuns> : public Columns<S, kLayout> {
  using MatrixScales = Scales<kLayout, S::kBlocks>;
  using Stage = WeightStage<S>;
  static constexpr bool kShuffled = kLayout == Layout::shuffled;
  static_assert(kRuns == 1);

 public:
  using Fragment = WeightBlocks;

  WS_DEVICE WeightReader(const u8* codes, const MatrixScales& scales, u32 rows, u32 first_row)
      : Columns<S, kLayout>(codes, rows, first_row), scales_(scales) {}

  WS_DEVICE void aim_copies() {
    Columns<S, kLayout>::aim_copies();
#pragma unroll
    for (int n = 0; n < kScaleCopies * kShuffled; ++n) {
      const u32 index = 2 * n + lane_index() / 16, row = this->tile_row(index % S::kColTiles) & ~31;
      const u32 own = scales_.offset(row, index / S::kColTiles * 8) + lane_index() % 16 * 16;
      scale_sources_[n] = held(scales_.buffer.address(own));
    }
  }

  WS_DEVICE void aim_reads() {
    own_ = held_for_good(this->place(tile_col<S>(0), lane_block()));
#pragma unroll
    for (int tile = 0; tile < S::kColTiles * kShuffled; ++tile) {
      const u32 row = this->tile_row(tile) % 32 + tile_col<S>(0);
      own_scales_[tile] =
          held_for_good(scales_.offset(row, this->first_block(0) % 8 + lane_block()));
    }
  }

  // Starts the copies of a K tile.
  WS_DEVICE void copy(u32 k_tile, Stage& stage) const {
    this->copy_codes(k_tile, stage.codes);
    if constexpr (kShuffled) copy_scales(k_tile, stage);
  }

  // The wave's copies of the K tile must have finished.
  WS_DEVICE Fragment read(u32 k_tile, int step, int tile, const Stage& stage) const {
    const u32 block = this->first_block(k_tile) + step * kStepBlocks + lane_block();
    Fragment blocks;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const u32 apart = tile_col<S>(half, 0);
      blocks.codes[half] =
          load<u32x4>(this->beyond(stage.codes[tile], own_, apart, step * kStepBlocks));
      if (!is_within_k<S>(block)) {
        blocks.scales[half] = 0;
      } else if constexpr (kShuffled) {
        // An odd K tile of an odd number of steps starts in the other half of a tile of scales.
        const u32 own = own_scales_[tile] ^ scales_.offset(0, k_tile * S::kKTileBlocks % 8);
        const auto* bytes =
            reinterpret_cast<const u8*>(stage.scales[step / 2 * S::kColTiles + tile]);
        blocks.scales[half] = (bytes + own)[scales_.offset(apart, step % 2 * kStepBlocks)];
      } else {
        // Plain scales have any strides, which no copy can follow, so they come from memory.
        const u32 row = this->tile_row(tile) + tile_col<S>(half);
        blocks.scales[half] = *scales_.buffer.address(scales_.offset(row, block));
      }
    }
    return blocks;
  }

 private:
  static constexpr int kScaleCopies = ceil_div(Stage::kScaleTiles, 2);

  // Half a wave takes a tile of them.
  WS_DEVICE void copy_scales(u32 k_tile, Stage& stage) const {
    const u32 along = this->first_block(k_tile) / 8;
#pragma unroll
    for (int n = 0; n < kScaleCopies; ++n) {
      const u32 index = 2 * n + lane_index() / 16;
      const bool is_tile = 2 * n + 1 < Stage::kScaleTiles || lane_index() < 16;
      copy_chunk_if(is_tile && is_within_k<S>(8 * (along + index / S::kColTiles)),
                    stage.scales[2 * n] + lane_index(), scale_sources_[n] + along * 256);
    }
  }

  MatrixScales scales_;
  // Where the lane copies scales from, and the bytes of a stage at which it reads scales and codes.
  const u8* scale_sources_[kScaleCopies];
  u32 own_scales_[S::kColTiles];
  u32 own_;
};

// The A operands of a K step's eight wgmmas. Widening takes most of the instructions, so the second
// multiplication is skipped unless some scale `is_large`.
WS_DEVICE void widen(const WeightBlocks& blocks, bool is_large, u32x4 (&cols)[8]) {
  const u32 small[2] = {smaller(blocks.scales[0], kMostRebiasedScale),
                        smaller(blocks.scales[1], kMostRebiasedScale)};
#pragma unroll
  for (int n = 0; n < 8; ++n) {
    const int word = n / 2, col = n % 2;
    const u32x4 tiny = fp4_to_tiny_bf16(blocks.codes[col][word]);
    const u32x4 pairs = multiply_bf16x2(tiny, tiny_to_scaled(small[col]));
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      cols[2 * word + pair / 2][pair % 2 * 2 + col] = pairs[pair];
    }
  }
  if (is_large) [[unlikely]] {
    const u32 scales = low_halves(blocks.scales[0], blocks.scales[1]);
    const u32 rest = e8m0_quotients(scales, low_halves(small[0], small[1]));
#pragma unroll
    for (int n = 0; n < 32; ++n) {
      cols[n / 4][n % 4] = multiply_bf16x2(cols[n / 4][n % 4], repeat_half(rest, n % 2));
    }
  }
}

// Adds one K tile's products, from `first_step` of the stage. While a warpgroup widens, the others
// use the tensor cores.
template <class S, class Wait>
WS_DEVICE void multiply(const Stage<S>& stage, u32 first_step,
                        const WeightBlocks (&weights)[S::kSteps][S::kColTiles],
                        Accumulators<S>& acc, Wait wait_for_stage) {
  const TileDescriptor rows(stage.tiles[first_step][0]);
  u32 largest = 0;
#pragma unroll
  for (int n = 0; n < S::kSteps * S::kColTiles; ++n) {
    const auto& scales = weights[n / S::kColTiles][n % S::kColTiles].scales;
    largest = larger(largest, larger(scales[0], scales[1]));
  }
  const bool is_large = ballot(largest > kMostRebiasedScale);
#pragma unroll
  for (int group = 0; group < S::kSteps * S::kColTiles; ++group) {
    const int step = group / S::kColTiles, tile = group % S::kColTiles;
    // ptxas would widen ahead into registers that it lacks, and then serialise the wgmmas.
    if (group > 0 && S::kWaves + S::kProducers > 16) issue_loads();
    u32x4 cols[8];
    widen(weights[step][tile], is_large, cols);
    hold_registers(cols);
    if (group == 0) wait_for_stage();
    wgmma_fence();
#pragma unroll
    for (int n = 0; n < 8; ++n) {
      const TileDescriptor quarter = rows.at((2 * step + n / 4) * kRowHalves<S>, n % 4);
      wgmma_bf16<kRowHalves<S>>(cols[n], quarter, acc[tile]);
    }
    wgmma_commit_group();
    wgmma_wait_group<0>();
  }
  finish_products<S>(acc);
}

}  // namespace ws::matmul
