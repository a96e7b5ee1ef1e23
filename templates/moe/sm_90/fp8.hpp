// FP8 weights with an fp32 scale for each 128 x 128, and rows with one for each 128 of K. The
// tensor cores multiply the codes of one K step, and each lane adds that to its sums, times both
// scales.
#pragma once

#include "stages.hpp"
#include "tiling.hpp"

namespace ws::moe {

template <Tiling kTiling, Operands kOperands>
  requires(kOperands.weights == Dtype::fp8_e4m3)
struct Stage<kTiling, kOperands> : StageShape<kTiling, kOperands, 16> {
  using Shape = StageShape<kTiling, kOperands, 16>;
  static_assert(kTiling.steps == 1 && !kOperands.interleaved);

  static constexpr bool kScalesRows = true;
  static constexpr u32 kRowScales = 0;                   // Too few to prefetch.
  static constexpr u32 kCodeStride = kPanelColumns + 1;  // Padded, to spread writes over banks.

  SwizzledTile rows[Shape::kStepTiles][kTiling.row_tiles()];
  u32x4 codes[Shape::kPanels][Shape::kChunks][kCodeStride];
  float row_scales[kTiling.rows];
  float scales[Shape::kPanels];

  template <class Panels>
  WS_DEVICE void copy_scales(const u8* all, u32 k_tile, u32 thread, Panels panels) {
    if (!panels.exists(thread)) return;
    const u32 block_row = (panels.first + Panels::offset(thread)) / kStepElems;
    copy_word_to_shared(&scales[thread],
                        all + sizeof(float) * (block_row * Shape::kKTiles + k_tile));
  }
};

template <Tiling kTiling, Operands kOperands>
  requires(kOperands.weights == Dtype::fp8_e4m3)
class Multiplier<kTiling, kOperands> {
  using Stage = moe::Stage<kTiling, kOperands>;

 public:
  // ldmatrix takes the wave's eight rows of both panels of a pair, for two chunks.
  WS_DEVICE explicit Multiplier(u32 warpgroup) : first_panel_(2 * kTiling.pairs * warpgroup) {
    const u32 panel = first_panel_ + lane_index() / 8 % 2, chunk = lane_index() / 16;
    const u32 row = panel_row() / 8 * 8 + lane_index() % 8;
    own_code_ = held((panel * Stage::kChunks + chunk) * Stage::kCodeStride + row);
  }

  template <u32 kRowTiles, class Accumulators>
  WS_DEVICE void add(const Stage& stage, u32, Accumulators& acc) const {
#pragma unroll
    for (u32 pair = 0; pair < kTiling.pairs; ++pair) {
      u32x4 codes[4];
#pragma unroll
      for (u32 i = 0; i < 4; ++i) codes[i] = ldmatrix_x4(stage.codes[2 * pair][2 * i] + own_code_);
      f32x4 step[kRowTiles];
#pragma unroll
      for (f32x4& tile : step) tile = 0;
      hold_registers(step);
      if constexpr (kOperands.fp8_rows) {
        issue_fp8(codes, TileDescriptor(stage.rows[0]), step);
      } else {
        issue_half(codes, TileDescriptor(stage.rows[0]), step);
      }
      const f32x2 columns = load<f32x2>(&stage.scales[first_panel_ + 2 * pair]);
      wgmma_wait_group<0>();
      hold_registers(step);
#pragma unroll
      for (u32 tile = 0; tile < kRowTiles; ++tile) {
        const f32x2 rows = load<f32x2>(&stage.row_scales[tile * kTileRows + 2 * lane_quarter()]);
#pragma unroll
        for (u32 i = 0; i < 4; ++i) {
          float& sum = acc[pair][tile][i];
          sum = multiply_add(step[tile][i], columns[i / 2] * rows[i % 2], sum);
        }
      }
      hold_registers(acc[pair]);  // Keeps the next pair's wgmmas, and their registers, after this.
    }
  }

 private:
  template <int kRowTiles>
  static WS_DEVICE void issue_fp8(u32x4 (&codes)[4], TileDescriptor rows,
                                  f32x4 (&step)[kRowTiles]) {
    hold_registers(codes);
    wgmma_fence();
    wgmma_fp8<kRowTiles, false>(codes[0], rows, step);
#pragma unroll
    for (u32 i = 1; i < 4; ++i) wgmma_fp8<kRowTiles, true>(codes[i], rows.at(0, i), step);
    wgmma_commit_group();
  }

  // A lane's four neighbouring codes of a chunk become its two pairs of a wgmma's K.
  template <int kRowTiles>
  static WS_DEVICE void issue_half(u32x4 (&codes)[4], TileDescriptor rows,
                                   f32x4 (&step)[kRowTiles]) {
#pragma unroll
    for (u32 tile = 0; tile < 2; ++tile) {
      u32x4 weights[4];
#pragma unroll
      for (u32 i = 0; i < 4; ++i) {
        const u32x4 both = codes[2 * tile + i / 2];
        const u32x2 first = fp8_to_half(both[i % 2 * 2]), second = fp8_to_half(both[i % 2 * 2 + 1]);
        weights[i] = {first.x, second.x, first.y, second.y};
      }
      hold_registers(weights);
      wgmma_fence();
#pragma unroll
      for (u32 i = 0; i < 4; ++i) {
        wgmma_half<kRowTiles, false>(weights[i], rows.at(tile * kTiling.row_tiles(), i), step);
      }
      wgmma_commit_group();
    }
  }

  u32 first_panel_;  // The warpgroup's.
  u32 own_code_;     // The lane's first offset in a stage, in chunks.
};

}  // namespace ws::moe
