// The down projection as a grouped GEMM: h w2^T + bias for each sorted row, in fp32. ../combine.hpp
// then adds up each token's rows.
//
// Unlike windows (down.hpp) it reads and widens each weight once for a whole run, so it suits many
// tokens.
#pragma once

#include "../combine.hpp"
#include "grouped.hpp"

namespace ws::moe {

template <Problem kProblem, Tiling kTiling, u32 kWorkgroups>
struct GroupedDown : Listed<kTiling> {
  static constexpr Operands kOperands = down_operands(kProblem);
  static constexpr u32 kPairs = ceil_div(kProblem.live_hidden(), 2 * kPanelColumns);
  using Panels = moe::Panels<2 * kPanelColumns, kPanelColumns>;
  // A short K is never split: merging its partials would take longer than multiplying.
  static constexpr bool kWhole = kProblem.batch_invariant || kOperands.live_elems < 8 * kStepElems;
  static constexpr u32 kCrewWarpgroups = 1;
  using Exchange = u32x2;  // Unused.

  using Gemm = Grouped<GroupedDown, kTiling, kWorkgroups>;
  static constexpr u32 lds_bytes() { return sizeof(typename Gemm::Shared); }

  Weights weights;
  Intermediates<kProblem> h;
  float* products;  // [row][pair][column of a panel][panel], as lanes hold them.
  f32x4* workspace;
  u32* counters;

  WS_DEVICE void run() const { Gemm::run(*this); }

  static WS_DEVICE u32 first_row(u32 expert, u32 pair) {
    return expert * kProblem.hidden + pair * 2 * kPanelColumns;
  }

  WS_DEVICE f32x2 bias(u32 expert, u32 pair) const {
    return fetch_bias<kProblem, kPanelColumns>(weights, first_row(expert, pair));
  }

  template <class Producer>
  WS_DEVICE void load(Producer& producer, const MTile& m_tile, Panels panels,
                      KTiles k_tiles) const {
    const int rows = held(m_tile.rows - producer.row(0));
    producer.load(
        weights, panels, k_tiles, h.from(m_tile.first_row + producer.row(0), m_tile.rows),
        [&](u32 pass) { return int(pass * Producer::kPassRows) < rows; },
        [&](u32 pass) { return h.locate(pass * Producer::kPassRows); }, [](u32, u32) {});
  }

  WS_DEVICE void write(const Product<kTiling>& product, Exchange&) const {
    const u32 own_row = 2 * lane_quarter();
    float* first = products + u64(product.m_tile.first_row + own_row) * kProblem.hidden +
                   2 * (product.first_pair * kPanelColumns + panel_row());
#pragma unroll
    for (u32 tile = 0; tile < kTiling.row_tiles(); ++tile) {
      if (tile * kTileRows >= product.m_tile.rows) return;
#pragma unroll
      for (u32 n = 0; n < 2 * kTiling.pairs; ++n) {
        const u32 pair = n / 2, row = tile * kTileRows + n % 2;
        f32x2 both = {product.acc[pair][tile][n % 2], product.acc[pair][tile][2 + n % 2]};
        if constexpr (kProblem.bias) both += product.bias[pair];
        const bool exists =
            kPairs % kTiling.team_pairs() == 0 || product.first_pair + pair < kPairs;
        if (exists && own_row + row < product.m_tile.rows) {
          store(first + row * kProblem.hidden + pair * 2 * kPanelColumns, both);
        }
      }
    }
  }
};

}  // namespace ws::moe
