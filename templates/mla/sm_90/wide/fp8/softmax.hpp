// The online softmax on transposed scores. For every eight rows a lane has one f32x4: two
// neighbouring rows of one token, then the same two of a second token. So a row's tokens lie in
// eight lanes of each of four waves, and its maximum takes a trip through LDS.
#pragma once

#include "../../../../_device/loops.hpp"
#include "../../../../_device/attention/sm_90/softmax.hpp"
#include "../../tile.hpp"

namespace ws::mla::wide {

constexpr u32 kQkBarrier = 1;  // For the warpgroup that computes QK.

// A value for each row of a sweep, in LDS.
template <class S>
struct RowValues {
  f32x2 pairs[S::kSweepRows / 8][4];

  // For the rows of the lane's n-th f32x4, and for each of its elements.
  WS_DEVICE f32x2 pair(int n) const { return load<f32x2>(&pairs[n][lane_quarter()]); }
  WS_DEVICE f32x4 spread(int n) const {
    const f32x2 own = pair(n);
    return {own.x, own.y, own.x, own.y};
  }
};

template <class S>
class Softmax {
  static constexpr int kQuads = S::kSweepRows / 8;
  // A row's probabilities are exp2(score - reference). References rise only when some probability
  // would exceed 2^15, and then leave each row's largest at 2^7 or more. So most tiles need neither
  // a reduction nor a rescaling.
  static constexpr float kFreshExponent = 7;
  static constexpr float kSumScale = 1 << int(kSumExponent);

 public:
  using Scores = f32x4[kQuads];

  struct Storage {
    RowValues<S> query_scales, references, factors;
    RowValues<S> of_waves[kWarpgroupWaves];  // In the middle of a reduction.
  };

  // A reduction leaves each lane with two rows, the same in every wave.
  static WS_DEVICE u32 own_quad() { return lane_row() * kQuads / 8; }
  static WS_DEVICE u32 own_row() { return 8 * own_quad() + 2 * lane_quarter(); }
  static WS_DEVICE void share(RowValues<S>& values, f32x2 own) {
    if (lane_row() * kQuads % 8 == 0) store(&values.pairs[own_quad()][lane_quarter()], own);
  }

  WS_DEVICE Softmax(Storage& storage, const Segment<S>& segment, float scale)
      : storage_(storage), segment_(segment), scale_(scale) {}

  // From QK of a tile to its probabilities, in place. `holes` has a bit for each of the wave's
  // sixteen columns. Returns whether it has set `factors`.
  WS_DEVICE bool update(int tile, u32 holes, Scores& scores, f32x2& factors) {
#pragma unroll
    for (int n = 0; n < kQuads; ++n) {
      if (S::kQDtype == Dtype::bf16) scores[n] *= storage_.query_scales.spread(n);
      scores[n] = rounded_product(scores[n], scale_);
    }
    if ((segment_.first_token(tile + 1) > segment_.visible_tokens(0)) | (holes != 0)) [[unlikely]]
      mask(tile, holes, scores);

    f32x2 highest[kQuads], excess = -kInfinity;
#pragma unroll
    for (int n = 0; n < kQuads; ++n) {
      highest[n] = {larger(scores[n].x, scores[n].z), larger(scores[n].y, scores[n].w)};
      const f32x2 own = highest[n] - storage_.references.pair(n);
      excess = {larger(excess.x, own.x), larger(excess.y, own.y)};
    }
    const bool rescales = any_at_barrier(kQkBarrier, kWarpgroupThreads,
                                         (larger(excess.x, excess.y) > kMaxExponent) | (tile == 0));
    if (rescales) factors = raise_references(reduce(highest, Max{}));
#pragma unroll
    for (int n = 0; n < kQuads; ++n) {
      f32x4& p = scores[n] -= storage_.references.spread(n);
#pragma unroll
      for (int i = 0; i < 4; ++i) p[i] = fast_exp2(p[i]);
      sums_[n] += f32x2{p.x + p.z, p.y + p.w};
    }
    return rescales;
  }

