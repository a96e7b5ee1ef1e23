// A grouped GEMM for short runs, with no LDS. An *item*, one wave's work, is one panel of one M
// tile.
//
// Main loop: each wave loads its own weights and rows straight to registers, `depth` K tiles ahead,
// and multiplies the oldest, once clang's counted wait has covered that K tile's loads. No data
// passes between waves, so the barrier that taller M tiles have is only for speed.
#pragma once

#include "../../_device/grid.hpp"
#include "pipeline.hpp"

namespace ws::moe {

template <Problem kProblem, Tiling kTiling, u32 kWorkgroups, class Schedule, class Operands>
struct DirectGemm {
  using Mma = typename Operands::Mma;
  static constexpr u32 kPanels = Operands::kPanels, kKTiles = decltype(Operands::rows)::kKTiles;
  static constexpr int kRowTiles = kTiling.rows / kTileRows;

  const Schedule& schedule;
  Operands in;

  // Each XCD takes a range of the items, in the fewest rounds. A workgroup uses as few of its waves
  // as those rounds allow, and all use the same number, so that they finish together.
  WS_DEVICE void run() const {
    constexpr u32 kXcdWorkgroups = kWorkgroups / kXcds;
    const u32 items = schedule.m_tiles() * kPanels;
    const u32 share = ceil_div(items, kXcds), begin = xcd_begin(share);
    const u32 rounds = larger(ceil_div(share, kXcdWorkgroups * kTiling.waves), 1u);
    const u32 waves = ceil_div(share, kXcdWorkgroups * rounds);
    if (wave_index() >= waves) return;

    const u32 first = begin + index_in_xcd() * waves + wave_index();
    for (u32 item = first; item < smaller(begin + share, items); item += kXcdWorkgroups * waves) {
      // A workgroup's waves find the same rows in L1, and an XCD finds a run's weights in L2.
      const MTile m_tile = schedule.m_tile(item / kPanels);
      compute(m_tile, item % kPanels);
      in.finish(m_tile, item / kPanels, item % kPanels);
    }
  }

 private:
  static constexpr u32 kChunks = kBlockChunks<kProblem>;

  static WS_DEVICE u32 own_scales() {
    return RowScales<kProblem.a_dtype>::position(lane_quarter());
  }

  struct Stage {
    typename Mma::Panels panels;
    u32x4 chunks[kRowTiles][2][kChunks];
    // Whole words, though a lane may need only 16 bits. clang would widen or pair 16-bit values
    // right after their load, and so wait for it there.
    u32 scales[kRowTiles];

    WS_DEVICE Operand operand(int tile, int chunk) {
      const u32 own = scales[tile] >> own_scales() % 4 * 8;
      return {chunks[tile][chunk / kChunks][chunk % kChunks], own};
    }
  };

  WS_DEVICE void compute(const MTile& m_tile, u32 panel) const {
    const auto token_of = schedule.tokens(m_tile);
    u32 tokens[kRowTiles];
#pragma unroll
    for (int tile = 0; tile < kRowTiles; ++tile) {
      tokens[tile] = token_of(tile * kTileRows + lane_row());
    }
    typename Mma::Accumulators bias, acc[kRowTiles] = {};
    in.fetch_bias(m_tile.expert, panel, bias);

    RowOffsets rows[kRowTiles];
    const auto fetch = [&](u32 k_tile) __attribute__((always_inline)) {
      const bool wanted = kKTiles % kTiling.depth == 0 || k_tile < kKTiles;
      Stage stage{Mma::fetch(in.weights, m_tile.expert, panel, k_tile, wanted)};
#pragma unroll
      for (int tile = 0; tile < kRowTiles; ++tile) {
        if (k_tile == 0) rows[tile] = locate(in.rows, tokens[tile]);
        const RowOffsets row = wanted ? rows[tile] : RowOffsets{};
#pragma unroll
        for (u32 i = 0; i < 2 * kChunks; ++i) {
          const u32 step = i / kChunks, chunk = i % kChunks;
          stage.chunks[tile][step][chunk] =
              in.rows.fetch(row, k_tile, 4 * step + lane_quarter(), chunk);
        }
        stage.scales[tile] = in.rows.template fetch_scales<u32>(row, k_tile, own_scales() / 4 * 4);
      }
      return stage;
    };
    const auto use = [&](Stage& stage, u32 k_tile) __attribute__((always_inline)) {
      Mma::clip_scales(stage.panels, k_tile == kKTiles - 1);
      const auto operand_of = [&](int tile, int chunk) { return stage.operand(tile, chunk); };
      Mma::template multiply<kRowTiles>(stage.panels, operand_of, acc);
      Mma::template finish<kRowTiles>(acc);
      // Waves that drifted apart would miss L1. The barrier ignores waves that have ended.
      if (kRowTiles > 1) sync_workgroup();
    };
    pipeline<kKTiles, kTiling.depth>(fetch, use);
    for_row_tiles<kRowTiles>(
        m_tile.rows, [&](int tile) { in.write_tile(m_tile, panel, tile, acc[tile], bias); });
  }
};

}  // namespace ws::moe
