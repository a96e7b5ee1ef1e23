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

  // Whether this wave is left with anything to write.
  WS_DEVICE bool reduce(Totals<S>& totals) const {
    Lds& lds = shared_memory<Lds>();
    Mailbox::meet();
    bool keeps_any = false;
#pragma unroll
    for (int pass = 0; pass < totals.kPasses; ++pass) {
      const u32 owner = share(pass) % S::kSplits;
      if (totals.kept[pass] && owner != split_) {
        lds.mailbox.send(owner, partial(pass, split_ - (split_ > owner)), totals.values[pass]);
      }
      keeps_any |= totals.kept[pass] &= owner == split_;
    }
    if (!keeps_any) return false;

    lds.mailbox.wait();
#pragma unroll
    for (int pass = 0; pass < totals.kPasses; ++pass) {
      if (!totals.kept[pass]) continue;
#pragma unroll
      for (int other = 0; other < kOthers; ++other) {
        totals.values[pass] += load<f32x4>(partial(pass, other));
      }
    }
    return true;
  }

 private:
  static WS_DEVICE u32 share(int pass) {
    return Totals<S>::fragment(pass) * Totals<S>::kColWaves + Totals<S>::col_wave();
  }

  static WS_DEVICE f32x4* partial(int pass, u32 other) {
    return &shared_memory<Lds>().received[share(pass) / S::kSplits][other][lane_index()];
  }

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
#pragma unroll
    for (int pass = 0; pass < totals.kPasses; ++pass) {
      if (!totals.kept[pass]) continue;
      const auto quad = by_row(Floats<kDtype>::pack(totals.values[pass]));
      const u32 row = totals.fragment(pass) % kRowHalves<S> * kHalfRows + lane_row();
      const u32 col = S::first_wave_col() + totals.fragment(pass) / kRowHalves<S> * kTileRows +
                      4 * lane_quarter();
      if (row >= rows || col >= cols) continue;
      store(out.address(row * stride + col * kBytesOf<kDtype>), quad);
    }
  }
};

}  // namespace ws::gemm
