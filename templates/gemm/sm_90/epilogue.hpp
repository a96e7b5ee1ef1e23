// What surrounds the main loop: the bias, the reduction of split-K and the output's stores.
#pragma once

#include "../../_device/matmul/sm_90/main_loop.hpp"
#include "../problem.hpp"

namespace ws::gemm {

// The accumulators of the first slice of the first split start from the bias, and others from zero.
template <class S, Problem kProblem>
struct Bias {
  using Values = Floats<kProblem.out_dtype>;
  static constexpr u32 kBytes = kBytesOf<kProblem.out_dtype>;

  u32 values[S::kColTiles][2] = {};

  WS_DEVICE Bias(const u8* bias, u32 first_col, u32 split) {
    if (!kProblem.bias) return;
    const Buffer buffer(bias, split + S::slice() == 0 ? kProblem.n * kBytes : 0);
#pragma unroll
    for (int n = 0; n < 2 * S::kColTiles; ++n) {
      const u32 col = first_col + n / 2 * kTileRows + tile_col<S>(n % 2);
      values[n / 2][n % 2] = buffer.load<typename Values::Bits>(col * kBytes);
    }
  }

  WS_DEVICE void start(Accumulators<S>& acc) const {
#pragma unroll
    for (int n = 0; n < kRowHalves<S> * S::kColTiles; ++n) {
      const auto [left, right] = values[n % S::kColTiles];
      typename Values::Quad quad;
      if constexpr (kBytes == 4) quad = {left, left, right, right};
      else quad = {low_halves(left, left), low_halves(right, right)};
      acc[n % S::kColTiles][n / S::kColTiles] = Values::unpack(quad);
    }
  }
};

// Split-K within a cluster, as a reduce-scatter through distributed LDS. A *share* is one fragment
// of one wave's totals. The splits own the shares round-robin; each is sent the others' partials of
// its own, and adds them up in a fixed order.
template <class S>
class SplitK {
  static constexpr u32 kShares = Totals<S>::kFragments * Totals<S>::kColWaves;
  static constexpr u32 kOthers = S::kSplits - 1;

  struct Lds {
    Stages<S> stages;
    f32x4 received[ceil_div(kShares, S::kSplits)][larger(kOthers, 1u)][kWaveLanes];
    Mailbox mailbox;
  };

 public:
  static constexpr bool kSplitsAreNeighbours = true;  // As a cluster's workgroups are.
  static constexpr int kLdsBytes =
      kOthers ? sizeof(Lds) : sizeof(Stages<S>);  // Of the whole kernel.

  WS_DEVICE SplitK(const Workspace&, u32 /* tile */, u32 split, u32 /* rows */) : split_(split) {
    if (kOthers == 0) return;
    const u32 own_shares = (kShares + kOthers - split) / S::kSplits;
    shared_memory<Lds>().mailbox.open(own_shares * sizeof(Lds::received[0]));
  }

  // Leaves in `totals` every kSplits-th of the wave's fragments, and tells whether that is any.
  WS_DEVICE bool reduce(Totals<S>& totals) const {
    Lds& lds = held_shared_memory<Lds>();
    const u32 first_share = totals.col_wave() * totals.kFragments + totals.first;
    const u32 first_owner = first_share % S::kSplits;
    // In each round of kSplits passes, every split owns one.
    const u32 own_pass = split_ - first_owner + (split_ < first_owner) * S::kSplits;
    auto* const places = lds.received + first_share / S::kSplits;

    Mailbox::meet();
#pragma unroll
    for (u32 pass = 0; pass < totals.kPasses; ++pass) {
      const u32 round = pass / S::kSplits, unwrapped = first_owner + pass % S::kSplits;
      const u32 wraps = unwrapped >= S::kSplits, owner = unwrapped - wraps * S::kSplits;
      lds.mailbox.send(owner, &places[round + wraps][split_ - (split_ > owner)][lane_index()],
                       totals.values[pass], totals.has(pass) && owner != split_);
      if (pass % S::kSplits == 0 || owner == split_) totals.values[round] = totals.values[pass];
    }
    totals.first += own_pass;
    if (!totals.holds(0)) return false;

    lds.mailbox.wait();
#pragma unroll
    for (int round = 0; round < totals.kRounds; ++round) {
      if (!totals.holds(round)) break;
#pragma unroll
      for (int other = 0; other < kOthers; ++other) {
        totals.values[round] +=
            load<f32x4>(&places[round + (split_ < first_owner)][other][lane_index()]);
      }
    }
    return true;
  }

 private:
  u32 split_;
};

// Four values that a lane holds by column, as four neighbours in a row.
WS_DEVICE u32x2 by_row(u32x2 quad) { return {movmatrix_trans(quad.x), movmatrix_trans(quad.y)}; }

// The instruction moves 16 bits, so the halves of fp32 travel apart.
WS_DEVICE u32x4 by_row(u32x4 quad) {
  const u32x2 low = by_row(u32x2{low_halves(quad.x, quad.y), low_halves(quad.z, quad.w)});
  const u32x2 high = by_row(u32x2{high_halves(quad.x, quad.y), high_halves(quad.z, quad.w)});
  return {low_halves(low.x, high.x), high_halves(low.x, high.x), low_halves(low.y, high.y),
          high_halves(low.y, high.y)};
}

// `out` starts at the workgroup's corner, from which `rows` and `cols` exist.
template <class S, Dtype kDtype>
class Writer {
 public:
  Buffer out;
  u32 stride, rows, cols;

  WS_DEVICE void write(const Totals<S>& totals) const {
    typename Floats<kDtype>::Quad quads[Totals<S>::kRounds];
#pragma unroll
    for (int round = 0; round < totals.kRounds; ++round) {
      quads[round] = by_row(Floats<kDtype>::pack(totals.values[round]));
    }
#pragma unroll
    for (int round = 0; round < totals.kRounds; ++round) {
      const u32 fragment = totals.first + round * S::kSplits;
      const u32 row = fragment % kRowHalves<S> * kHalfRows + lane_row();
      const u32 tile = S::kColTiles == 1 ? 0 : fragment / kRowHalves<S>;
      const u32 col = S::first_wave_col() + tile * kTileRows + 4 * lane_quarter();
      store_if(totals.holds(round) && row < rows && col < cols,
               out.address(row * stride + col * kBytesOf<kDtype>), quads[round]);
    }
  }
};

}  // namespace ws::gemm
