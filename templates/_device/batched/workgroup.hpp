// A workgroup's part of out[token, head] = w[head] x[token, head].
//
// These products are too small to pipeline. Every wave takes one K step of 32 columns and issues
// all its loads at once, so a launch costs one trip to memory. Waves that share columns add up
// their sums through LDS, in a fixed order. With many tokens the weights stay in registers.
#pragma once

#include "operands.hpp"

namespace ws::batched {

template <Problem P, class Product>
struct Workgroup {
  using Result = ElementOf<P.out_dtype>;
  static constexpr u32 kWaves = P.threads / kWaveLanes, kSlices = ceil_div(P.k, kStep);
  static constexpr u32 kWidth = kWaves / kSlices * kColumns;
  static constexpr u32 kForEachHead = ceil_div(P.n, kWidth);

  Matrices<const u16> x;  // Its rows are tokens, as are those of `out`.
  Matrices<const ElementOf<P.w_dtype>> w;
  Matrices<const u8> block_scales;
  Matrices<Result> out;
  const float *w_scale, *out_scale;  // The second divides the result, unless it is null.

  // Takes the tokens from `first` up to `end`, of which there must be one. Waits for the launch
  // before this one.
  WS_DEVICE void run(u32 index, u32 first, u32 end) const {
    const u32 head = index / kForEachHead, first_k = wave_index() % kSlices * kStep;
    const u32 column = index % kForEachHead * kWidth + wave_index() / kSlices * kColumns;
    const bool has_columns = P.n % kWidth == 0 || column < P.n;
    const u32 first_row = has_columns ? column : 0;
    prefetch(head, first_row, first_k);
    wait_for_previous_launch();
    allow_next_launch();

    const Weights<P> weights(w, block_scales, head, first_row, first_k);
    Activations<P> rows[kLaneTokens];
    read(rows, head, first, end, first_k);
    keep_order();
    float scale = P.w_dtype == Dtype::fp8_e4m3 ? *w_scale : 1;
    if (out_scale) scale /= *out_scale;
    while (true) {
      Eight sums[kLaneTokens];
      Product::run(weights, rows, sums);
      const bool is_last = first + kTokens >= end;
      if (!is_last) read(rows, head, first + kTokens, end, first_k);
      if constexpr (kSlices > 1) add_slices(sums);
#pragma unroll
      for (int n = 0; n < kLaneTokens; ++n) {
        const u32 token = first + lane_row() + kRowLanes * n;
        if (first_k > 0 || !has_columns || token >= end) continue;
        Result* to = out.row(head, token) + column + 8 * lane_quarter();
        (sums[n] * scale).template store<P.out_dtype>(to, 1);
      }
      if (is_last) return;
      first += kTokens;
      if constexpr (kSlices > 1) sync_workgroup();  // Before the sums in LDS are replaced.
    }
  }

  // A row of weights for each lane. L2 stays coherent, so this may precede the wait.
  WS_DEVICE void prefetch(u32 head, u32 first_row, u32 first_k) const {
    constexpr u32 kBytes = 64 * kLoads<P.w_dtype>;  // Of a row, in one step.
    const u32 row = first_row + lane_index() % kColumns;
    const u8* start = reinterpret_cast<const u8*>(w.row(head, row)) + first_k / kStep * kBytes;
    Product::prefetch(start);
    if (kBytes > 128 && in_k<P>(first_k + kStep / 2)) Product::prefetch(start + 128);
    if (P.w_dtype == Dtype::mxfp4) Product::prefetch(block_scales.row(head, row));
  }

  // Lanes past the last token repeat it.
  WS_DEVICE void read(Activations<P> (&rows)[kLaneTokens], u32 head, u32 first, u32 end,
                      u32 first_k) const {
#pragma unroll
    for (int n = 0; n < kLaneTokens; ++n) {
      rows[n].read(x.row(head, smaller(first + lane_row() + kRowLanes * n, end - 1)), first_k);
    }
  }

  // Leaves the total in the first wave of each kSlices.
  static WS_DEVICE void add_slices(Eight (&sums)[kLaneTokens]) {
    static WS_SHARED f32x4 partials[kWaves][2 * kLaneTokens][kWaveLanes];
    const bool is_first = wave_index() % kSlices == 0;
#pragma unroll
    for (int n = 0; n < 2 * kLaneTokens; ++n) {
      if (!is_first) partials[wave_index()][n][lane_index()] = sums[n / 2].halves[n % 2];
    }
    sync_workgroup();
    if (!is_first) return;
#pragma unroll
    for (u32 slice = 1; slice < kSlices; ++slice) {
#pragma unroll
      for (int n = 0; n < 2 * kLaneTokens; ++n) {
        sums[n / 2].halves[n % 2] += partials[wave_index() + slice][n][lane_index()];
      }
    }
  }
};

}  // namespace ws::batched
