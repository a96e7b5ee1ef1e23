// The gate_up projection, h = activation(x w1^T): after `prepare`, or doing its work as well.
#pragma once

#include "../swiglu.hpp"
#include "direct.hpp"
#include "schedules.hpp"
#include "staged.hpp"

namespace ws::moe {

// `Rows` is the Inputs that x comes from.
template <Problem kProblem, class Rows>
struct GateUpOperands {
  using Mma = PanelMma<kProblem, 2, kProblem.intermediate, kProblem.hidden, kProblem.live_hidden(),
                       kProblem.gate_mode == GateMode::interleave>;
  using Accumulators = typename Mma::Accumulators;
  static constexpr u32 kPanels = kProblem.live_intermediate() / kPanelColumns;
  static constexpr bool kFinishesWithBarrier = Format<kProblem>::Writer::kFinishesWithBarrier;

  Weights weights;
  Rows rows;
  typename Format<kProblem>::Writer h;

  WS_DEVICE void fetch_bias(u32 expert, u32 panel, Accumulators& bias) const {
    Mma::fetch_bias(weights, expert, panel, bias);
  }

  WS_DEVICE void finish(const MTile& m_tile, u32 index, u32 panel) const {
    h.finish(m_tile, index, panel);
  }

  // Adds the bias, activates, and stores a panel of h.
  WS_DEVICE void write_tile(const MTile& m_tile, u32 panel, int tile, const Accumulators& acc,
                            const Accumulators& bias) const {
    const auto total = [&](int matrix) {
      const int lo = Mma::tile_of(matrix, 0), hi = Mma::tile_of(matrix, 1);
      f32x8 both;
      both.lo = kProblem.bias ? acc[lo] + bias[lo] : acc[lo];
      both.hi = kProblem.bias ? acc[hi] + bias[hi] : acc[hi];
      return both;
    };
    f32x8 values = activate<kProblem>(total(0), total(1), weights.limit);
    if constexpr (kProblem.is_padding(kProblem.intermediate)) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (kProblem.is_padding(panel * kPanelColumns + lane_column(i / 4) + i % 4)) values[i] = 0;
      }
    }
    u32 row = lane_row();
    pin(row);  // Each tile's offsets would be hoisted above the main loop, and spill.
    row += tile * kTileRows;
    h.store(m_tile.first_row + row, row < m_tile.rows, panel,
            octet_of<kProblem>(values.lo, values.hi));
  }
};

template <Problem kProblem, Tiling kTiling, u32 kWorkgroups>
struct GateUp {
  using Schedule = PreparedSchedule<kTiling>;
  using Operands = GateUpOperands<kProblem, Inputs<kProblem>>;
  using Staged = StagedGemm<kProblem, kTiling, kWorkgroups, Schedule, Operands>;

  static constexpr u32 lds_bytes() {
    if constexpr (kTiling.producers > 0) return Staged::lds_bytes();
    return 0;
  }

  const TileList* list;
  Weights w1;
  Routes routes;
  Inputs<kProblem> x;
  typename Format<kProblem>::Writer h;

  WS_DEVICE void run() const {
    const Schedule schedule{{list}, routes};
    if constexpr (kTiling.producers > 0) {
      Staged{schedule, {w1, x, h}}.run();
    } else {
      DirectGemm<kProblem, kTiling, kWorkgroups, Schedule, Operands>{schedule, {w1, x, h}}.run();
    }
  }
};

// gate_up with no `prepare` before it, for up to kTokens tokens. Every workgroup sorts the choices
// for itself, and quantises its own rows.
template <Problem kProblem, Tiling kTiling, u32 kWorkgroups, u32 kTokens>
struct SortingGateUp {
  using Schedule = SortedSchedule<kProblem, kTiling, kTokens>;
  using Rows = Inputs<kProblem, kProblem.x_dtype>;
  using Staged =
      StagedGemm<kProblem, kTiling, kWorkgroups, Schedule, GateUpOperands<kProblem, Rows>>;

  static constexpr u32 lds_bytes() {
    return sizeof(typename Schedule::Sort::Shared) + sizeof(typename Schedule::Shared) +
           Staged::lds_bytes();
  }

  Choices choices;
  Weights w1;
  Rows x;
  typename Format<kProblem>::Writer h;
  u32 down_rows;
  TileList* down_list;
  Route* routes;

  WS_DEVICE void run() const {
    const typename Schedule::Sort sorted(choices, [&] { load_argument(routes); });
    const Schedule schedule(choices.tokens);
    // Each XCD's last workgroup has the fewest items, so those workgroups write the routes and the
    // tile list for the down projection.
    const u32 writer = workgroup_x() - (kWorkgroups - kXcds);
    if (WS_UNLIKELY(writer < kXcds)) {
      const u32 wave = wave_index() * kXcds + writer;
      if (wave == kTiling.waves * kXcds - 1) sorted.write_list(down_rows, down_list);
      constexpr u32 kStride = kXcds * kTiling.threads();
      for (u32 first = wave * kWaveLanes; first < choices.count(); first += kStride) {
        const u32 index = first + lane_index();
        sorted.write_route(schedule.runs, {choices, index}, index, routes);
      }
    }
    Staged{schedule, {w1, x, h}}.run();
  }
};

}  // namespace ws::moe
