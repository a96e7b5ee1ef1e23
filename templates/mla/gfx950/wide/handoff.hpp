// What the wide main loop needs of a cache's format, and its words.
//
// A 32x32 MFMA takes a *panel* of 32 rows, each with a lane on either *side* of the wave. PV gives
// it a *strip* of 32 channels, and takes a tile in two *rounds*.
#pragma once

#include "../queries.hpp"

namespace ws::mla {

constexpr int kPanelRows = 32, kStripChannels = 32;

template <class S>
constexpr int kPanels = S::kSweepRows / kPanelRows;

WS_DEVICE u32 panel_row() { return lane_index() % kPanelRows; }
WS_DEVICE u32 lane_side() { return lane_index() / kPanelRows; }

// Those that have rows. Leaving an empty one out saves power, and so raises the clock.
template <class S>
WS_DEVICE int panels_of(const Segment<S>& segment) {
  return S::kHeads % S::kSweepRows > 0 && segment.rows() <= kPanelRows ? 1 : kPanels<S>;
}

// Two QK waves share each panel, and all PV waves share each row.
template <class S>
WS_DEVICE u32 own_panel() {
  return wave_index() / 2 % kPanels<S>;
}
template <class S>
WS_DEVICE u32 first_channel(int strip) {
  return S::wave_in_row() * S::kWaveChannels + strip * kStripChannels;
}

// A row's sums over the tokens that one QK wave took.
struct alignas(16) RowSums {
  RowStats stats;
  float divisor;  // The sum of the probabilities as PV saw them.
};

template <class S>
using QueryStorage = typename Query<S>::Storage[S::kRowGroups];

// Each format defines these three.
template <class S>
struct PanelHandoff;  // In LDS, from QK to PV: a tile's probabilities, and in the end the `sums`.
template <class S>
class ScoreWave;  // QK and the softmax, on 32 tokens of each tile from `first_token()` on.
template <class S>
struct ValueOperands;  // A tile's probabilities in a PV wave's registers, and how it reads values.

}  // namespace ws::mla
