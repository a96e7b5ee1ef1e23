// PV. Each wave takes some of the channels, for all rows.
#pragma once

#include "probabilities.hpp"

namespace ws::mla {

template <class S>
struct Accumulators {
  using F = Format<S::kKvDtype>;
  static constexpr int kChunks = S::kWaveChannels / (8 * F::kPairs);

  // Result n of a chunk has the channels that are n modulo kPairs.
  f32x4 results[S::kRowGroups][kChunks * F::kPairs] = {};

  WS_DEVICE void pv(KvTile<S>& tile, const Handoff<S>& handoff) {
#pragma unroll
    for (int row = 0; row < S::kLaneRows; ++row) {
      const float factor = handoff.factors[S::sweep_row(row)];
#pragma unroll
      for (f32x4& result : results[row / 2]) {
        result[row % 2 * 2] *= factor, result[row % 2 * 2 + 1] *= factor;
      }
    }
    pv_half(tile, handoff, 0);
    pv_half(tile, handoff, 4);
  }

  // Four tokens of each bundle, from `token` on. One MMA takes two of each.
  WS_DEVICE void pv_half(KvTile<S>& tile, const Handoff<S>& handoff, int token) {
    u32x4 a[2][S::kRowGroups];
#pragma unroll
    for (int n = 0; n < 2 * S::kRowGroups; ++n) {
      const u16* row = handoff.probabilities[n / 2 * kGroupRows + lane_index() % 16];
      a[n % 2][n / 2] = ldmatrix_x4(row + (token + n % 2 * 2 + lane_index() / 16) * kBundles);
    }
#pragma unroll
    for (int own = 0; own < kChunks; ++own) {
      const u32 chunk = S::wave_in_row() * kChunks + own;
      const u32x4 words =
          ldmatrix_x4_trans(tile.at(lane_index() % 8, token + lane_index() / 8, chunk));
      const u32x4 scales = tile.scale_pairs(2 * lane_quarter(), token, chunk);
#pragma unroll
      for (int k = 0; k < 2; ++k) {
        const auto low = F::values(words[2 * k], scales[2 * k]);
        const auto high = F::values(words[2 * k + 1], scales[2 * k + 1]);
#pragma unroll
        for (int n = 0; n < F::kPairs * S::kRowGroups; ++n) {
          const int pair = n / S::kRowGroups, group = n % S::kRowGroups;
          f32x4& result = results[group][own * F::kPairs + pair];
          result = F::multiply(a[k][group], {low[pair], high[pair]}, result);
        }
      }
    }
  }

  // A lane has 2 kPairs neighbouring channels of each chunk. Where that is only two, it trades with
  // its neighbour: the even lane gets four of one chunk, and the odd lane four of the next.
  static WS_DEVICE u32 channel(int quad) {
    if constexpr (F::kPairs == 4) return quad / 2 * 32 + 8 * lane_quarter() + quad % 2 * 4;
    if constexpr (F::kPairs == 2) return 16 * quad + 4 * lane_quarter();
    return 16 * quad + lane_quarter() % 2 * 8 + lane_quarter() / 2 * 4;
  }

  // One of the lane's rows, for `normalise`.
  struct Row {
    const Accumulators& acc;
    int row;
    RowStats stats;

    WS_DEVICE float at(int result, int column) const {
      return acc.results[row / 2][result][row % 2 * 2 + column];
    }
    WS_DEVICE float divisor() const { return Softmax::divisor(stats); }

    WS_DEVICE f32x4 quad(int quad) const {
      if constexpr (F::kPairs == 4) {
        const int first = quad / 2 * 4, column = quad % 2;
        return {at(first, column), at(first + 1, column), at(first + 2, column),
                at(first + 3, column)};
      }
      const f32x2 a = {at(2 * quad, 0), at(2 * quad, 1)},
                  b = {at(2 * quad + 1, 0), at(2 * quad + 1, 1)};
      if constexpr (F::kPairs == 2) return {a.x, b.x, a.y, b.y};
      const bool odd = lane_quarter() % 2;
      const auto trade = [&](int n) {
        return bit_cast<float>(shuffle(bit_cast<u32>(odd ? a[n] : b[n]), lane_index() ^ 1));
      };
      const f32x2 got = {trade(0), trade(1)};
      return odd ? f32x4{got.x, got.y, b.x, b.y} : f32x4{a.x, a.y, got.x, got.y};
    }
  };
};

}  // namespace ws::mla
