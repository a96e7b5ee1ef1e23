// The wide main loop's arithmetic on a bf16 or float16 cache, whose tiles have 32 tokens.
//
// A QK wave has one row group's queries and takes the whole tile, with the 16x16x32 MFMA. So it
// knows the row maximum, and its probabilities need no further scale. PV uses 32x32x16.
#pragma once

#include "main_loop.hpp"

namespace ws::mla {

template <class S>
struct PanelHandoff {
  // By the quarter that made them, and row. Quarter g has tokens 4g to 4g + 3 of both subtiles.
  u32x4 probabilities[4][kPanelRows];
  float maxima[kPanelRows];
  RowSums sums[kPanelRows][1];
};

template <class S>
class ScoreWave {
  static constexpr int kSteps = Query<S>::kMfmas, kStepsAhead = smaller(6, kSteps);
  static constexpr float kHeadroom = 8;  // The row maximum overshoots, to make rescaling rare.
  // Float16 probabilities rise by 2^kBoost, which keeps faint ones in range.
  static constexpr int kBoost = S::kKvDtype == Dtype::fp16 ? 15 : 0;
  using Floats = dtypes::Floats<S::kRunDtype>;

 public:
  struct Products {
    f32x4 subtiles[2];
  };

  static WS_DEVICE u32 sweep_row() { return row_group() * kGroupRows + lane_row(); }
  static WS_DEVICE u32 first_token() { return 0; }

  WS_DEVICE ScoreWave(QueryStorage<S>& queries, float score_scale) : scale_(score_scale) {
    query_.read(queries[row_group()]);
  }

  // `near_end` is called before the last MFMAs.
  WS_DEVICE Products multiply(KvTile<S>& tile, auto near_end) const {
    u32x4 keys[kSteps][2];
    const auto read = [&](int step) {
      keys[step][0] = fragment(tile.tokens[0], step),
      keys[step][1] = fragment(tile.tokens[1], step);
      keep_order();
    };
#pragma unroll
    for (int step = 0; step < kStepsAhead; ++step) read(step);
    Products products = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int n = 0; n < 2; ++n) {
        f32x4& acc = products.subtiles[n];
        acc = query_.product(keys[step][n], step, acc);
      }
      keep_order();
      if (step + kStepsAhead < kSteps) read(step + kStepsAhead);  // These space the chains too.
      else space_chain<4, 2>();
      if (step == kSteps - 3) near_end();
    }
    return products;
  }

  WS_DEVICE void exponentiate(Products products, u32 hidden, PanelHandoff<S>& handoff) {
    f32x8 scores = 0;
#pragma unroll
    for (int n = 0; n < 8; ++n)
      scores[n] = rounded_product(products.subtiles[n / 4][n % 4], scale_);
    if (ballot(hidden)) [[unlikely]] {
      hidden >>= 4 * lane_quarter();
#pragma unroll
      for (int n = 0; n < 8; ++n) {
        if (hidden >> (n / 4 * kSubtileTokens + n % 4) & 1) scores[n] = -kInfinity;
      }
    }
    float top = -kLargestFloat;
#pragma unroll
    for (int n = 0; n < 8; ++n) top = larger(top, scores[n]);
    if (ballot(top > max_)) [[unlikely]] {
      top = reduce_quarters(top, Max{});
      const float max = top > max_ ? top + kHeadroom : max_, factor = fast_exp2(max_ - max);
      max_ = max, sum_ *= factor, divisor_ *= factor;
    }
    const f32x8 p = fast_exp2(kBoost ? scores - max_ + float(kBoost) : scores - max_);
    const u32x4 packed = join(Floats::pack(p.lo), Floats::pack(p.hi));
    handoff.probabilities[lane_quarter()][row_] = packed, handoff.maxima[row_] = max_;
    keep_order();
    sum_ += total(p.lo + p.hi);
    divisor_ += total(Floats::unpack(packed.lo) + Floats::unpack(packed.hi));
  }

  WS_DEVICE void finish(PanelHandoff<S>& handoff) const {
    const float sum =
        reduce_quarters(sum_, Sum{}) * (float(1 << int(kSumExponent)) / (1 << kBoost));
    handoff.sums[row_][0] = {{max_, sum}, reduce_quarters(divisor_, Sum{})};
  }

 private:
  static WS_DEVICE u32 row_group() { return wave_index() % S::kRowGroups; }
  static WS_DEVICE float total(f32x4 quad) { return (quad.x + quad.y) + (quad.z + quad.w); }

  const u32 row_ = sweep_row() % kPanelRows;
  const float scale_;
  Query<S> query_;
  float max_ = -kLargestFloat;
  float sum_ = 0, divisor_ = 0;  // Of this lane's tokens only.
};

template <class S>
struct ValueOperands {
  struct Values {
    u32x4 rounds[2];
  };
  static constexpr float kHeadroom = 0;  // QK has added it.

  float maxima[kPanels<S>];
  u32x4 probabilities[kPanels<S>][2];

  WS_DEVICE explicit ValueOperands(const PanelHandoff<S>* handoffs) {
#pragma unroll
    for (int n = 0; n < kPanels<S>; ++n) maxima[n] = handoffs[n].maxima[panel_row()];
#pragma unroll
    for (int n = 0; n < 2 * kPanels<S>; ++n) {
      probabilities[n / 2][n % 2] =
          handoffs[n / 2].probabilities[n % 2 * 2 + lane_side()][panel_row()];
    }
  }

  WS_DEVICE float max(int panel) const { return maxima[panel]; }
  WS_DEVICE void bring_under(int, float) {}

  // In each round, a lane's side takes the tokens of one of QK's quarters.
  static WS_DEVICE u32 offset(int round) {
    const u32 token = 4 * (2 * round + lane_side()) + lane_row() / 4;
    const u32 channel = first_channel<S>(0) + lane_quarter() % 2 * 16 + lane_row() % 4 * 4;
    return Subtile<S::kTokenBytes>::offset(token, channel * sizeof(bf16));
  }

  static WS_DEVICE Values read(KvTile<S>& tile, int strip, const u32 (&offsets)[2]) {
    const auto part = [&](int round, int subtile) {
      return ds_read_b64_tr_b16(tile.tokens[subtile].pieces[strip][0][0] + offsets[round]);
    };
    return {join(part(0, 0), part(0, 1)), join(part(1, 0), part(1, 1))};
  }

  WS_DEVICE f32x16 multiply(Values values, int panel, int round, f32x16 acc) const {
    const u32x4 a = values.rounds[round], b = probabilities[panel][round];
    if constexpr (S::kKvDtype == Dtype::fp16) return mfma_f32_32x32x16_f16(a, b, acc);
    else return mfma_f32_32x32x16_bf16(a, b, acc);
  }
};

}  // namespace ws::mla
