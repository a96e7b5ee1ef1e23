// The wide main loop's arithmetic on an FP8 cache, all with the scaled 32x32x64 MFMA.
//
// A QK wave has one panel's queries, and takes one *half* of each tile: 32 tokens. It forms their
// probabilities against the half's own maximum, as in attention/gfx950/softmax.hpp, and splits each
// in two FP8 terms. For PV a half is then one of the MFMA's two scaled blocks.
#pragma once

#include "main_loop.hpp"

namespace ws::mla {

constexpr int kHalfTokens = kTileTokens / 2;

template <class S>
struct PanelHandoff {
  u32x4 terms[2][2][kWaveLanes];  // By term, half, and the lane that both made and needs them.
  float maxima[kPanelRows][2];    // By half. They are whole numbers.
  RowSums sums[kPanelRows][2];
};

template <class S>
class ScoreWave {
  static constexpr int kSteps = S::kKeyDim / kPieceBytes, kTerms = Query<S>::kTerms;
  static constexpr int kMfmaPasses = 16;
  static constexpr int kStepsAhead = smaller(4 - kTerms, kSteps);  // Of the keys' reads.
  using Rows = Subtile<S::kKeyDim>;

 public:
  static WS_DEVICE u32 sweep_row() { return own_panel<S>() * kPanelRows + panel_row(); }
  static WS_DEVICE u32 first_token() { return wave_index() % 2 * kHalfTokens; }

  WS_DEVICE ScoreWave(QueryStorage<S>& queries, float score_scale) {
    auto& group = queries[2 * own_panel<S>() + lane_quarter() % 2];
    scale_ = score_scale * group.scales[lane_row()];
#pragma unroll
    for (int n = 0; n < kSteps * kTerms; ++n) {
      queries_[n / kTerms][n % kTerms] = operand(group.terms[n % kTerms], n / kTerms);
    }
  }

  // Element r is the half's token 8 (r / 4) + 4 lane_side() + r % 4. The last tile's sums are taken
  // while the first keys are read, and `near_end` is called before the last MFMAs.
  WS_DEVICE f32x16 multiply(KvTile<S>& tile, auto near_end) {
    Rows& tokens = tile.tokens[2 * half_ + lane_quarter() % 2];
    u32x8 keys[kSteps];
#pragma unroll
    for (int step = 0; step < kStepsAhead; ++step) keys[step] = operand(tokens, step), keep_order();
    add_to_sums();
    f32x16 products = 0;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int term = 0; term < kTerms; ++term) {
        if (step + term > 0) space_chain<kMfmaPasses>();
        else keep_order();
        products = mfma_scale_f32_32x32x64_f8f6f4(keys[step], kUnitScale, queries_[step][term],
                                                  kUnitScale - term * kRemainderShift, products);
      }
      keep_order();
      if (step + kStepsAhead < kSteps) {
        keys[step + kStepsAhead] = operand(tokens, step + kStepsAhead);
      }
      if (step == larger(kSteps - 2, 0)) near_end();
    }
    return products;
  }

  WS_DEVICE void exponentiate(f32x16 products, u32 hidden, PanelHandoff<S>& handoff) {
    f32x16 scores = rounded_product(products, scale_);
    if (ballot(hidden)) [[unlikely]] {
      hidden >>= 4 * lane_side();
#pragma unroll
      for (int n = 0; n < 16; ++n) {
        if (hidden >> (n / 4 * 8 + n % 4) & 1) scores[n] = -kInfinity;
      }
    }

    float top = -kLargestFloat;
#pragma unroll
    for (int n = 0; n < 16; ++n) top = larger(top, scores[n]);
    const float max = round_up(reduce_strided<kPanelRows>(top, Max{}));
    // Beyond 2^24 the difference could round down, and take a probability out of FP8's range.
    const float offset = larger(max, -max) < 0x1p24f ? max - kSumExponent : max;
    handoff.maxima[panel_row()][half_] = max;

    u32x4 leading, rest;  // The rest goes unscaled. It still resolves 2^-17 of the half's maximum.
#pragma unroll
    for (int n = 0; n < 16; ++n) last_.quads[n / 4][n % 4] = fast_exp2(scores[n] - offset);
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      leading[n] = pack_fp8(last_.quads[n]);
      rest[n] = pack_fp8(last_.quads[n] - unpack_fp8(leading[n]));
    }
    handoff.terms[0][half_][lane_index()] = leading, handoff.terms[1][half_][lane_index()] = rest;
    last_.max = max, last_.exponent = top - offset;
  }

  WS_DEVICE void finish(PanelHandoff<S>& handoff) {
    add_to_sums();
    const float sum = reduce_strided<kPanelRows>(stats_.sum, Sum{});
    const float divisor = sum + reduce_strided<kPanelRows>(rounding_, Sum{});
    handoff.sums[panel_row()][half_] = {{stats_.max, sum}, divisor};
  }

 private:
  // One step of a row: the lane's 32 bytes of a piece. Queries and keys take the same channels.
  static WS_DEVICE u32x8 operand(Rows& rows, int step) {
    const auto chunk = [&](int n) {
      return load<u32x4>(rows.at(lane_row(), (2 * lane_side() + n) * kChunkBytes) +
                         step * sizeof(rows.pieces[0]));
    };
    return join(chunk(0), chunk(1));
  }

  // The divisor takes the lane's largest probability as PV sees it, which cancels the rounding of
  // a dominant one.
  WS_DEVICE void add_to_sums() {
    const f32x4 sums = (last_.quads[0] + last_.quads[1]) + (last_.quads[2] + last_.quads[3]);
    const float largest = fast_exp2(last_.exponent);
    const float rest = largest - unpack_fp8(pack_fp8(largest)).x;
    const float rounding = unpack_fp8(pack_fp8(rest)).x - rest;
    const float max = larger(stats_.max, last_.max);
    const float earlier = fast_exp2(stats_.max - max), own = fast_exp2(last_.max - max);
    stats_ = {max, stats_.sum * earlier + ((sums.x + sums.y) + (sums.z + sums.w)) * own};
    rounding_ = rounding_ * earlier + rounding * own;
    pin(stats_.sum), pin(rounding_);
  }

  const u32 half_ = wave_index() % 2;
  u32x8 queries_[kSteps][kTerms];
  float scale_;
  RowStats stats_ = {-kLargestFloat, 0};  // The sum is of this lane's tokens only.
  float rounding_ = 0;
  struct {
    f32x4 quads[4] = {};
    float max = -kLargestFloat, exponent = 0;  // The second is that of the lane's largest.
  } last_;                                     // The probabilities that are not yet in the sums.
};