  // The sum of the probabilities.
  static WS_DEVICE float divisor(RowStats stats) { return stats.sum * (1 / kSumScale); }

  // Of the lane's own two rows.
  WS_DEVICE void finish(RowStats (&stats)[2]) {
    const f32x2 sums = reduce(sums_, Sum{}) * kSumScale + segment_.request.poison;
    stats[0] = {reference_.x, sums.x}, stats[1] = {reference_.y, sums.y};
  }

 private:
  static WS_DEVICE u32 own_wave() { return wave_index() % kWarpgroupWaves; }

  // Returns the factors of the lane's own two rows.
  WS_DEVICE f32x2 raise_references(f32x2 highest) {
    f32x2 factors;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float raised = larger(reference_[i], highest[i] - kFreshExponent);
      factors[i] = fast_exp2(reference_[i] - raised);
      reference_[i] = raised;
    }
    if (own_wave() == 0) share(storage_.references, reference_), share(storage_.factors, factors);
    wait_at_barrier(kQkBarrier, kWarpgroupThreads);
#pragma unroll
    for (int n = 0; n < kQuads; ++n) sums_[n] *= storage_.factors.pair(n);
    return factors;
  }

  WS_DEVICE void mask(int tile, u32 holes, Scores& scores) const {
    // Query q sees the tokens up to length - queries + q, so a token is hidden from the first rows.
    const Request<S>& request = segment_.request;
    const int token = segment_.first_token(tile) + column_token(16 * own_wave() + lane_row());
#pragma unroll
    for (int second = 0; second < 2; ++second) {
      const int past_end = token + second - request.length;
      int queries = S::kCausal ? larger(past_end + request.queries, 0) : 0;
      if (past_end >= 0 || holes >> (lane_row() + 8 * second) & 1) queries = request.queries;
      const int hidden = queries * S::kHeads - segment_.first_row - 2 * lane_quarter();
#pragma unroll
      for (int n = 0; n < 2 * kQuads; ++n) {
        if (n / 2 * 8 + n % 2 < hidden) scores[n / 2][2 * second + n % 2] = -kInfinity;
      }
    }
  }

  // Over all of a tile's tokens. At each step of the butterfly a lane passes on half of its rows.
  template <class Op>
  WS_DEVICE f32x2 reduce(f32x2 (&pairs)[kQuads], Op op) const {
    unrolled<3>([&]<int kStep>(Constant<kStep>) {
      constexpr int distance = 16 >> kStep, kept = kQuads / 2 >> kStep;
      const bool upper = lane_index() & distance;
#pragma unroll
      for (int n = 0; n < 2 * larger(kept, 1); ++n) {
        const float low = pairs[n / 2][n % 2], high = pairs[n / 2 + kept][n % 2];
        const u32 other = shuffle(bit_cast<u32>(upper ? low : high), lane_index() ^ distance);
        pairs[n / 2][n % 2] = op(upper ? high : low, bit_cast<float>(other));
      }
    });
    RowValues<S>* of_waves = storage_.of_waves;
    share(of_waves[own_wave()], pairs[0]);
    wait_at_barrier(kQkBarrier, kWarpgroupThreads);
    const auto of = [&](int wave) { return of_waves[wave].pair(own_quad()); };
    const f32x2 a = of(0), b = of(1), c = of(2), d = of(3);
    return {op(op(a.x, b.x), op(c.x, d.x)), op(op(a.y, b.y), op(c.y, d.y))};
  }

  Storage& storage_;
  const Segment<S>& segment_;
  const float scale_;
  f32x2 reference_ = -kLargestFloat;  // Of the lane's own two rows.
  f32x2 sums_[kQuads] = {};  // Of all rows that it has scores of, but only of its own tokens.
};

}  // namespace ws::mla::wide
