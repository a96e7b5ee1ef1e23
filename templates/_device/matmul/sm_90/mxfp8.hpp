// MXFP8 activations. A scale for each 32 of K would take a pass over the accumulators for each FP8
// wgmma, so these too are multiplied as bf16.
#pragma once

#include "../../fp8_quantizer.hpp"
#include "mx_activations.hpp"

namespace ws::matmul {

template <>
struct MxValues<Format::mxfp8> {
  template <class>
  static WS_DEVICE void round(WideBlock& block, u32 amax) {
    using Quantizer = quant::Fp8Quantizer<quant::Fp8Rule::pow2>;
    const u32 scale = Quantizer::scale_for(bit_cast<float>(amax << 16)).e8m0;
#pragma unroll
    for (u32x4& chunk : block.chunks) chunk = round_to_fp8(chunk, scale);
  }

  static WS_DEVICE u32x4 widen(const u32x4* block, int n, u32 scales) {
    const u32x4 codes = block[n / 2];
    const f32x4 low = unpack_fp8(codes[n % 2 * 2]), high = unpack_fp8(codes[n % 2 * 2 + 1]);
    const u32x4 pairs = join(pack_bf16(f32x4{low.x, high.x, low.y, high.y}),
                             pack_bf16(f32x4{low.z, high.z, low.w, high.w}));
    return multiply_bf16x2(pairs, scales);
  }
};

}  // namespace ws::matmul
