// What the two forms of a grouped GEMM share, direct.hpp and staged.hpp. Both take `Operands`:
//
//   Mma, kPanels                 a PanelMma of two panels, and how many such pairs an expert has
//   weights, rows                the second has the members of `Inputs` that load
//   fetch_bias(expert, panel, bias)
//   write_tile(m_tile, panel, tile, acc, bias)    the epilogue of one row tile
//   finish(m_tile, index, panel)                  follows the last of those
//   kFinishesWithBarrier                          whether that has one
#pragma once

#include "../../_device/loops.hpp"
#include "mma.hpp"

namespace ws::moe {

// Calls `use(stage, k_tile)` on each of kKTiles results of `fetch(k_tile)`, which runs kDepth
// ahead. clang counts loads exactly only if none is under a branch, so `fetch` runs on past the
// end, to a multiple of kDepth. Set kBarriers if `use` has a barrier: the prologue then has one
// between its fetches too.
template <u32 kKTiles, u32 kDepth, bool kBarriers = false, class Fetch, class Use>
WS_DEVICE void pipeline(Fetch fetch, Use use) {
  decltype(fetch(0)) stages[kDepth];
  const auto refill = [&](u32 stage, u32 k_tile) __attribute__((always_inline)) {
    keep_order();
    stages[stage] = fetch(k_tile);
    keep_order();
  };
#pragma unroll
  for (u32 stage = 0; stage < kDepth; ++stage) {
    if (kBarriers && stage > 0) sync_workgroup();
    refill(stage, stage);
  }
  for_stages<u32, kDepth, (kKTiles - 1) / kDepth * kDepth, kKTiles>(
      [&](u32 k_tile, u32 stage) { use(stages[stage], k_tile), refill(stage, k_tile + kDepth); },
      [&](u32 k_tile, u32 stage) { use(stages[stage], k_tile); });
}

// The wave waits for the token's load here, and no earlier.
WS_DEVICE RowOffsets locate(const auto& rows, u32 token_plus_one) {
  keep_order();
  pin(token_plus_one);
  return rows.locate(token_plus_one - 1, token_plus_one > 0);
}

}  // namespace ws::moe