template <class S>
struct ValueOperands {
  using Values = u32x8;
  static constexpr float kHeadroom = 8;  // The row maximum overshoots, to make rescaling rare.

  f32x2 maxima[kPanels<S>];
  u32x8 terms[kPanels<S>][2];
  u32 scales[kPanels<S>];

  WS_DEVICE explicit ValueOperands(const PanelHandoff<S>* handoffs) {
#pragma unroll
    for (int n = 0; n < kPanels<S>; ++n) maxima[n] = load<f32x2>(handoffs[n].maxima[panel_row()]);
#pragma unroll
    for (int n = 0; n < 2 * kPanels<S>; ++n) {
      const auto& halves = handoffs[n / 2].terms[n % 2];
      terms[n / 2][n % 2] = join(halves[0][lane_index()], halves[1][lane_index()]);
    }
  }

  WS_DEVICE float max(int panel) const { return larger(maxima[panel].x, maxima[panel].y); }

  WS_DEVICE void bring_under(int panel, float row_max) {
    const float own = lane_side() ? maxima[panel].y : maxima[panel].x;
    scales[panel] = kUnitScale - u32(smaller(row_max - own, 127.f));
  }

  // The tokens come in the order that QK left them in: of each subtile, the lane's side has four
  // from 4 lane_side() on, and the four that lie eight later.
  static WS_DEVICE u32 offset(int strip) {
    const u32 token = 4 * lane_side() + lane_row() / 2 % 4 + lane_row() / 8 * 8;
    const u32 channel = first_channel<S>(strip) + lane_quarter() % 2 * 16 + lane_row() % 2 * 8;
    return Subtile<S::kTokenBytes>::offset(token, channel);
  }

  static WS_DEVICE Values read(KvTile<S>& tile, int strip, const u32 (&offsets)[2]) {
    const u8* first = tile.tokens[0].pieces[strip / 2][0][0] + offsets[strip % 2];
    const auto part = [&](int n) { return ds_read_b64_tr_b8(first + n * sizeof(tile.tokens[0])); };
    return join(join(part(0), part(1)), join(part(2), part(3)));
  }

  // A strip takes two rounds: one for each term.
  WS_DEVICE f32x16 multiply(Values values, int panel, int round, f32x16 acc) const {
    return mfma_scale_f32_32x32x64_f8f6f4(values, kUnitScale, terms[panel][round], scales[panel],
                                          acc);
  }
};

}  // namespace ws::mla
