// The operands of a small product for each head, as a wave holds them in registers.
//
// A wave multiplies 16 tokens by 16 or 32 rows of weights over one K step. A sum does not depend on
// the order of K, so a lane takes whichever 32 values let it read 16 bytes of weights at a time:
// four chunks of eight. The rows are dealt so that its results are consecutive columns.
#pragma once

#include "../eight.hpp"
#include "../fp8_quantizer.hpp"

namespace ws::batched {

struct Problem {
  u32 n, k;
  Dtype dtype, w_dtype, out_dtype;
  bool quantize_x;  // To the weights' format.
  u32 threads;
  u32 columns;  // A wave's: 16 or 32.
  u32 tiles;    // Of tokens, that a wave keeps.

  constexpr Problem with(u32 wave_columns, u32 wave_tiles) const {
    return {n, k, dtype, w_dtype, out_dtype, quantize_x, threads, wave_columns, wave_tiles};
  }
};

constexpr u32 kTokens = 16, kStep = 128;
constexpr int kRowLanes = kWaveLanes / 4;         // The values of lane_row().
constexpr int kLaneTokens = kTokens / kRowLanes;  // Token t of a lane is lane_row() + kRowLanes t.

using Fp4 = quant::Quantizer<quant::ScaleRule::even, quant::Ties::even>;
using Fp8 = quant::Fp8Quantizer<quant::Fp8Rule::reciprocal>;

// The 16-byte loads that a lane makes from a row in one step.
template <Dtype kDtype>
constexpr int kLoads = kDtype == Dtype::mxfp4      ? 1
                       : kDtype == Dtype::fp8_e4m3 ? 2
                                                   : 4;

// Where a lane's chunk starts in a step. With MXFP4 weights its four chunks are one block.
template <Problem P>
WS_DEVICE u32 k_of(int chunk) {
  constexpr int kRun = 4 / kLoads<P.w_dtype>;  // Chunks in one load.
  return 8 * (chunk / kRun * 4 * kRun + lane_quarter() * kRun + chunk % kRun);
}

template <Problem P>
WS_DEVICE bool in_k(u32 k) {
  return P.k % kStep == 0 || k < P.k;
}

// A matrix for each head. Strides count its elements.
template <class Element>
struct Matrices {
  Element* data;
  i64 head_stride, row_stride;

  WS_DEVICE Element* row(u32 head, u32 row) const {
    return data + head * head_stride + row * row_stride;
  }
};

template <Problem P>
struct Weights {
  static constexpr int kLaneRows = P.columns / kRowLanes;  // One for each MMA tile.

  u32x4 words[kLaneRows][kLoads<P.w_dtype>] = {};
  u32 scales[kLaneRows] = {};  // Of MXFP4.

  static WS_DEVICE u32 row(int tile) {
    constexpr u32 kRun = kRowLanes / 4;  // Neighbouring columns that a lane gets from one MMA.
    return lane_row() / kRun * (P.columns / 4) + tile * kRun + lane_row() % kRun;
  }

  template <class Element>
  WS_DEVICE Weights(Matrices<const Element> w, Matrices<const u8> block_scales, u32 head,
                    u32 first_row, u32 first_k) {
    constexpr int kCount = kLoads<P.w_dtype>, kPacked = P.w_dtype == Dtype::mxfp4 ? 2 : 1;
#pragma unroll
    for (int n = 0; n < kLaneRows * kCount; ++n) {
      const u32 k = first_k + k_of<P>(n % kCount * (4 / kCount));
      const Element* from = w.row(head, first_row + row(n / kCount)) + k / kPacked;
      if (in_k<P>(k)) words[n / kCount][n % kCount] = load<u32x4>(from);
    }
    if constexpr (P.w_dtype == Dtype::mxfp4) {
      const u32 k = first_k + k_of<P>(0);
#pragma unroll
      for (int tile = 0; tile < kLaneRows; ++tile) {
        scales[tile] = in_k<P>(k) ? block_scales.row(head, first_row + row(tile))[k / 32] : 1;
      }
    }
  }

  // Of FP8 weights, exactly.
  template <Dtype kDtype>
  WS_DEVICE u32x4 widened(int tile, int chunk) const {
    const u32x4 codes = words[tile][chunk / 2];
    const Eight values = {{unpack_fp8(codes[chunk % 2 * 2]), unpack_fp8(codes[chunk % 2 * 2 + 1])}};
    return values.pack<kDtype>();
  }
};

// A lane's part of one token.
template <Problem P>
struct Activations {
  u32x4 chunks[4];

  WS_DEVICE void read(const u16* row, u32 first_k) {
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      const u32 k = first_k + k_of<P>(n);
      chunks[n] = in_k<P>(k) ? load<u32x4>(row + k) : u32x4(0);
    }
  }

  // As the bf16 that have the same MXFP4 codes.
  WS_DEVICE Activations for_fp4() const {
    Activations result;
#pragma unroll
    for (int n = 0; n < 4; ++n) result.chunks[n] = quant::rounded_to_odd<P.dtype>({{chunks[n]}});
    return result;
  }

  // The step is one group. Each chunk gives two words of codes.
  WS_DEVICE auto to_fp8() const {
    f32x4 values[8];
#pragma unroll
    for (int n = 0; n < 8; ++n) values[n] = Eight::unpack<P.dtype>(chunks[n / 2]).halves[n % 2];
    return Fp8::in_column(values);
  }
};

}  // namespace ws::batched
