// The consumers' main loop: one warpgroup's product of its pairs of panels and an M tile.
//
// For each K tile it waits until a stage is full, multiplies as the weights' format asks, and
// releases the stage. The weights are the A operand and pass through registers, so each is widened
// once however many rows there are. The rows are B, which wgmma reads from LDS.
#pragma once

#include "../problem.hpp"
#include "fp8.hpp"
#include "mxfp4.hpp"
#include "stages.hpp"
#include "tiling.hpp"

namespace ws::moe {

// Calls `action<kRowTiles>()` with enough row tiles for `rows`, and at most one to spare. A main
// loop for every count would take twice as long to compile.
template <u32 kMostRowTiles, u32 kRowTiles = 1, class Action>
WS_DEVICE void with_row_tiles(u32 rows, Action action) {
  if constexpr (kRowTiles < kMostRowTiles) {
    constexpr u32 kNext = smaller(kRowTiles + (kRowTiles < 4 ? 1 : 2), kMostRowTiles);
    if (rows > kRowTiles * kTileRows) return with_row_tiles<kMostRowTiles, kNext>(rows, action);
  }
  action.template operator()<kRowTiles>();
}

template <Tiling kTiling, Operands kOperands>
class Consumer {
  using Stage = moe::Stage<kTiling, kOperands>;

 public:
  WS_DEVICE Consumer(TeamRing<kTiling, Stage>& ring, u32 warpgroup)
      : ring_(ring), multiplier_(warpgroup) {}

  // Element 2p + e of acc[pair][t] becomes the M tile's row 8t + 2 lane_quarter() + e, times
  // panel_row() of the pair's panel p. The caller releases the last stage.
  template <u32 kRowTiles, int kCount>
  WS_DEVICE void multiply(KTiles k_tiles, f32x4 (&acc)[kTiling.pairs][kCount]) {
#pragma unroll
    for (auto& pair : acc) {
#pragma unroll
      for (f32x4& tile : pair) tile = 0;
      hold_registers(pair);
    }
#pragma unroll 1
    for (u32 k_tile = k_tiles.begin; k_tile < k_tiles.end; ++k_tile) {
      if (k_tile > k_tiles.begin) ring_.release();
      multiplier_.template add<kRowTiles>(ring_.take(), k_tile, acc);
    }
#pragma unroll
    for (auto& pair : acc) hold_registers(pair);
  }

 private:
  TeamRing<kTiling, Stage>& ring_;
  Multiplier<kTiling, kOperands> multiplier_;
};

// The biases of a lane's two rows of weights, from row `first` of all experts'. Zeros if none.
template <Problem kProblem, u32 kPanelStride>
WS_DEVICE f32x2 fetch_bias(const Weights& weights, u32 first) {
  if (!kProblem.bias || !weights.bias) return 0;
  return {weights.bias[first + panel_row()], weights.bias[first + kPanelStride + panel_row()]};
}

}  // namespace ws::moe
