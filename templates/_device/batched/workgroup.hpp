// A workgroup's part of out[token, head] = w[head] x[token, head].
//
// A wave takes one K step of a few columns and issues all its loads at once, so a small launch
// costs one trip to memory. Waves that share columns add up their sums through LDS, in a fixed
// order. A large launch reads less twice: a wave keeps up to four tiles of tokens in registers,
// quantised once, and goes through several groups of columns.
#pragma once

#include "operands.hpp"

namespace ws::batched {

template <Problem P, class Product>
struct Workgroup {
  static constexpr u32 kWaves = P.threads / kWaveLanes, kSlices = ceil_div(P.k, kStep);
  static constexpr int kQuads = P.columns / 16;                // A lane's results for one token.
  static constexpr u32 kWidth = kWaves / kSlices * P.columns;  // A group of columns.

  Matrices<const u16> x;  // Its rows are tokens, as are those of `out`.
  Matrices<const ElementOf<P.w_dtype>> w;
  Matrices<const u8> block_scales;
  Matrices<ElementOf<P.out_dtype>> out;
  const float *w_scale, *out_scale;  // The second divides the result, unless it is null.
  u32 tokens;

  static WS_DEVICE u32 head() { return workgroup_x(); }
  static WS_DEVICE u32 slice() { return wave_index() % kSlices; }

  // A wave past the last column repeats the first, since it must meet the barriers.
  static WS_DEVICE u32 first_row(u32 column) { return P.n % kWidth && column >= P.n ? 0 : column; }

  // The grid is heads by columns by tokens, so that a head's workgroups tend to share an XCD. With
  // several tiles of tokens, each takes `groups` of columns. This waits for the launch before.
  WS_DEVICE void run(u32 groups) const {
    constexpr int kTiles = P.tiles;
    if constexpr (kTiles == 1) groups = 1;
    const u32 first = workgroup_z() * kTiles * kTokens, first_k = slice() * kStep;
    u32 column = workgroup_y() * groups * kWidth + wave_index() / kSlices * P.columns;
    if (kTiles > 1) groups = smaller(groups, ceil_div(P.n, kWidth) - workgroup_y() * groups);
    for (u32 n = 0; n < groups; ++n) prefetch(first_row(column + n * kWidth));
    wait_for_previous_launch();
    allow_next_launch();

    Activations<P> rows[kTiles][kLaneTokens];
#pragma unroll
    for (int n = 0; n < kTiles * kLaneTokens; ++n) {  // Lanes past the last token repeat it.
      const u32 token = smaller(first + lane_row() + kRowLanes * n, tokens - 1);
      rows[n / kLaneTokens][n % kLaneTokens].read(x.row(head(), token), first_k);
    }
    Weights<P> weights(w, block_scales, head(), first_row(column), first_k);
    keep_order();
    float scale = (P.w_dtype == Dtype::fp8_e4m3 ? load_uniform(w_scale) : 1) /
                  (out_scale ? load_uniform(out_scale) : 1);
    pin(scale);  // All that the stores need is fetched while the loads are in flight.
    load_argument(out.data), load_argument(out.head_stride), load_argument(out.row_stride);
    decltype(Product::operand(rows[0])) operands[kTiles];
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) operands[tile] = Product::operand(rows[tile]);

#pragma unroll 1
    for (;; column += kWidth) {
      const bool is_last = kTiles == 1 || --groups == 0;
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        Eight sums[kLaneTokens] = {};
        Product::run(weights, operands[tile], sums);
        if (tile == kTiles - 1 && !is_last) {
          weights = Weights<P>(w, block_scales, head(), first_row(column + kWidth), first_k);
        }
        if (add_slices(sums, tile)) store(sums, scale, first + tile * kTokens, column);
      }
      if (is_last) return;
    }
  }

  // A row of weights for each lane. L2 stays coherent, so this may precede the wait.
  WS_DEVICE void prefetch(u32 first_row) const {
    constexpr u32 kBytes = 64 * kLoads<P.w_dtype>;  // Of a row, in one step.
    const u32 row = first_row + lane_index() % P.columns;
    const u8* start = reinterpret_cast<const u8*>(w.row(head(), row)) + slice() * kBytes;
    Product::prefetch(start);
    if (kBytes > 128 && in_k<P>(slice() * kStep + kStep / 2)) Product::prefetch(start + 128);
    if (P.w_dtype == Dtype::mxfp4) Product::prefetch(block_scales.row(head(), row));
  }

  // True in the wave that gets the total, which the slices take turns to be. No two tiles in a row
  // share a buffer, so the next tile's barrier comes before this one's is reused.
  static WS_DEVICE bool add_slices(Eight (&sums)[kLaneTokens], int tile) {
    if constexpr (kSlices > 1) {
      constexpr int kBuffers = P.tiles % 2 ? P.tiles : 2;
      static WS_SHARED f32x4 buffers[kBuffers][kWaves][kQuads * kLaneTokens][kWaveLanes];
      const auto partials = buffers[tile % kBuffers] + (wave_index() - slice());
#pragma unroll
      for (int n = 0; n < kQuads * kLaneTokens; ++n) {
        partials[slice()][n][lane_index()] = sums[n / kQuads].halves[n % kQuads];
      }
      sync_workgroup();
      if (slice() != tile % kSlices) return false;
#pragma unroll
      for (int n = 0; n < kQuads * kLaneTokens; ++n) {
        f32x4 total = partials[0][n][lane_index()];
#pragma unroll
        for (u32 other = 1; other < kSlices; ++other) total += partials[other][n][lane_index()];
        sums[n / kQuads].halves[n % kQuads] = total;
      }
    }
    return true;
  }

  WS_DEVICE void store(const Eight (&sums)[kLaneTokens], float scale, u32 first, u32 column) const {
#pragma unroll
    for (int n = 0; n < kLaneTokens; ++n) {
      const u32 token = first + lane_row() + kRowLanes * n;
      if (token >= tokens || (P.n % kWidth && column >= P.n)) continue;
      auto* to = out.row(head(), token) + column + 4 * kQuads * lane_quarter();
      const Eight values = sums[n] * scale;
      if constexpr (kQuads == 2) values.store<P.out_dtype>(to, 1);
      else if constexpr (P.out_dtype == Dtype::fp8_e4m3)
        ws::store(to, pack_fp8_saturating(values.halves[0]));
      else ws::store(to, dtypes::Floats<P.out_dtype>::pack(values.halves[0]));
    }
  }
};

}  // namespace ws::batched
