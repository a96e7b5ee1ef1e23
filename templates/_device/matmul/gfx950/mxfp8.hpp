// Quantising activations to FP8. The MFMA takes MXFP8 as it takes MXFP4, so that needs no more.
#pragma once

#include "../../fp8_quantizer.hpp"
#include "activations.hpp"

namespace ws::matmul {

template <Format kFormat, class Mxfp4Quantizer>
  requires(kStepChunks<kFormat> == 2)
struct Encoder<kFormat, Mxfp4Quantizer> {
  static constexpr bool kFloatScale = kFormat == Format::fp8;
  using Quantizer =
      quant::Fp8Quantizer<kFloatScale ? quant::Fp8Rule::reciprocal : quant::Fp8Rule::pow2>;

  template <dtypes::Dtype kDtype, int kChunks>
  static WS_DEVICE auto encode(const u32x4 (&chunks)[kChunks]) {
    constexpr int kLanes = (kIsMx<kFormat> ? 4 : 4 * kStepBlocks) / kChunks;
    f32x4 values[2 * kChunks];
#pragma unroll
    for (int n = 0; n < 2 * kChunks; ++n) {
      values[n] = dtypes::Octet<kDtype>{{chunks[n / 2]}}.half(n % 2);
    }
    const auto [codes, scale] = Quantizer::template in_neighbours<kLanes>(values);
    using Codes = Vector<u32, 2 * kChunks>;
    return quant::Quantized<Codes>{bit_cast_array<Codes>(codes),
                                   kFloatScale ? bit_cast<u32>(scale.value) : scale.e8m0};
  }
};

}  // namespace ws::matmul
